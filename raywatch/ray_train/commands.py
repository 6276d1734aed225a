"""The controller's calls for the driver and the command line. They travel as Ray's authenticated actor calls."""

from typing import Any

from raywatch.messages.lifecycle import Drill, FindWorker, GetStacks
from raywatch.ray_train.run import WatchedRun
from raywatch.ray_train.waiting import in_thread
from raywatch.supervisor.commands import NOT_TRAINING


class Commands:
    _run: WatchedRun

    async def news(self, wait_s: float) -> list[Any]:
        return await in_thread(self._run.news.collect, wait_s)

    async def wake_news(self) -> None:
        self._run.news.put(None)

    async def status(self) -> dict[str, Any]:
        return self._run.journal.status()

    async def stacks(self, rank: int | None = None) -> str:
        return await self._command(GetStacks(rank))

    async def worker(self, rank: int | None) -> tuple[int, Any]:
        """A rank and its actor. By default it is one that is paused, or else rank 0."""
        found, handle = await self._command(FindWorker(rank))
        return found, handle.actor

    async def drill(self, kind: Any, rank: int, notice_s: float = Drill.notice_s) -> str:
        return await self._command(Drill(kind, rank, notice_s))

    async def _command(self, command: GetStacks | FindWorker | Drill) -> Any:
        if not self._run.started:
            raise ValueError(NOT_TRAINING)
        return await self._run.ask(command)
