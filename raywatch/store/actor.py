"""A `ShardStore` as the class of a Ray actor. It is here so that the actor starts without importing Ray Train."""

import asyncio
from collections.abc import Collection, Mapping
from typing import Any

import ray

from raywatch import _ray
from raywatch.messages.heartbeat import node_folder
from raywatch.store.shard_store import ShardStore

MALLOC_SETTINGS = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "MALLOC_ARENA_MAX": "1",
}
"""For the store's process: glibc keeps what one chunk has used for the next, in one heap for all threads.

gRPC, Ray and Python each copy every chunk. By default each copy gets new pages, which takes longer than all the rest.
"""

_PIECE_BYTES = 100_000
"""Ray sends a result of up to 100 KiB in the reply itself, from process to process.

A larger one goes through both nodes' object stores. That is no faster, takes hundreds of megabytes there because Ray
frees them only once a second, and waits whenever the user's data has filled them.
"""


class _Pieces:
    def __init__(self, references: list[ray.ObjectRef]) -> None:
        self._references = references

    def result(self, timeout: float) -> list[bytes]:
        return _ray.get_beside_loop(self._references, timeout)


class _RemotePeer:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def read_chunk(self, name: str, offset: int, size: int, reader: str) -> _Pieces:
        count = len(_starts(size))
        return _Pieces(self._actor.read_chunk.options(num_returns=count).remote(name, offset, size, reader))

    def end_read(self, reader: str) -> None:
        self._actor.end_read.remote(reader)


def _starts(size: int) -> range:
    """The offsets of the pieces. There are at least two, since Ray does not unpack a single result."""
    return range(0, max(size, 2 * _PIECE_BYTES), _PIECE_BYTES)


class StoreActor:
    def __init__(self, run_id: str) -> None:
        loop = asyncio.get_running_loop()  # Ray runs this in the actor's loop.
        self._warnings: asyncio.Queue[tuple[str, str]] = asyncio.Queue()
        self._peers: dict[str, Any] = {}

        def warn(message: str, key: str) -> None:
            loop.call_soon_threadsafe(self._warnings.put_nowait, (message, key))

        self._store = ShardStore(node_folder(run_id), self._peer, warn)

    async def call(self, method: str, peers: Mapping[str, Any], *arguments: Any) -> tuple[Any, Exception | None]:
        """Calls a method of the store, and returns (result, error).

        Ray would wrap a raised error and put a traceback into its text.
        """
        self._peers.update(peers)
        try:
            return await getattr(self._store, method)(*arguments), None
        except Exception as error:
            return None, error

    async def drop(self, names: Collection[str]) -> None:
        self._store.drop(names)

    async def next_warning(self) -> tuple[str, str]:
        return await self._warnings.get()

    async def read_chunk(self, name: str, offset: int, size: int, reader: str) -> list[bytes]:
        (chunk,) = self._store.read_chunk(name, offset, size, reader).result()
        return [bytes(chunk[start : start + _PIECE_BYTES]) for start in _starts(size)]

    async def end_read(self, reader: str) -> None:
        self._store.end_read(reader)

    def _peer(self, node: str) -> _RemotePeer:
        if self._peers.get(node) is None:
            raise ConnectionError("it has no store")
        return _RemotePeer(self._peers[node])
