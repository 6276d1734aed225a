import gc
import sys
from collections import deque

import pytest

from raywatch.journal import segments as archive
from raywatch.journal.objects import Store
from raywatch.journal.reader import find_run
from raywatch.journal.series import MOST_POINTS, Series
from testbed import wait_until
from tests.journal.simulated import SimulatedRun


def retained_bytes(root):
    """The size of the data that raywatch's objects and plain containers reach from `root`."""
    seen, waiting, total = set(), [root], 0
    while waiting:
        item = waiting.pop()
        plain = isinstance(item, dict | list | tuple | set | deque | str | bytes | int | float)
        if id(item) not in seen and (plain or type(item).__module__.startswith("raywatch.journal")):
            seen.add(id(item))
            total += sys.getsizeof(item)
            waiting += gc.get_referents(item)
    return total


def stored_note(run):
    store = Store.at(str(run.path))
    notes = [event for event in archive.read_events(store, archive.segments(store)[-2:]) if event["kind"] == "note"]
    return notes and notes[-1]["message"]


@pytest.mark.slow
def test_memory_is_flat_over_a_week_with_a_fault_every_five_minutes(tmp_path):
    run = SimulatedRun(tmp_path / "run", workers=8, ago_s=7 * 86400, step_s=1.0)
    sizes = []
    for day in range(7):
        for fault in range(288):
            run.train(290, every=58)
            run.checkpoint()
            run.journal.emit("warning", key=f"{day} {fault}", message="slow")
            run.journal.output(run.attempt, 0, "a line\n" * 100, False)
            run.recover(run.fault(stacks=f"stacks {day} {fault}" + "." * 2000), 10)
        if day in (1, 6):
            run.journal.emit("note", message=f"day {day}")
            wait_until(lambda day=day: stored_note(run) == f"day {day}" and len(run.journal._output._groups) <= 1)
            with run.journal._lock:
                sizes.append(retained_bytes(run.journal))
    run.end()
    # The event log's open segment alone varies by up to 128 kB.
    assert 200_000 < sizes[1] < sizes[0] + 300_000
    found = find_run("run")
    status = found.status()
    assert (status["totals"]["incidents"], len(status["incidents"])) == (2016, 200)
    assert status["goodput"] == pytest.approx(290 / 300, abs=1e-4)
    assert not status["incidents"][0]["stacks"] and found.incident(1)["stacks"].startswith("stacks 0 0")
    assert run.warnings == []


def test_4096_ranks_fit_in_few_objects(tmp_path):
    run = SimulatedRun(tmp_path / "run", workers=4096, gpus=True, per_node=8)
    run.train(1)
    for rank in range(4096):
        run.journal.output(1, rank, f"rank {rank}\n", False)
    run.end()
    assert len(find_run("run").status()["ranks"]) == 4096
    assert [output.text for output in find_run("run").output(rank=4000)] == ["rank 4000\n"]
    assert sum(path.is_file() for path in run.path.rglob("*")) <= 70


def test_a_series_covers_its_whole_life_evenly():
    series = Series()
    for second in range(100_000):
        series.add(second, second, second)
    points = series.to_dict()["points"]
    assert MOST_POINTS / 2 <= len(points) <= MOST_POINTS
    assert sum(time < 50_000 for time, _, _ in points) == pytest.approx(len(points) / 2, rel=0.1)
    assert all(value == pytest.approx(time, abs=500) for time, _, value in points)
