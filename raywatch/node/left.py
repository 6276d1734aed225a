"""The files in which a rank leaves its own state at every boundary, for its node's store to read if it dies.

Their names end in the worker's process id, by which the sentinel deletes them. Nothing here imports torch.
"""

import contextlib
import itertools
import os
import pickle
import struct
import weakref
import zlib
from pathlib import Path

from raywatch.checkpoint.snapshot import Key, LoaderState, Own

_HEADER = struct.Struct("=QI")


class LargeValue:
    """One large tensor's bytes, in a file that lasts as long as this object, so that its history takes no memory."""

    def __init__(self, path: Path, data: bytes) -> None:
        self.path = path
        weakref.finalize(self, path.unlink, missing_ok=True)
        path.write_bytes(data)


class LeftFiles:
    def __init__(self, folder: Path) -> None:
        self._folder, self._pid = folder, os.getpid()
        self._numbers = itertools.count()
        self._slots: dict[str, int] = {}

    def keep_large(self, data: bytes) -> LargeValue:
        return LargeValue(self._folder / f"large-{next(self._numbers)}-{self._pid}", data)

    def write(self, slot: str, key: Key, own: Own, large: dict[str, LargeValue]) -> None:
        """Replaces what is in the slot, in one system call."""
        if slot not in self._slots:
            self._slots[slot] = os.open(self._folder / f"own-{slot}-{self._pid}", os.O_WRONLY | os.O_CREAT, 0o600)
            weakref.finalize(self, os.close, self._slots[slot])
        files = {label: value.path.name for label, value in large.items()}
        record = pickle.dumps((key, own.state, own.seeds, own.loader and tuple(own.loader), files))
        os.pwritev(self._slots[slot], [_HEADER.pack(len(record), zlib.crc32(record)), record], 0)


def read_left(folder: Path, pid: int, key: Key) -> tuple[Key, Own, dict[str, Path]] | None:
    """The newest whole record from `key` or before, and the file of each of its large values."""
    records = []
    for path in folder.glob(f"own-*-{pid}"):
        with contextlib.suppress(OSError, struct.error):
            content = path.read_bytes()
            size, checksum = _HEADER.unpack_from(content)
            record = content[_HEADER.size : _HEADER.size + size]
            if zlib.crc32(record) == checksum and (fields := pickle.loads(record))[0] <= key:
                records.append(fields)
    if not records:
        return None
    found, state, seeds, loader, files = max(records, key=lambda fields: fields[0])
    large = {label: folder / name for label, name in files.items()}
    return found, Own(state, seeds, loader and LoaderState(*loader)), large
