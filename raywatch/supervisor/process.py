"""One worker process, from its start as an understudy to its confirmed death."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

import ray

from raywatch.diagnose.evidence import Output
from raywatch.messages.heartbeat import Vitals, Watched
from raywatch.supervisor.nodes import Node, Nodes
from raywatch.supervisor.timing import reply, start_task

_GONE_WITHIN_S, _CREATED_WITHIN_S = 30.0, 5.0


@dataclass(frozen=True)
class Hello:
    """A process's answer once it is warm."""

    watched: Watched
    metadata: Any
    """Ray Train's own description of it."""
    storage_problem: str | None
    uses_gib: bool = False


class Process:
    """What each tick asks of all processes is worked out in `hear`, since a pass over thousands of vitals is slow."""

    def __init__(self, actor: Any, created: Any, hello: Any, node: Node, nodes: Nodes) -> None:
        self.actor, self.node = actor, node
        self.hello: Hello | None = None
        self.pid: int | None = None
        self.hear(Vitals(), 0.0)
        self.label: tuple[int, int] | None = None
        """Its attempt and rank, once it has been promoted."""
        self._nodes = nodes
        self.creating = start_task(reply(created))
        self.warming = start_task(self._warm(hello))

    @property
    def broken(self) -> bool:
        return self.exited or (self.hello is None and self.warming.done())

    @property
    def warm(self) -> bool:
        return self.hello is not None and not self.exited

    def hear(self, vitals: Vitals, at: float) -> None:
        """`at` is by the controller's `Clock`."""
        position, activity = vitals.position, vitals.activity
        self.vitals, self.heard_at, self.heard_wall_s = vitals, at, time.time()
        self.step, self.moves, self.moved_at = position.step, position.moves, at - position.moved_s
        self.exited = vitals.exit is not None
        self.stopped = activity is not None and self.pid in activity.stopped
        self.paused = position.paused or (activity is not None and activity.traced)
        self.ailing_gpus = tuple(gpu for gpu in vitals.gpus if gpu.fault or gpu.restart or gpu.notes or gpu.throttling)

    async def await_creation(self) -> None:
        """Ray prints a crash report for an actor that is ended while it is being created."""
        if not self.node.doubted and not self.node.gone:
            await asyncio.wait([self.creating], timeout=_CREATED_WITHIN_S)

    async def stop(self) -> tuple[bool, Output]:
        """Kill it. Returns whether it is gone, and its last output. A silent node keeps this waiting."""
        self.warming.cancel()
        node, pid = self.node, self.pid
        stopping = node.sentinel.stop.remote(pid, _GONE_WITHIN_S) if pid and node.sentinel else None
        # This also ends Ray's own waits on the actor, which have no deadline.
        ray.kill(self.actor)
        node.watched.pop(pid or 0, None)
        if stopping is None:
            return True, Output()
        answer = start_task(reply(stopping))
        # A sentinel that is stuck is replaced, which ends this wait too.
        await asyncio.wait([answer])
        if answer.exception():
            return True, Output()
        gone, last = answer.result()
        if last.position.moves:
            self.hear(Vitals(last.position, exit=self.vitals.exit), self._nodes.clock.now())
        return gone, last.output

    async def _warm(self, hello: Any) -> None:
        self.hello = answer = await reply(hello)
        self.pid = answer.watched.pid
        self._nodes.watch(self.node, answer.watched)
