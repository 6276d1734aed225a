"""Requests to a cloud's metadata server."""

import http.client
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass

LINK_LOCAL_HOST = "169.254.169.254"
_MAX_BODY_BYTES = 2**20


class MetadataError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Reply:
    text: str
    etag: str | None


def request(host: str, path: str, headers: Mapping[str, str], timeout_s: float, method: str = "GET") -> Reply:
    # http.client follows no redirect and uses no proxy. Metadata servers refuse what comes through a proxy.
    try:
        with closing(http.client.HTTPConnection(host, timeout=timeout_s)) as connection:
            connection.request(method, path, headers=dict(headers))
            response = connection.getresponse()
            body = response.read(_MAX_BODY_BYTES + 1)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise MetadataError(f"no answer from the metadata server at {host}: {error}") from error
    where = f"the metadata server at {host} answered {path.partition('?')[0]}"
    if response.status != 200:
        raise MetadataError(f"{where} with status {response.status}", response.status)
    if len(body) > _MAX_BODY_BYTES:
        raise MetadataError(f"{where} with more than 1 MiB")
    return Reply(body.decode(errors="replace").strip(), response.getheader("ETag"))
