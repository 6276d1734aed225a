"""The Unix socket between a node's workers and its store, and what they ask over it."""

import contextlib
import os
import pickle
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from raywatch.checkpoint.snapshot import Shard

NAME = "store.socket"
_HEADER = struct.Struct("=QI")
_DESCRIPTORS_AT_ONCE = 250  # the kernel's limit is 253


class Wants(NamedTuple):
    """The buffers that a rank would like to find ready."""

    attempt: str
    rank: int
    twice: tuple[int, ...] = ()
    """The sizes of the shards that each snapshot has anew."""
    once: tuple[Shard, ...] = ()
    """Shards that last, and need a buffer only while the store lacks them."""


class Watch(NamedTuple):
    """Answered when the ready buffers of those sizes are others than `known`: with all ids, and the new descriptors."""

    wants: Wants
    known: frozenset[int]


class Take(NamedTuple):
    """Asks for a buffer for each of the `shards` that the store lacks. Answered with `Taken`."""

    wants: Wants
    shards: dict[str, int]
    lasting: tuple[str, ...]
    """Those of them that are not replaced by the next snapshot's."""
    others: tuple[str, ...]
    """Shards that need no buffer, to learn whether they are there."""
    mapped: frozenset[int]
    needed: bool
    """If not, only the `mapped` buffers will do."""


class Taken(NamedTuple):
    """Comes with a descriptor for each buffer that was not mapped."""

    found: frozenset[str]
    buffers: dict[str, int] | None
    """The id of each shard's buffer. None unless there is one for all."""


class Publish(NamedTuple):
    """Makes shards of the buffers that were taken for these names, and of these bytes. Other buffers go back."""

    filled: tuple[str, ...]
    small: dict[str, bytes]


class Discard(NamedTuple):
    """Drops these shards, if nobody else has put or found them."""

    names: tuple[str, ...]


class Open(NamedTuple):
    """Answered with `Opened`, soon. The shards then last as long as the connection."""

    names: tuple[str, ...]


class Opened(NamedTuple):
    shards: list[bytes | None] | None
    """None while some are missing. A shard that is None comes as a descriptor."""
    arrived: int
    """Grows while bytes come in from other nodes."""


@contextlib.contextmanager
def short_path(folder: Path, name: str = NAME) -> Iterator[str]:
    """A path to that file which fits the 108 bytes of a socket's address."""
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)


def send(connection: socket.socket, message: Any, descriptors: Sequence[int] = ()) -> None:
    data = pickle.dumps(message, protocol=5)
    connection.sendall(_HEADER.pack(len(data), len(descriptors)) + data, socket.MSG_NOSIGNAL)
    for start in range(0, len(descriptors), _DESCRIPTORS_AT_ONCE):
        socket.send_fds(connection, [b"."], descriptors[start : start + _DESCRIPTORS_AT_ONCE])


def receive(connection: socket.socket, deadline: float | None = None) -> tuple[Any, list[int]]:
    """Raises ConnectionError at the end of the stream, and TimeoutError. The caller closes the descriptors."""
    size, count = _HEADER.unpack(_read(connection, _HEADER.size, deadline))
    message, descriptors = pickle.loads(_read(connection, size, deadline)), list[int]()
    try:
        while len(descriptors) < count:
            _, more, flags, _ = socket.recv_fds(connection, 1, _DESCRIPTORS_AT_ONCE)
            descriptors += more
            if not more or flags & socket.MSG_CTRUNC:
                raise ConnectionError("the store's memory did not arrive: are too many files open?")
    except OSError:
        for descriptor in descriptors:
            os.close(descriptor)
        raise
    return message, descriptors


def _read(connection: socket.socket, size: int, deadline: float | None) -> bytearray:
    data, done = bytearray(size), 0
    while done < size:
        if deadline is not None:
            connection.settimeout(max(0.001, deadline - time.monotonic()))
        count = connection.recv_into(memoryview(data)[done:])
        if not count:
            raise ConnectionError("the other end has closed the connection")
        done += count
    return data
