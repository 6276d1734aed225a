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
from collections.abc import Callable
from pathlib import Path
from typing import Any

from raywatch.checkpoint.snapshot import Key, LoaderState, Own

_HEADER = struct.Struct("=QI")
"""The record's size and checksum."""
_KEY = struct.Struct("=qq??")
"""After the header: the last boundary at which the record still held."""
_RECORD_AT = _HEADER.size + _KEY.size
_LARGE_BYTES = 64 << 10
"""A part of a loader's state that is larger, and the same as at the last boundary, is not written again."""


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
        self._last_parts: list[bytes] = []
        self._parts: dict[str, list[tuple[bytes, LargeValue]]] = {}
        """By slot, the parts of the loader's state that are in files of their own."""

    def keep_large(self, data: bytes) -> LargeValue:
        return LargeValue(self._folder / f"large-{next(self._numbers)}-{self._pid}", data)

    def write(self, slot: str, key: Key, own: Own, large: dict[str, LargeValue]) -> None:
        """Replaces what is in the slot."""
        files = {label: value.path.name for label, value in large.items()}
        loader, parts = self._set_aside(own.loader)
        record = pickle.dumps((key, own.state, own.seeds, loader and tuple(loader), files))
        memory, end = self._slots.get(slot), _RECORD_AT + len(record)
        if memory is None or len(memory) < end:
            with (self._folder / f"own-{slot}-{self._pid}").open("a+b") as file:
                # A mapped page for which the disk has no room would end the process.
                os.posix_fallocate(file.fileno(), 0, end + end // 4 + mmap.PAGESIZE)
                self._slots[slot] = memory = mmap.mmap(file.fileno(), 0)
        memory[:_RECORD_AT] = _HEADER.pack(len(record), zlib.crc32(record)) + _KEY.pack(*key)
        memory[_RECORD_AT:end] = record
        self._parts[slot] = parts

    def _set_aside(self, loader: LoaderState | None) -> tuple[LoaderState | None, list[tuple[bytes, LargeValue]]]:
        """Puts a file's name in the place of each large part that stays the same."""
        last, self._last_parts = self._last_parts, [loader.pickled, *loader.streams] if loader else []
        if loader is None or max(map(len, self._last_parts)) <= _LARGE_BYTES:
            return loader, []
        kept = {id(part): value for parts in self._parts.values() for part, value in parts}
        aside: list[tuple[bytes, LargeValue]] = []

        def name(part: bytes) -> Any:
            if len(part) <= _LARGE_BYTES or not any(part is each for each in last):
                return part
            kept[id(part)] = value = kept.get(id(part)) or self.keep_large(part)
            aside.append((part, value))
            return value.path.name

        return _with_parts(loader, name), aside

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

    def read(part: bytes | str) -> bytes:
        return (folder / part).read_bytes() if isinstance(part, str) else part

    try:
        return found, Own(state, seeds, loader and _with_parts(LoaderState(*loader), read)), large
    except OSError:
        return None


def _with_parts(loader: LoaderState, change: Callable[[Any], Any]) -> LoaderState:
    return loader._replace(pickled=change(loader.pickled), streams=tuple(map(change, loader.streams)))
