"""Whole objects in a folder of a pyarrow filesystem, which may be a bucket."""

import os
import posixpath
import uuid
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlencode

import pyarrow.fs as pafs
from pydantic_core import from_json, to_json

_BUCKETS = {"s3": "s3", "gcs": "gs"}


class Store:
    """The `raywatch` folder of a run directory."""

    def __init__(self, filesystem: pafs.FileSystem, run_path: str) -> None:
        while isinstance(filesystem, pafs.SubTreeFileSystem):
            filesystem, run_path = filesystem.base_fs, posixpath.join(filesystem.base_path, run_path.lstrip("/"))
        self._filesystem = filesystem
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
        uri = f"{_BUCKETS[self._filesystem.type_name]}://{quote(self.run_path)}"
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
        if self._filesystem.type_name not in _BUCKETS:
            self._filesystem.create_dir(posixpath.dirname(path))
        if not self._local:
            self._put(path, data)
            return
        partial = f"{path}.{uuid.uuid4().hex[:8]}.partial"
        try:
            self._put(partial, data)
            os.replace(partial, path)
        except OSError:
            with suppress(OSError):
                os.unlink(partial)
            raise

    def names(self, folder: str) -> list[str]:
        """The names of the files and folders in a folder, sorted."""
        try:
            found = self._filesystem.get_file_info(pafs.FileSelector(self._path(folder), allow_not_found=True))
        except NotADirectoryError:
            return []
        return sorted(info.base_name for info in found)

    def _path(self, name: str) -> str:
        return f"{self.run_path}/raywatch/{name}"

    def _put(self, path: str, data: bytes) -> None:
        with self._filesystem.open_output_stream(path, compression=None) as stream:
            stream.write(data)


def encode(document: Any) -> bytes:
    return to_json(document, inf_nan_mode="null", fallback=str)


def decode(data: bytes) -> dict[str, Any] | None:
    try:
        document = from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError:
        return None
    return document if isinstance(document, dict) else None
