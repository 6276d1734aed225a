"""The controller's calls for the driver and the command line. They travel as Ray's authenticated actor calls."""

import asyncio
from typing import Any

from raywatch.diagnose.stacks import format_stacks
from raywatch.diagnose.words import format_ranks
from raywatch.ray_train.run import WatchedRun
from raywatch.supervisor.attempt import Attempt, Stage
from raywatch.supervisor.drills import NOTICE_S, run_drill
from raywatch.supervisor.inspection import look_inside
from raywatch.supervisor.timing import in_thread


class Commands:
    _run: WatchedRun

    async def news(self, wait_s: float) -> list[Any]:
        return await in_thread(self._run.announcer.collect, wait_s)

    async def wake_news(self) -> None:
        self._run.announcer.wake()

    async def status(self) -> dict[str, Any]:
        return self._run.announcer.journal.status()

    async def stacks(self, rank: int | None = None) -> str:
        attempt = self._attempt_with(rank or 0)
        workers = {each: worker for each, worker in enumerate(attempt.workers) if rank in (None, each)}

        async def look() -> list[Any]:
            return await asyncio.gather(*(look_inside(worker, with_children=True) for worker in workers.values()))

        found = dict(zip(workers, await self._run.call(look()), strict=True))
        silent = [each for each, inside in found.items() if not inside.stacks]
        text = format_stacks({each: inside.stacks for each, inside in found.items() if inside.stacks})
        return f"{format_ranks(silent)}: no answer\n\n{text}" if silent else text

    async def worker(self, rank: int | None) -> tuple[int, Any]:
        """A rank and its actor. By default it is one that is paused, or else rank 0."""
        workers = self._attempt_with(rank or 0).workers
        if rank is None:
            rank = next((each for each, worker in enumerate(workers) if worker.vitals.position.paused), 0)
        return rank, workers[rank].actor

    async def drill(self, kind: str, rank: int, notice_s: float = NOTICE_S) -> str:
        done = run_drill(self._attempt_with(rank), kind, rank, notice_s)
        self._run.announcer.note(done)
        return done

    def _attempt_with(self, rank: int) -> Attempt:
        attempt = self._run.supervisor.attempt if self._run.started else None
        if attempt is None or attempt.stage is not Stage.TRAINING or attempt.verdict.done():
            raise ValueError("The run is not training at the moment. `raywatch status` says what it is doing.")
        if rank >= len(attempt.workers):
            raise ValueError(f"There is no rank {rank}: the run has {format_ranks(range(len(attempt.workers)))}.")
        return attempt
