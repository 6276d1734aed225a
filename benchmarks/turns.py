"""Two runs that take short turns on the machine, whose speed drifts by more than they differ."""

import contextlib
import itertools
import math
import random
import signal
import time
from statistics import median, stdev

from benchmarks.runs import Run

_TURN_S = 0.6, 1.4
"""Shorter than raywatch's timeouts. It is drawn at random, so that a turn ends at any point of a step."""


class Turns:
    """Between its turns, all processes of the run's cluster are stopped, so that their work falls into its own time."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.spans: list[tuple[float, float]] = []
        self._stopped: list = []

    def stop(self) -> None:
        """The workers stop last and go on first, so that no sentinel sees them stopped."""
        workers, cluster = self.run.worker_processes(), self.run.cluster
        processes = [(node, pid) for node in (cluster.head, *cluster.nodes) for pid in node.processes()]
        self._stopped = sorted(processes, key=lambda each: (each[0].address, each[1]) in workers)
        self._signal(self._stopped, signal.SIGSTOP)

    def go_on(self) -> None:
        self._signal(self._stopped[::-1], signal.SIGCONT)

    def take(self, seconds: float) -> None:
        began = time.time()
        self.go_on()
        time.sleep(seconds)
        self.stop()
        self.spans.append((began, time.time()))
        if self.run.ended():
            raise RuntimeError("the run ended during its turns")

    def step_times(self, first: int, last: int) -> list[float]:
        """By the run's own clock, which stands still between its turns."""
        return [sum(_overlap(span, step) for span in self.spans) for step in self._steps(first, last)]

    def medians(self, first: int, last: int) -> list[float | None]:
        """For each turn, the median of the steps that lay wholly in it."""
        inside = ([b - a for a, b in self._steps(first, last) if began <= a and b <= end] for began, end in self.spans)
        return [median(each) if each else None for each in inside]

    def _steps(self, first: int, last: int) -> list[tuple[float, float]]:
        ends = [event.time for event in self.run.steps() if event.rank == 0 and first <= event.step <= last]
        if len(ends) != last - first + 1:
            raise RuntimeError(f"steps {first} to {last} were not each taken once")
        return list(itertools.pairwise(ends))

    @staticmethod
    def _signal(processes: list, number: int) -> None:
        for node, pid in processes:
            with contextlib.suppress(ProcessLookupError):
                node.signal(pid, number)


def _overlap(a: tuple[float, float], b: tuple[float, float]) -> float:
    return max(0.0, min(a[1], b[1]) - max(a[0], b[0]))


def advance(goals: dict[Turns, int], timeout_s: float) -> None:
    """Until each is past its step. One that is already gets only a moment, so that it is never stopped for long."""
    chance, deadline = random.Random(0), time.monotonic() + timeout_s
    while behind := [each for each, step in goals.items() if each.run.step() <= step]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s:g} s for steps {list(goals.values())}")
        for each in goals:
            each.take(chance.uniform(*_TURN_S) if each in behind else 0.05)


def standard_error(ours: list[float | None], theirs: list[float | None]) -> float:
    """Of the ratio of two runs' speeds, from how it varies between pairs of turns."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True) if a and b]
    return stdev(ratios) / math.sqrt(len(ratios)) if len(ratios) > 1 else math.inf
