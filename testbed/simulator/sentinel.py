"""A node's sentinel, which reads its workers from outside."""

import asyncio
import signal
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from raywatch.messages.heartbeat import Heartbeat, Vitals, Watched
from testbed.simulator.loop import Handle
from testbed.simulator.machines import Machine, Process

if TYPE_CHECKING:
    from testbed.simulator.worker import Worker
    from testbed.simulator.world import World

_STARTS_IN_S, _KNOCK_LASTS_S = 0.3, 1.2


class Sentinel(Process):
    def __init__(self, world: "World", machine: Machine) -> None:
        super().__init__(machine)
        self._world = world
        self._watched: dict[int, Worker] = {}
        self._up_at = self.loop.now + _STARTS_IN_S
        self._asked: tuple[asyncio.Future, Handle] | None = None
        self._news = False
        self.asked_at = self.loop.now
        """When the supervisor last asked for a heartbeat."""

    def watch(self, watched: Watched) -> None:
        self.tell(self._watch, watched.pid)

    def beat(self, stalled: bool, wait_s: float) -> asyncio.Future:
        # One timer stands for the request, the wait and the answer, since heartbeats are most of all events.
        future, self.asked_at = self.expect(), self.loop.now
        wait_s = max(0.0 if self._news else wait_s, self._up_at - self.loop.now) + 2 * self.machine.latency_s
        self._asked = future, self.loop.call_later(wait_s, self.machine.deliver, self._beat, (future,))
        return future

    def hurry(self, pid: int) -> None:
        """No process here takes CPU from another."""

    def stop(self, pid: int, timeout_s: float) -> asyncio.Future:
        return self.call(self._stop, pid)

    def signal(self, pid: int, number: int) -> None:
        self._with(pid, lambda worker: worker.freeze() if number == signal.SIGSTOP else worker.die(), None)

    def stacks(self, pid: int) -> asyncio.Future:
        return self._with(pid, lambda worker: worker.stacks(), ())

    def reaches(self, peers: Sequence[tuple[str, int]]) -> asyncio.Future:
        def knock(future: asyncio.Future) -> None:
            reached = [self.machine.reaches(self._world.by_address[address]) for address, _ in peers]
            self.later(0.0 if all(reached) else _KNOCK_LASTS_S, self.answer, future, reached)

        return self.call_slow(knock)

    def close(self) -> asyncio.Future:
        def stop_all() -> None:
            for pid in list(self._watched):
                self._stop(pid)

        return self.call(stop_all)

    def kill(self) -> None:
        self.machine.send(self.die)

    def saw_exit(self, worker: "Worker") -> None:
        if worker.pid not in self._watched:
            return
        self._news = True
        if self._asked:
            future, timer = self._asked
            timer.cancel()
            self.machine.send(self._beat, future)

    def _watch(self, pid: int) -> None:
        if worker := self.machine.workers.get(pid):
            self._watched[pid] = worker

    def _beat(self, future: asyncio.Future) -> None:
        if self.alive and not self.frozen and not future.done():
            self._asked, self._news = None, False
            vitals = {pid: worker.vitals() for pid, worker in self._watched.items()}
            self.settle(future, Heartbeat(vitals, self._world.time()))

    def _stop(self, pid: int) -> tuple[bool, Vitals]:
        if (worker := self._watched.pop(pid, None)) is None:
            return True, Vitals()
        worker.end()
        return True, Vitals(worker.progress.read())

    def _with(self, pid: int, action: Callable[["Worker"], object], otherwise: object) -> asyncio.Future:
        return self.call(lambda: action(self._watched[pid]) if pid in self._watched else otherwise)
