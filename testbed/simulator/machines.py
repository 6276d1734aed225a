"""Machines, the network between them and the head, and what all remote processes have in common."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from raywatch.supervisor.cluster import NODE_ID_LABEL, NodeInfo
from testbed.simulator.loop import VirtualLoop

if TYPE_CHECKING:
    from testbed.simulator.sentinel import Sentinel
    from testbed.simulator.stores import Store
    from testbed.simulator.worker import Worker


class Machine:
    def __init__(self, loop: VirtualLoop, number: int, seats: int, latency_s: float) -> None:
        self.loop, self.number, self.seats, self.latency_s = loop, number, seats, latency_s
        self.id = f"node-{number}" if number else "head"
        self.info = NodeInfo(self.id, f"10.0.{number // 250}.{number % 250}", 1, {NODE_ID_LABEL: self.id})
        self.free = seats
        self.running = True
        self.connected = True
        """Packets pass between it and the rest."""
        self.listed = True
        """Ray takes it to be alive."""
        self.leaves_at: float | None = None
        """When its preemption notice runs out, by the loop's clock."""
        self.cut_from: list[Machine] = []
        self.idle_since = self.back_at = loop.now
        self.workers: dict[int, Worker] = {}
        self.sentinel: Sentinel | None = None
        self.store: Store | None = None
        self._backlog: list[tuple[Callable[..., object], tuple]] = []

    def __repr__(self) -> str:
        return self.id

    @property
    def answers(self) -> bool:
        return self.running and self.connected

    @property
    def busy(self) -> bool:
        """As Ray sees it: any actor keeps a node from being idle, even one that has no resources."""
        return self.free < self.seats or any(process.alive for process in self.processes())

    def processes(self) -> list["Process"]:
        return [process for process in (*self.workers.values(), self.sentinel, self.store) if process]

    def reaches(self, other: "Machine") -> bool:
        return other is self or (self.connected and other.connected and other not in self.cut_from)

    def send(self, receive: Callable[..., object], *arguments: Any) -> None:
        """A message between it and the head, either way. Messages keep their order, and wait out a silence."""
        self.loop.call_later(self.latency_s, self.deliver, receive, arguments)

    def deliver(self, receive: Callable[..., object], arguments: tuple = ()) -> None:
        if self.connected:
            receive(*arguments)
        else:
            self._backlog.append((receive, arguments))

    def reconnect(self) -> None:
        self.connected, self.back_at = True, self.loop.now
        backlog, self._backlog = self._backlog, []
        for receive, arguments in backlog:
            receive(*arguments)


class Process:
    """An actor. Its calls fail once the head hears of its death, and wait while it is frozen or its node is silent."""

    death: type[Exception] = ConnectionError

    def __init__(self, machine: Machine) -> None:
        self.machine, self.loop = machine, machine.loop
        self.alive, self.frozen = True, False
        self.known_dead = False
        self._open: dict[asyncio.Future, None] = {}
        if not machine.running:
            self.die()
        if not machine.listed:
            self.fail_calls()

    def expect(self) -> asyncio.Future:
        """A future for `answer`."""
        future = self.loop.create_future()
        if self.known_dead:
            future.set_exception(self.error())
        else:
            self._open[future] = None
        return future

    def call(self, serve: Callable[..., Any], *arguments: Any) -> asyncio.Future:
        """The future of what `serve` returns on the machine."""
        return self.call_slow(lambda future: self.answer(future, serve(*arguments)))

    def call_slow(self, serve: Callable[..., object], *arguments: Any) -> asyncio.Future:
        """`serve` gets the future first, and answers it in its own time."""
        future = self.expect()
        self.tell(serve, future, *arguments)
        return future

    def tell(self, serve: Callable[..., object], *arguments: Any) -> None:
        self.machine.send(self._serve, serve, arguments)

    def later(self, delay_s: float, serve: Callable[..., object], *arguments: Any) -> None:
        self.loop.call_later(delay_s, self._serve, serve, arguments)

    def answer(self, future: asyncio.Future, result: Any) -> None:
        """An exception is raised to the caller."""
        self.machine.send(self.settle, future, result)

    def settle(self, future: asyncio.Future, result: Any) -> None:
        self._open.pop(future, None)
        if future.done():
            return
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)

    def die(self) -> None:
        if self.alive:
            self.alive = False
            self.machine.send(self.fail_calls)

    def fail_calls(self) -> None:
        self.known_dead = True
        for future in list(self._open):
            self.settle(future, self.error())

    def error(self) -> Exception:
        return self.death(f"the process on {self.machine.id} has died")

    def _serve(self, serve: Callable[..., object], arguments: tuple) -> None:
        if self.alive and not self.frozen:
            serve(*arguments)


class Knock:
    def __init__(self, machine: Machine) -> None:
        self._machine, self._due = machine, machine.loop.now + 2 * machine.latency_s
        self._answer: bool | None = None

    def answer(self) -> bool | None:
        machine = self._machine
        if self._answer is None and machine.connected and machine.loop.now >= self._due:
            self._answer = machine.running
        return self._answer

    def close(self) -> None:
        self._due = float("inf")
