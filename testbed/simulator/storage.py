"""The run's storage: a bucket in memory, behind the calls of pyarrow's that raywatch makes."""

import errno
import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from pyarrow.fs import FileSelector, FileType

from raywatch.checkpoint.folders import MANIFEST, RANKS, UNFINISHED
from raywatch.checkpoint.snapshot import Own, Snapshot
from testbed.simulator.weights import Weights


class Contents(NamedTuple):
    """What each of a checkpoint's files stands for."""

    weights: Weights
    common: bytes
    ranks: dict[int, Own]
    chunks: tuple[Any, ...] = ()
    """In a file of sharded state, what its portion's shards held."""
    sharded: Snapshot | None = None
    """In the index of sharded state."""


class _Info(NamedTuple):
    path: str
    size: int
    type: FileType = FileType.File


class _Upload(io.BytesIO):
    def __init__(self, store: Callable[[bytes], None]) -> None:
        super().__init__()
        self._store = store

    def __exit__(self, *exception: Any) -> None:
        self._store(self.getvalue())


class Bucket:
    """An object appears only once it is whole. `on_commit` and `on_delete` get a checkpoint's folder."""

    type_name = "s3"

    def __init__(self, on_commit: Callable[[str], None], on_delete: Callable[[str], None]) -> None:
        self.objects: dict[str, bytes] = {}
        self._on_commit, self._on_delete = on_commit, on_delete
        self.full = 0
        """How many faults make it refuse writes now."""
        self.slow_until = 0.0
        """No call returns before this."""

    def contents(self, folder: str, file: str = RANKS) -> Contents:
        return pickle.loads(self.objects[f"{folder}/{file}"])

    def open_output_stream(self, path: str, compression: None = None) -> _Upload:
        if self.full:
            raise OSError(errno.ENOSPC, "No space left on device")
        return _Upload(lambda content: self._put(path, content))

    def open_input_stream(self, path: str, compression: None = None) -> io.BytesIO:
        if path not in self.objects:
            raise FileNotFoundError(path)
        return io.BytesIO(self.objects[path])

    def get_file_info(self, selector: FileSelector) -> list[_Info]:
        prefix = f"{selector.base_dir}/"
        return [_Info(path, len(content)) for path, content in self.objects.items() if path.startswith(prefix)]

    def delete_file(self, path: str) -> None:
        if path not in self.objects:
            raise FileNotFoundError(path)
        folder, _, name = path.rpartition("/")
        for checkpoint in (folder, folder.rpartition("/")[0]):
            if f"{checkpoint}/{MANIFEST}" in self.objects and not name.startswith(UNFINISHED):
                self._on_delete(checkpoint)
        del self.objects[path]

    def delete_dir(self, folder: str) -> None:
        for path in [path for path in self.objects if path.startswith(f"{folder}/")]:
            self.delete_file(path)

    def _put(self, path: str, content: bytes) -> None:
        self.objects[path] = content
        if path.endswith(MANIFEST):
            self._on_commit(path.rpartition("/")[0])
