from dataclasses import replace

import pytest

from tests.journal.simulated import SimulatedRun


@pytest.fixture
def run(tmp_path):
    """A run with 1 s steps, whose first step was 100 s ago."""
    run = SimulatedRun(tmp_path / "run", step_s=1.0)
    run.wait(500)
    assert run.journal.status()["goodput"] is None
    run.train(101)
    yield run
    run.end()
    assert run.warnings == []


def goodput(run):
    return pytest.approx(run.journal.status()["goodput"])


def test_start_up_costs_nothing(run):
    assert goodput(run) == 1


def test_downtime_and_redone_steps_are_lost(run):
    run.recover(run.fault(), 10, redone=30)
    run.train(90)
    assert goodput(run) == 160 / 200


def test_an_open_incident_counts_so_far_and_stops_with_the_run(run):
    run.fault(action="wait")
    run.wait(100)
    assert goodput(run) == 0.5
    run.journal.emit("run_ended", state="failed")
    run.wait(1000)
    assert goodput(run) == 0.5


@pytest.mark.parametrize("second_time", [0, 5], ids=["from the same step", "from the second fault"])
def test_a_second_fault_during_a_restart_is_not_counted_twice(run, second_time):
    first = run.fault()
    run.wait(5)
    second = replace(first, id=2, time=first.time + second_time)
    run.journal.incident(second)
    run.wait(20)
    assert goodput(run) == 100 / 125
    run.journal.incident(replace(first, downtime_s=5))
    assert goodput(run) == 100 / 125
    run.recover(second, 0)
    run.journal.incident(replace(second, downtime_s=20))
    assert goodput(run) == 100 / 125
    assert run.journal.status()["totals"]["incidents"] == 2


@pytest.mark.parametrize(("action", "steps"), [("warn", 0), ("move", 20)])
def test_a_warning_or_a_notice_costs_nothing_by_itself(run, action, steps):
    run.fault(action=action)
    run.wait(20)
    run.train(steps)
    assert goodput(run) == 1


def test_a_fault_before_the_first_step_is_downtime_but_not_lost_goodput(tmp_path):
    run = SimulatedRun(tmp_path / "run")
    incident = run.fault()
    run.wait(30)
    run.train(10)
    run.journal.incident(replace(incident, downtime_s=30.5))
    run.end()
    assert goodput(run) == 1
    assert run.journal.status()["totals"]["downtime_s"] == 30.5
