"""Plays the lifecycle for the real `Snapshots`, with a real shard store for each node and no cluster."""

import asyncio
import functools
import inspect
import itertools
import shutil
import tempfile
import threading
from pathlib import Path

from raywatch.store.shard_store import ShardStore
from raywatch.supervisor.snapshots.coordinator import Places, RankLink, Snapshots
from raywatch.supervisor.snapshots.waiting import Deadlines
from tests.state.harness import ThreadCrew, wait_until

PATIENT = Deadlines(first_answer_s=60, other_answers_s=60, store_s=60, blamed_s=10, last_resort_s=10, copy_s=60)
OPEN_RUNS = []


@functools.cache
def _loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="supervisor", daemon=True).start()
    return loop


def on_loop(function, *arguments, **keywords):
    async def call():
        result = function(*arguments, **keywords)
        return await result if inspect.isawaitable(result) else result

    return asyncio.run_coroutine_threadsafe(call(), _loop()).result()


class _OnLoop:
    """Lets a test's thread use an object that lives on the supervisor's loop."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        value = on_loop(getattr, self.inner, name)
        return functools.partial(on_loop, value) if inspect.ismethod(value) else value


class Nodes:
    """Implements `Stores`. Each rank has a node of its own, and one that is lost is replaced."""

    def __init__(self, emit, room):
        self._root, self._emit, self._room = Path(tempfile.mkdtemp(prefix="nodes-")), emit, room
        self._names = (f"node-{number}" for number in itertools.count())
        self.seats, self.stores, self.lost = {}, {}, set()

    def of(self, rank):
        if self.seats.get(rank) is None or self.seats[rank] in self.lost:
            self.seats[rank] = next(self._names)
        return self.seats[rank]

    def folder(self, node):
        (self._root / node).mkdir(exist_ok=True)
        return self._root / node

    def places(self):
        seated = frozenset(self.seats.values()) - self.lost
        return Places(seated | {"home"}, frozenset(), seated, "home")

    def at(self, node):
        if node not in self.stores:
            warn = lambda message, key: self._emit("warning", key=key, message=message)  # noqa: E731
            self.stores[node] = ShardStore(self.folder(node), self.stores.__getitem__, warn, lambda: self._room)
        return self.stores[node]

    def end(self, node):
        if node in self.stores and node not in self.lost:
            self.stores.pop(node).close()

    def lose(self, rank):
        self.lost.add(node := self.seats[rank])
        self.at(node).close()

    def clear(self):
        """As the sentinels do once the workers are gone."""
        for path in self._root.glob("*/own-*"):
            path.unlink(missing_ok=True)

    def close(self):
        for store in self.stores.values():
            store.close()
        shutil.rmtree(self._root, ignore_errors=True)


class Run:
    """`step_s` is the step time that the supervisor believes. Without one, it asks for no routine snapshots."""

    def __init__(self, storage, config=None, crew=None, deadlines=PATIENT, step_s=None, budget=0.01, room=1 << 40):
        self.storage, self._crew_type, self.step_s = storage, crew or ThreadCrew, step_s
        self.events, self.rescues, self.reached, self.notes = [], [], [], []
        self.crew, self.unsaved, self._numbers = None, None, itertools.count(1)
        self.nodes = nodes = Nodes(self._emit, room)
        parts = storage, config, budget, self._emit, nodes, nodes.places, asyncio.to_thread, deadlines
        self._snapshots = on_loop(Snapshots, *parts)
        self.snapshots = _OnLoop(self._snapshots)
        self._ticking = asyncio.run_coroutine_threadsafe(self._tick(), _loop())
        self._finished = False
        for run in [run for run in OPEN_RUNS if run._finished]:  # A test may make hundreds.
            run.close()
        OPEN_RUNS.append(self)

    async def _tick(self):
        while True:
            await asyncio.sleep(0.05)
            if self.crew is not None:
                self._snapshots.tick(self.crew.step(), self.step_s)

    def _emit(self, kind, **fields):
        self.events.append({"kind": kind, **fields})

    def said(self, kind):
        return [event["message"] for event in self.events if event["kind"] == kind]

    def saved_steps(self):
        return [event["step"] for event in self.events if event["kind"] == "checkpoint"]

    def receive(self, number, rank, message):
        _loop().call_soon_threadsafe(self._snapshots.receive, number, rank, message)

    def wait_for_storage(self):
        def idle():
            attempt = self._snapshots._attempt
            saving = attempt.trains and any(each.save for each in attempt.rounds._open.values())
            return not (saving or attempt._closing or self._snapshots.writer.busy)

        wait_until(lambda: on_loop(idle) or self.crew.fired)

    def start(self, function, world_size, fault=None):
        number, self.crew = next(self._numbers), None
        crew = self._crew_type(world_size, fault, self, lambda rank, message: self.receive(number, rank, message))
        nodes = [on_loop(self.nodes.of, rank) for rank in range(world_size)]

        def link(rank):
            return RankLink(nodes[rank], crew.pid(rank), lambda request: asyncio.wrap_future(crew.ask(rank, request)))

        crew.launch(function)
        try:
            resume = self.snapshots.begin_attempt(number, [link(rank) for rank in range(world_size)])
        except BaseException:
            crew.kill()
            raise
        self.crew = crew
        crew.start(self.storage, resume, [self.nodes.folder(node) for node in nodes])
        return crew

    def lose_nodes(self, fault):
        lost = {"kill_node": [fault.rank], "kill_nodes": range(self.crew.world_size)}.get(fault.kind, ())
        for rank in lost:
            on_loop(self.nodes.lose, rank)

    def fail(self, function, world_size, fault):
        """One attempt that ends in this fault. Returns the rescue."""
        crew = self.start(function, world_size, fault)
        try:
            wait_until(lambda: crew.fired or crew.ended())
            assert crew.fired, f"{fault} never fired: {crew.outcomes}"
            if fault.kind == "move":
                # The rank holds still until it has been halted, so the move cannot come too late.
                rescue = self.snapshots.rescue(list(range(world_size)), set(), patience_s=60)
            else:
                wait_until(crew.stopped)
                alive = [] if fault.kills_all else list(range(world_size))
                rescue = self.snapshots.rescue(alive, {fault.rank}, patience_s=0)
            self.reached.append(crew.step())
            self.notes += self.snapshots.take_notes()
        finally:
            crew.kill()
            self.nodes.clear()
        self.rescues.append(rescue)
        return rescue

    def finish(self, function, world_size):
        """One attempt without a fault. Returns what each rank returned, or raises what one raised."""
        crew = self.start(function, world_size)
        try:
            wait_until(crew.ended)
            outcomes = [crew.outcomes[rank] for rank in range(world_size)]
            if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
                raise min(errors, key=lambda error: isinstance(error, ConnectionError))
            self.notes += self.snapshots.take_notes()
        finally:
            crew.kill()
            self.nodes.clear()
        self.unsaved = self.snapshots.finish({"done": True}, outcomes[0])
        self._finished = True
        return outcomes

    def close(self):
        """Ends it as the loss of the whole cluster would."""
        self._ticking.cancel()
        on_loop(self.nodes.close)
        OPEN_RUNS.remove(self)
