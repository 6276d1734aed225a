"""A stand-in for Google Cloud Storage: the part of its JSON API that pyarrow uses, with objects kept in memory.

Callers have the rights of `roles/storage.objectAdmin`, like Ray's service account: any request about the bucket itself
gets a 403.
"""

import contextlib
import email
import itertools
import json
import re
import socket
import sys
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from pyarrow.fs import FileSystem

from testbed.host import Host

Reply = tuple[int, dict[str, Any] | bytes, dict[str, str]]

_SEND_LISTENER = """
import socket, sys
listener = socket.create_server((sys.argv[1], 0), backlog=128)
socket.send_fds(socket.socket(fileno=0), [b"."], [listener.fileno()])
"""


class GoogleBucket:
    """`with GoogleBucket() as bucket:` serves the empty bucket `bucket.name` on loopback."""

    name = "training"

    def __init__(self) -> None:
        self.refuse: Callable[[str, str], bool] = lambda method, path: False
        """Says which requests get a 503."""
        self.refused = self.forbidden = 0
        self.objects: dict[str, tuple[dict[str, Any], bytes]] = {}
        self._uploads: dict[str, tuple[dict[str, Any], bytearray]] = {}
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "GoogleBucket":
        self.endpoint = self._serve(socket.create_server(("127.0.0.1", 0), backlog=128))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def serve_on(self, machine: Host) -> str:
        """Also answers at the address of a machine of a `Cluster`. Returns that endpoint."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.settimeout(60)
            with machine.popen([sys.executable, "-c", _SEND_LISTENER, machine.address], stdin=theirs):
                return self._serve(socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0]))

    def uri(self, path: str, endpoint: str | None = None) -> str:
        """Anonymous, so that no client looks for credentials."""
        return f"gs://anonymous@{self.name}/{path}?scheme=http&endpoint_override={endpoint or self.endpoint}"

    def filesystem(self) -> FileSystem:
        return FileSystem.from_uri(self.uri(""))[0]

    def _serve(self, listener: socket.socket) -> str:
        host, port = listener.getsockname()
        server = self._stack.enter_context(ThreadingHTTPServer((host, port), _handler(self), bind_and_activate=False))
        server.socket.close()
        server.socket = listener
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        self._stack.callback(server.shutdown)
        return f"{host}:{port}"

    def answer(self, method: str, target: str, headers: Any, body: bytes) -> Reply:
        if self.refuse(method, target):
            self.refused += 1
            return _error(503, "We encountered an internal error. Please try again.")
        url = urlsplit(target)
        query = dict(parse_qsl(url.query))
        route = re.fullmatch(
            r"(?:/upload)?/storage/v1/b/([^/]+)/o(?:/([^/]+)(?:/rewriteTo/b/\1/o/([^/]+))?)?", url.path
        )
        with self._lock:
            if re.fullmatch(r"/storage/v1/b(/[^/]+)?", url.path):
                self.forbidden += 1
                return _error(403, "The caller does not have storage.buckets.get access to the bucket.")
            if not route:
                return _error(400, f"This stand-in does not know {method} {url.path}")
            if route[1] != self.name:
                return _error(404, "The specified bucket does not exist.")
            if "upload_id" in query:
                return self._continue_upload(query["upload_id"], headers["Content-Range"], body)
            if route[3]:
                return self._copy(unquote(route[2]), unquote(route[3]))
            if method == "POST":
                return self._begin_upload(query, headers, body)
            if not route[2]:
                return 200, self._list(query), {}
            return self._object(method, unquote(route[2]), query, headers["Range"])

    def _object(self, method: str, name: str, query: dict[str, str], span: str | None) -> Reply:
        resource, content = self.objects.get(name, ({}, b""))
        if not resource or query.get("generation", resource["generation"]) != resource["generation"]:
            return _error(404, f"No such object: {self.name}/{name}")
        if method == "DELETE":
            del self.objects[name]
            return 204, b"", {}
        if query.get("alt") != "media":
            return 200, resource, {}
        headers = {"x-goog-generation": resource["generation"]}
        if not span:
            return 200, content, headers
        first, _, last = span.removeprefix("bytes=").partition("-")
        part = content[int(first) : int(last or len(content)) + 1]
        return 206, part, {**headers, "Content-Range": f"bytes {first}-{int(first) + len(part) - 1}/{len(content)}"}

    def _copy(self, source: str, destination: str) -> Reply:
        if source not in self.objects:
            return _error(404, f"No such object: {self.name}/{source}")
        resource = self._keep({"name": destination}, self.objects[source][1])
        sizes = {"totalBytesRewritten": resource["size"], "objectSize": resource["size"]}
        return 200, {"done": True, "resource": resource, **sizes}, {}

    def _list(self, query: dict[str, str]) -> dict[str, Any]:
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        items, prefixes = [], set()
        for name in sorted(name for name in self.objects if name.startswith(prefix)):
            first, found, rest = name[len(prefix) :].partition(delimiter) if delimiter else ("", "", "")
            if found:
                prefixes.add(prefix + first + found)
            if not found or (not rest and query.get("includeTrailingDelimiter") == "true"):
                items.append(self.objects[name][0])
        return {"items": items, "prefixes": sorted(prefixes)}

    def _begin_upload(self, query: dict[str, str], headers: Any, body: bytes) -> Reply:
        given, content = b"{}", body
        if query["uploadType"] == "multipart":
            message = email.message_from_bytes(f"Content-Type: {headers['Content-Type']}\r\n\r\n".encode() + body)
            given, content = (part.get_payload(decode=True) for part in message.get_payload())
        elif query["uploadType"] == "resumable":
            given = body or given
        resource = {"name": query.get("name"), **json.loads(given)}
        if query.get("ifGenerationMatch") == "0" and resource["name"] in self.objects:
            return _error(412, "At least one of the pre-conditions you specified did not hold.")
        if query["uploadType"] != "resumable":
            return 200, self._keep(resource, content), {}
        upload = str(next(self._numbers))
        self._uploads[upload] = resource, bytearray()
        return 200, b"", {"Location": f"http://{headers['Host']}/upload/storage/v1/b/{self.name}/o?upload_id={upload}"}

    def _continue_upload(self, upload: str, span: str, body: bytes) -> Reply:
        if upload not in self._uploads:
            return _error(404, "No such upload")
        resource, content = self._uploads[upload]
        first, _, total = span.removeprefix("bytes ").partition("/")
        if first != "*":
            content[int(first.partition("-")[0]) :] = body
        if total != str(len(content)):
            return 308, b"", {"Range": f"bytes=0-{len(content) - 1}"} if content else {}
        del self._uploads[upload]
        return 200, self._keep(resource, bytes(content)), {}

    def _keep(self, given: dict[str, Any], content: bytes) -> dict[str, Any]:
        resource = {**given, "bucket": self.name, "size": str(len(content)), "generation": str(next(self._numbers))}
        resource["timeCreated"] = resource["updated"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        self.objects[resource["name"]] = resource, content
        return resource


def _error(status: int, message: str) -> Reply:
    return status, {"error": {"code": status, "message": message}}, {}


def _handler(bucket: GoogleBucket) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def reply(self) -> None:
            length = int(self.headers.get("Content-Length", 0))
            if len(body := self.rfile.read(length)) < length:
                raise ConnectionError
            status, document, headers = bucket.answer(self.command, self.path, self.headers, body)
            content = document if isinstance(document, bytes) else json.dumps(document).encode()
            self.send_response_only(status)
            for name, value in {**headers, "Content-Length": str(len(content))}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_PUT = do_POST = do_DELETE = reply

        def handle(self) -> None:
            with contextlib.suppress(ConnectionError):  # tests kill clients in the middle of a request
                super().handle()

    return Handler
