"""Streams a snapshot's shards into the files of a checkpoint. docs/checkpoints.md describes the format."""

import contextlib
import hashlib
import itertools
import pickle
import struct
import sys
import zipfile
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from pyarrow.fs import FileSystem

from raywatch import files
from raywatch.checkpoint.folders import RANKS
from raywatch.checkpoint.layout import ObjectLayout, SnapshotLayout
from raywatch.checkpoint.snapshot import Shard, Snapshot

Read = Callable[[Shard, int, int], Generator[memoryview, None, None]]
"""Gives a shard's bytes between two offsets, in chunks."""

_ALIGNMENT = 64
"""Of each record in a `.pt` file, so that `torch.load(mmap=True)` gives aligned tensors."""
_HEADER_BYTES = 30 + 4 + 20
"""A zip entry's header with its padding's and its zip64 fields, without the name."""


class _ShardLost(Exception):
    """Is no OSError, so that the write is not tried again: the sources have had their tries."""


def write_file(snapshot: Snapshot, read: Read, filesystem: FileSystem, folder: str, file: str) -> dict:
    def checked(shard: Shard, start: int, stop: int) -> Generator[memoryview, None, None]:
        try:
            yield from read(shard, start, stop)
        except OSError as error:
            raise _ShardLost from error

    def attempt() -> dict:
        with filesystem.open_output_stream(f"{folder}/{file}", compression=None) as stream:
            sink = _HashingSink(stream)
            if file == RANKS:
                _write_ranks(snapshot, layout.exact, checked, sink)
            else:
                _write_object(snapshot, layout.objects[file.removesuffix(".pt")], checked, sink)
        return {"bytes": sink.size, "sha256": sink.hash.hexdigest()}

    layout = SnapshotLayout.from_bytes(b"".join(map(bytes, read(snapshot.layout, 0, snapshot.layout.size))))
    try:
        return files.with_retries(attempt)
    except _ShardLost as lost:
        raise OSError(str(lost.__cause__)) from None


class _HashingSink:
    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.hash, self.size = hashlib.sha256(), 0

    def write(self, data: bytes | memoryview) -> int:
        self.hash.update(data)
        self._stream.write(data)
        self.size += len(data)
        return len(data)

    def flush(self) -> None:
        """Closing the stream flushes it."""


def _write_object(snapshot: Snapshot, layout: ObjectLayout, read: Read, sink: Any) -> None:
    """The zip archive that `torch.save` would make."""
    with zipfile.ZipFile(sink, "w") as archive:

        def add(name: str, chunks: Iterable[bytes | memoryview]) -> None:
            entry = zipfile.ZipInfo(f"archive/{name}")
            padding = -(sink.size + _HEADER_BYTES + len(entry.filename)) % _ALIGNMENT
            entry.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(entry, "w", force_zip64=True) as record:
                for chunk in chunks:
                    record.write(chunk)

        add("data.pkl", [layout.pickled])
        add("byteorder", [sys.byteorder.encode()])
        extents = []
        for key, record in layout.records.items():
            if isinstance(record, bytes):
                add(f"data/{key}", [record])
            else:
                extents.append((*record, key))
        for part, group in itertools.groupby(sorted(extents), key=lambda extent: extent[0]):
            within = [extent[1:] for extent in group]
            start, stop = within[0][0], within[-1][0] + within[-1][1]
            with contextlib.closing(read(snapshot.parts[part], start, stop)) as chunks:
                cutter = _Cutter(chunks, start)
                for offset, size, key in within:
                    add(f"data/{key}", cutter.cut(offset, offset + size))
        add("version", [b"3\n"])


class _Cutter:
    """Cuts ranges out of a stream of chunks, in ascending order."""

    def __init__(self, chunks: Iterator[memoryview], start: int) -> None:
        self._chunks, self._start, self._chunk = chunks, start, memoryview(b"")

    def cut(self, start: int, stop: int) -> Iterator[memoryview]:
        while start < stop:
            while start >= self._start + len(self._chunk):
                self._start, self._chunk = self._start + len(self._chunk), next(self._chunks)
            piece = self._chunk[start - self._start : stop - self._start]
            yield piece
            start += len(piece)


def _write_ranks(snapshot: Snapshot, exact: bytes | None, read: Read, sink: Any) -> None:
    """One pickle. It is joined from pieces, so that the large values are never all in memory."""

    def piece(value: Any) -> bytes:
        return pickle.dumps(value, protocol=3)[2:-1]  # the last protocol without frames

    ranks = snapshot.ranks
    small = {
        "common": snapshot.common,
        "exact": exact,
        "ranks": {rank: (own.state, own.seeds, own.loader and tuple(own.loader)) for rank, own in ranks.items()},
        "older": {rank: tuple(own.older) for rank, own in ranks.items() if own.older},
    }
    sink.write(pickle.PROTO + b"\x04" + piece(small) + piece("large") + pickle.EMPTY_DICT)
    for rank in (rank for rank in ranks if ranks[rank].large):
        sink.write(piece(rank) + pickle.EMPTY_DICT)
        for label, shard in ranks[rank].large.items():
            sink.write(piece(label) + (pickle.BINBYTES8 + struct.pack("<Q", shard.size) if shard else pickle.NONE))
            if shard:
                with contextlib.closing(read(shard, 0, shard.size)) as chunks:
                    for chunk in chunks:
                        sink.write(chunk)
            sink.write(pickle.SETITEM)
        sink.write(pickle.SETITEM)
    sink.write(pickle.SETITEM + pickle.STOP)
