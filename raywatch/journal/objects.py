"""Whole objects in a folder of a pyarrow filesystem, which may be a bucket."""

import os
import posixpath
import threading
import uuid
from typing import Any
from urllib.parse import quote, urlencode

import pyarrow.fs as pafs
from pydantic_core import from_json, to_json

from raywatch import files

_BUCKETS = {"s3": "s3", "gcs": "gs"}


class Store:
    """The `raywatch` folder of a run directory."""

    def __init__(self, filesystem: pafs.FileSystem, run_path: str) -> None:
        filesystem, run_path = files.without_subtree(filesystem, run_path)
        self._filesystem = files.with_short_retries(filesystem)
        self._id = uuid.uuid4().hex[:8]
        self._local = filesystem.type_name == "local"
        self.run_path = os.path.realpath(run_path) if self._local else str(run_path).rstrip("/")

    @classmethod
    def at(cls, location: str) -> "Store":
        """Open a directory or URI."""
        if "://" in location:
            return cls(*pafs.FileSystem.from_uri(location))
        return cls(pafs.LocalFileSystem(), os.path.expanduser(location))

    @property
    def location(self) -> str | None:
        """What `Store.at` opens this by, without credentials. None for a filesystem that no URI describes."""
        if self._local:
            return self.run_path
        if self._filesystem.type_name not in _BUCKETS:
            return None
        # pyarrow shows a filesystem's options only to pickle.
        options = self._filesystem.__reduce__()[1][0]
        query = {key: options[key] for key in ("endpoint_override", "region") if options.get(key)}
        if "endpoint_override" in query and options.get("scheme"):
            query["scheme"] = options["scheme"]
        user = "anonymous@" if self._filesystem.type_name == "gcs" and options["anonymous"] else ""
        uri = f"{_BUCKETS[self._filesystem.type_name]}://{user}{quote(self.run_path)}"
        return f"{uri}?{urlencode(query)}" if query else uri

    def __str__(self) -> str:
        scheme = _BUCKETS.get(self._filesystem.type_name)
        return f"{scheme}://{self.run_path}" if scheme else self.run_path

    def read(self, name: str) -> bytes | None:
        try:
            with self._filesystem.open_input_stream(self._path(name), compression=None) as stream:
                return bytes(stream.read())
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read_document(self, name: str) -> dict[str, Any] | None:
        """A JSON object, or None if it is missing or damaged."""
        return decode(self.read(name) or b"")

    def write(self, name: str, data: bytes) -> None:
        """Replace an object. On a disk or in a bucket, a reader sees the old one or the new one, whole."""
        path = self._path(name)
        if self._local or self._filesystem.type_name in _BUCKETS:
            files.write_once(self._filesystem, path, data)
        elif self._filesystem.type_name == "abfs":
            # Azure empties a blob before it is written. The draft stays for next time, as a delete can take seconds.
            draft = self._path(f"drafts/{self._id}-{threading.get_ident()}")
            files.put(self._filesystem, draft, data)
            self._filesystem.copy_file(draft, path)
        else:  # A custom filesystem may not be able to move.
            self._filesystem.create_dir(posixpath.dirname(path))
            files.put(self._filesystem, path, data)

    def names(self, folder: str) -> list[str]:
        """The files below a folder, by their relative paths, sorted."""
        # Recursive, because GCS would otherwise list only those folders that have a marker object.
        selector = pafs.FileSelector(self._path(folder), allow_not_found=True, recursive=True)
        try:
            found = self._filesystem.get_file_info(selector)
        except NotADirectoryError:
            return []
        return sorted(info.path.rpartition(f"/raywatch/{folder}/")[2] for info in found if info.is_file)

    def _path(self, name: str) -> str:
        return f"{self.run_path}/raywatch/{name}"


def encode(document: Any) -> bytes:
    return to_json(document, inf_nan_mode="null", fallback=str)


def decode(data: bytes) -> dict[str, Any] | None:
    try:
        document = from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError:
        return None
    return document if isinstance(document, dict) else None
