"""A `ShardStore` as the class of a Ray actor. It is here so that the actor starts without importing Ray Train."""

import asyncio
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np

from raywatch.messages.heartbeat import node_folder
from raywatch.store.shard_store import ShardStore


class _RemotePeer:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def read_chunk(self, name: str, offset: int, size: int, reader: str) -> "Future[Any]":
        return self._actor.read_chunk.remote(name, offset, size, reader).future()

    def end_read(self, reader: str) -> None:
        self._actor.end_read.remote(reader)


class StoreActor:
    def __init__(self, run_id: str) -> None:
        loop = asyncio.get_running_loop()  # Ray runs this in the actor's loop.
        self._warnings: asyncio.Queue[tuple[str, str]] = asyncio.Queue()
        self._peers: dict[str, Any] = {}

        def warn(message: str, key: str) -> None:
            loop.call_soon_threadsafe(self._warnings.put_nowait, (message, key))

        self._store = ShardStore(node_folder(run_id), self._peer, warn)

    async def call(self, method: str, peers: Mapping[str, Any], *arguments: Any) -> tuple[Any, Exception | None]:
        """Returns an error, since Ray would wrap a raised one and put a traceback into its text."""
        self._peers.update(peers)
        try:
            return await getattr(self._store, method)(*arguments), None
        except Exception as error:
            return None, error

    async def drop(self, names: Collection[str]) -> None:
        self._store.drop(names)

    async def next_warning(self) -> tuple[str, str]:
        return await self._warnings.get()

    async def read_chunk(self, name: str, offset: int, size: int, reader: str) -> np.ndarray:
        """An array, which Ray copies straight into its object store and hands to the reader as a view."""
        return np.frombuffer(self._store.read_chunk(name, offset, size, reader).result(), np.uint8)

    async def end_read(self, reader: str) -> None:
        self._store.end_read(reader)

    def _peer(self, node: str) -> _RemotePeer:
        if self._peers.get(node) is None:
            raise ConnectionError("it has no store")
        return _RemotePeer(self._peers[node])
