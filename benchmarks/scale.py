"""The real supervisor, verdicts, snapshot coordinator, journal and panel, on a simulated cluster."""

import contextlib
import gc
import os
import statistics
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from pyarrow.fs import LocalFileSystem

import raywatch
from benchmarks.results import Results, parser
from raywatch.journal.objects import encode
from raywatch.journal.reader import find_run
from raywatch.journal.writer import Journal
from raywatch.supervisor.lifecycle import Lifecycle
from raywatch.supervisor.states import State
from testbed.simulator import Fault, Job, Product, Scenario, World
from testbed.simulator.invariants import Invariants
from testbed.simulator.journal import MemoryJournal
from testbed.simulator.loop import Handle, VirtualLoop

PER_NODE, FAULTS_A_DAY, SETTLED_S, MEASURED_S = 8, 48, 8.0, 10.0


class TimedLoop(VirtualLoop):
    """Adds up the CPU time of all but the simulator's own callbacks.

    That time passes on its clock too, so that events pile up behind a busy supervisor as they really would.
    """

    def __init__(self) -> None:
        super().__init__()
        self.cpu_s = 0.0
        self.ticks: list[tuple[float, float]] = []
        """When each ran, and its CPU time."""

    def call(self, handle: Handle) -> None:
        if (getattr(handle.callback, "__module__", None) or "").startswith("testbed"):
            return super().call(handle)
        self.timed(super().call, handle)

    def timed(self, function: Callable[..., None], *arguments: Any) -> None:
        began = time.thread_time()
        function(*arguments)
        took_s = time.thread_time() - began
        self.cpu_s, self.now = self.cpu_s + took_s, self.now + took_s


class TimedLifecycle(Lifecycle):
    _loop: TimedLoop

    def post(self, message: Any) -> None:
        self._loop.timed(super().post, message)

    async def _tick(self) -> float:
        began = time.thread_time()
        pause_s = await super()._tick()
        self._loop.ticks.append((self._loop.now, time.thread_time() - began))
        return pause_s


class QuickInvariants(Invariants):
    """Leaves out the two checks that look at every node from within the supervisor's own calls."""

    def overwriting(self, *_: Any) -> contextlib.AbstractContextManager:
        return contextlib.nullcontext()

    giving_back = overwriting


class RealJournalToo(MemoryJournal):
    real: Journal

    def emit(self, kind: str, /, **fields: Any) -> None:
        super().emit(kind, **fields)
        self.real.emit(kind, **fields)

    def incident(self, incident: raywatch.Incident) -> None:
        super().incident(incident)
        self.real.incident(incident)

    def observe(self, *seen: Any) -> None:
        self.real.observe(*seen)

    def status(self) -> dict[str, Any]:
        return self.real.status()


class MeasuredWorld(World):
    """Its wall clock jumps ahead by `jump_s` after each fault."""

    journal_type, invariants_type = RealJournalToo, QuickInvariants
    jump_s = 0.0
    on_enter: Callable[[State], None]

    def time(self) -> float:
        return super().time() + self.jump_s * len(self.faults.fired)

    def enter(self, state: State) -> None:
        super().enter(state)
        self.on_enter(state)


@contextlib.contextmanager
def simulated_run(folder: str, name: str, ranks: int, faults: tuple[Fault, ...]) -> Iterator[MeasuredWorld]:
    job = Job(steps_per_epoch=16, step_s=0.5, import_s=0.3, state_bytes=10**9)
    scenario = Scenario(faults, job, ranks, machines=-(-ranks // PER_NODE), seats=PER_NODE, reads_gpus=True)
    world = MeasuredWorld(scenario, Product(lifecycle=TimedLifecycle), TimedLoop())
    world.journal.real = Journal(LocalFileSystem(), f"{folder}/{name}", name, warn=print, clock=world.time)
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], 25 * ranks))  # as the controller does
    try:
        yield world
    finally:
        gc.set_threshold(*thresholds)
        world.journal.real.close()


def measure_ticks(folder: str, ranks: int) -> dict[str, float]:
    name, cpu_at = f"ranks-{ranks}", {}

    def note(moment: object) -> None:
        cpu_at.setdefault(moment, loop.cpu_s)

    with simulated_run(folder, name, ranks, (Fault("crash", after_s=SETTLED_S + MEASURED_S, rank=1),)) as world:
        loop, world.on_enter = world.loop, lambda state: note((state, len(world.attempts)))
        for at in (SETTLED_S, SETTLED_S + MEASURED_S):
            loop.call_at(at, note, at)
        world.run()
    assert [incident.cause for incident in world.incidents] == ["process_killed"], world.format_trace()
    ticks_s = [cpu_s for at, cpu_s in loop.ticks if SETTLED_S <= at < SETTLED_S + MEASURED_S]
    began = time.thread_time()
    encode(find_run(name).snapshot())
    return {
        "ranks": ranks,
        "tick_ms": round(1000 * statistics.median(ticks_s), 1),
        "worst_tick_ms": round(1000 * max(ticks_s), 1),
        "cores": round((cpu_at[SETTLED_S + MEASURED_S] - cpu_at[SETTLED_S]) / MEASURED_S, 2),
        "panel_ms": round(1000 * (time.thread_time() - began), 1),
        "restart_s": round(cpu_at[State.TRAINING, 2] - cpu_at[SETTLED_S + MEASURED_S], 2),
    }


def measure_week(folder: str, ranks: int = 64, days: int = 7, faults_a_day: int = FAULTS_A_DAY) -> dict[str, Any]:
    """Only the memory that raywatch's own lines have taken counts."""
    megabytes: list[float] = []
    ours = [tracemalloc.Filter(True, f"{Path(raywatch.__file__).parent}/*")]

    def weigh(state: State) -> None:
        if state is State.TRAINING and len(world.faults.fired) >= faults_a_day * (len(megabytes) + 1):
            world.forget_past()
            world.loop.ticks.clear()
            gc.collect()
            traces = tracemalloc.take_snapshot().filter_traces(ours).traces
            megabytes.append(round(sum(trace.size for trace in traces) / 1e6, 2))

    crashes = tuple(Fault("crash", State.TRAINING, after_s=2.2, rank=n % ranks) for n in range(days * faults_a_day))
    tracemalloc.start()
    try:
        with simulated_run(folder, "week", ranks, crashes) as world:
            world.jump_s, world.on_enter = 86400 / faults_a_day, weigh
            world.run()
    finally:
        tracemalloc.stop()
    return {"ranks": ranks, "faults": len(crashes), "megabytes_after_each_day": megabytes}


def main(argv: list[str] | None = None) -> int:
    options = parser(__doc__).parse_args(argv)
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, RAYWATCH_HOME=f"{folder}/home"):
        for ranks in (64, 512, 4096):
            Results(options.results, "scale").record(measure_ticks(folder, ranks), "ranks")
        Results(options.results, "week").record(measure_week(folder), "ranks")
    return 0


if __name__ == "__main__":
    sys.exit(main())
