"""The files in which a rank leaves its own state at every boundary, for its node's store to read if it dies.

Their names end in the worker's process id, by which the sentinel deletes them. Nothing here imports torch.
"""

import contextlib
import itertools
import mmap
import os
import pickle
import struct
import weakref
import zlib
from pathlib import Path
from typing import Any

from raywatch.checkpoint.snapshot import Key, LoaderState, Own

_HEADER = struct.Struct("=QI")
"""The record's size and checksum."""
_KEY = struct.Struct("=qq??")
"""After the header: the last boundary at which the record still held."""
_RECORD_AT = _HEADER.size + _KEY.size


class LargeValue:
    """One large tensor's bytes, in a file that lasts as long as this object, so that its history takes no memory."""

    def __init__(self, path: Path, data: bytes) -> None:
        self.path = path
        weakref.finalize(self, path.unlink, missing_ok=True)
        path.write_bytes(data)


class LeftFiles:
    """The files are mapped, so that a step makes no system call."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._pid = folder, os.getpid()
        self._numbers = itertools.count()
        self._slots: dict[str, mmap.mmap] = {}

    def keep_large(self, data: bytes) -> LargeValue:
        return LargeValue(self._folder / f"large-{next(self._numbers)}-{self._pid}", data)

    def write(self, slot: str, key: Key, own: Own, large: dict[str, LargeValue]) -> None:
        """Replaces what is in the slot."""
        files = {label: value.path.name for label, value in large.items()}
        record = pickle.dumps((key, own.state, own.seeds, own.loader and tuple(own.loader), files))
        memory, end = self._slots.get(slot), _RECORD_AT + len(record)
        if memory is None or len(memory) < end:
            with (self._folder / f"own-{slot}-{self._pid}").open("a+b") as file:
                # A mapped page for which the disk has no room would end the process.
                os.posix_fallocate(file.fileno(), 0, end + end // 4 + mmap.PAGESIZE)
                self._slots[slot] = memory = mmap.mmap(file.fileno(), 0)
        memory[:_RECORD_AT] = _HEADER.pack(len(record), zlib.crc32(record)) + _KEY.pack(*key)
        memory[_RECORD_AT:end] = record

    def extend(self, slot: str, key: Key) -> None:
        """Says that what is in the slot has not changed up to this boundary."""
        self._slots[slot][_HEADER.size : _RECORD_AT] = _KEY.pack(*key)


def read_left(folder: Path, pid: int, key: Key) -> tuple[Key, Own, dict[str, Path]] | None:
    """The newest whole record from `key` or before, and the file of each of its large values."""
    records: list[Any] = []
    for path in folder.glob(f"own-*-{pid}"):
        with contextlib.suppress(OSError, struct.error):
            content = path.read_bytes()
            size, checksum = _HEADER.unpack_from(content)
            record = content[_RECORD_AT : _RECORD_AT + size]
            if size and zlib.crc32(record) == checksum and (fields := pickle.loads(record))[0] <= key:
                records.append((min(key, _KEY.unpack_from(content, _HEADER.size)), *fields[1:]))
    if not records:
        return None
    found, state, seeds, loader, files = max(records, key=lambda fields: fields[0])
    large = {label: folder / name for label, name in files.items()}
    return found, Own(state, seeds, loader and LoaderState(*loader)), large
