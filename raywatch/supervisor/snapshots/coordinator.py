"""The lifecycle's view of tracked state. It runs the `Keeper`, which blocks, in threads."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from raywatch.checkpoint.storage import Storage
from raywatch.messages.snapshots import Resume
from raywatch.supervisor.snapshots.archive import FLUSH_TIMEOUT_S
from raywatch.supervisor.snapshots.keeper import Keeper
from raywatch.supervisor.snapshots.rescue import Rescue


class Places(NamedTuple):
    """Node ids."""

    live: frozenset[str]
    leaving: frozenset[str]
    seated: frozenset[str]
    home: str


class RankLink(NamedTuple):
    node: str
    pid: int
    ask: Callable[[Any], Awaitable[Any]]


class Snapshots:
    def __init__(
        self,
        storage: Storage,
        config: dict | None,
        budget: float,
        emit: Callable[..., None],
        stores: Any,
        places: Callable[[], Places],
        in_thread: Callable[..., Awaitable[Any]],
    ) -> None:
        self._loop = loop = asyncio.get_running_loop()
        self._in_thread, self._number, self.leave_s = in_thread, 0, 0.0
        self.on_commit: Callable[[str, Mapping[str, Any]], object] = lambda path, metrics: None

        def later(function: Callable[..., object], *arguments: Any, **fields: Any) -> None:
            loop.call_soon_threadsafe(partial(function, *arguments, **fields))

        self._keeper = keeper = Keeper(storage, config, partial(later, emit))
        keeper.on_commit = partial(later, lambda *arguments: self.on_commit(*arguments))
        self.tick, self.save_now, self.overdue, self.kept = keeper.tick, keeper.save_now, keeper.overdue, keeper.kept
        self.take_notes, self.finished_result = keeper.take_notes, keeper.finished_result

    @property
    def tracked(self) -> bool:
        return self._keeper.tracked

    @property
    def start_step(self) -> int:
        return self._keeper.start_step

    @property
    def global_batch_size(self) -> int | None:
        return self._keeper.global_batch_size

    @property
    def last_write_s(self) -> float | None:
        return self._keeper.last_write_s

    async def begin_attempt(self, number: int, ranks: list[RankLink]) -> Resume:
        async def ask(rank: int, request: Any) -> Any:
            return await ranks[rank].ask(request)

        def ask_from_thread(rank: int, request: Any) -> Any:
            return asyncio.run_coroutine_threadsafe(ask(rank, request), self._loop)

        self._number = number
        return await self._in_thread(self._keeper.begin_attempt, ask_from_thread, len(ranks), number)

    def receive(self, attempt_number: int, rank: int, message: Any) -> None:
        if attempt_number == self._number:
            self._keeper.receive(rank, message)

    async def rescue(self, ranks: list[int], blamed: set[int], patience_s: float) -> Rescue:
        began = self._loop.time()
        rescue = await self._in_thread(self._keeper.rescue, ranks, blamed, patience_s)
        self.leave_s = self._loop.time() - began if patience_s else self.leave_s
        return rescue

    def needs(self, node_id: str) -> bool:
        return False  # Rescued state is in this process.

    async def secure(self) -> None:
        await self._in_thread(self._keeper.flush, FLUSH_TIMEOUT_S)

    async def finish(self, metrics: Any, return_value: Any) -> str | None:
        await self._in_thread(self._keeper.secure_last)
        return await self._in_thread(self._keeper.finish, metrics, return_value)

    async def close(self) -> str | None:
        return await self._in_thread(self._keeper.close)

    async def newest_checkpoint(self) -> str | None:
        return await self._in_thread(self._keeper.newest_checkpoint)
