"""`WatchConfig(prepare_ahead=True)` on Ray. The simulator has the variations."""

import re
import signal

import pytest

from testbed import LocalRay
from tests.runs.faults import Fault
from tests.runs.harness import Run, assert_nothing_left
from tests.runs.test_ray_data import ONCE_EACH
from tests.runs.test_sharded import faultless
from tests.state.sharded_jobs import Job

AHEAD = {"prepare_ahead": True}


def await_next_attempt(run, index, state="ready"):
    """Waits until the fault of this index holds a rank, and the next attempt is in that state."""
    run.wait(lambda: run.fired(index), f"fault {index}")
    run.wait(lambda: any(not attempt["ended"] for attempt in run.status["attempts"]), "the journal")
    began = max(attempt["started"] for attempt in run.status["attempts"])
    has_begun = lambda: sum(each["time"] > began and each["idle"] for each in run.lines("starts"))  # noqa: E731
    run.wait(lambda: has_begun() and (run.status.get("next_attempt") or {}).get("state") == state, state)


def release_when(run, index, state="ready"):
    await_next_attempt(run, index, state)
    run.release(index)


def was_prepared(run, index):
    """Whether the process in which this fault fired had begun the function before an earlier attempt ended."""
    fired = run.fired(index)
    (start,) = (each for each in run.lines("starts") if all(each[key] == fired[key] for key in ("address", "pid")))
    return any(start["time"] < (attempt["ended"] or 0) < fired["time"] for attempt in run.status["attempts"])


def test_a_crash_and_a_notice_skip_the_setup_and_a_lost_node_restarts_as_usual(cluster, weights):
    faults = [Fault("wait", 1, 5), Fault("kill", 1, 5)]
    faults += [Fault("wait", 0, 13), Fault("notice", 0, 13, seconds=280), Fault("wait", 0, 13)]
    faults += [Fault("wait", 1, 23), Fault("vanish", 1, 23), Fault("sleep", 1, 35)]
    run = Run(cluster, "ahead.replicated", faults, config={"step_s": 0}, watch={**AHEAD, "spares": 1})
    release_when(run, 0)
    release_when(run, 2)
    run.wait(lambda: run.fired(5), "the move")
    cluster.add_node()
    release_when(run, 5)
    assert run.value() == weights
    assert run.story == [("process_killed", [1], 0), ("preemption", [0], 0), ("node_lost", [1], 0)]
    assert [was_prepared(run, index) for index in (0, 2, 5, 7)] == [False, True, True, False]
    assert [attempt["attempt"] for attempt in run.status["attempts"]] == [1, 2, 3, 4] and run.warnings == []
    assert [report["metrics"][0]["epoch"] for report in run.lines("reports")] == [0, 1, 2, 3]
    assert len(run.lines("starts")) > 2 * 4, "some preparations were dropped"
    assert len(re.findall("rank 0 sets up", run.command("logs", "--rank", "0").stdout)) == 4, "and printed nothing"
    assert_nothing_left(cluster)


def test_sharded_state_is_prepared_and_a_setup_that_fails_is_no_incident(local_ray, tmp_path):
    faults = [Fault("wait", 1, 6), Fault("kill", 1, 6), Fault("bug", 1, point="beginning", after=1)]
    faults += [Fault("wait", 0, 14), Fault("kill", 0, 14), Fault("sleep", 0, 22)]
    run = Run(local_ray, "ahead.fsdp", faults, config={"kind": "fsdp2"}, watch=AHEAD)
    release_when(run, 0)
    run.wait(lambda: run.warnings, "the warning")
    release_when(run, 3, "off")
    assert run.value() == faultless(tmp_path, Job("fsdp2", epochs=6))
    assert [(cause, ranks) for cause, ranks, _ in run.story] == [("process_killed", [1]), ("process_killed", [0])]
    assert [was_prepared(run, index) for index in (0, 3, 5)] == [False, True, False]
    second = run.status["attempts"][1]
    assert second["started"] < run.fired(2)["time"] < second["ended"], "the set-up failed beside training"
    (warning,) = run.warnings
    assert "could not be prepared ahead: rank 1 failed: ValueError: a bug of the user's own" in warning
    assert len(run.lines("exceptions")) == 2


def test_what_comes_before_track_reports_and_reads_nothing_before_its_turn(local_ray):
    faults = [Fault("wait", 1, 9), Fault("kill", 1, 9), Fault("sleep", 1, 10)]
    run = Run(local_ray, "ahead.reporting_first", faults, dataset="from_memory", config={"step_s": 0}, watch=AHEAD)
    release_when(run, 0)
    assert run.value() == ONCE_EACH and was_prepared(run, 2)
    assert [each["name"] for each in run.lines("found")] == [None, None, "first-0", "first-0"]
    assert [each["time"] > run.fired(1)["time"] for each in run.lines("found")] == [False, False, True, True]
    assert sorted(path.name for path in run.path.glob("first-*")) == ["first-0", "first-1"]
    assert run.story == [("process_killed", [1], 0)]
    assert any("waits at ray.train.get_all_reported_checkpoints" in warning for warning in run.warnings)


def test_a_stop_ends_the_prepared_attempt_too_and_a_relaunch_prepares_anew(local_ray, weights):
    def launch(step, *more, name=None, **watch):
        faults = [Fault("wait", 1, step), *more]
        run = Run(local_ray, "ahead.replicated", faults, name=name, config={"step_s": 0}, watch=AHEAD | watch)
        await_next_attempt(run, 0)
        return run

    first = launch(3)
    first.command("stop", check=True)
    assert first.process.wait(120) == 0 and first.status["next_attempt"] is None
    assert first.status["checkpoint"]["step"] == 3
    assert_nothing_left(local_ray)

    second = launch(7, name=first.name)
    second.process.send_signal(signal.SIGTERM)
    second.process.wait(120)
    assert second.status["checkpoint"]["step"] == 7 and second.story == []
    assert_nothing_left(local_ray)

    back = launch(6, Fault("kill", 1, 6), Fault("sleep", 1, 8), name=first.name, resume_from=3)
    back.release(0)
    assert back.value() == weights and was_prepared(back, 2)
    assert back.story == [("process_killed", [1], 0)] and back.warnings == []


@pytest.mark.gpu
@pytest.mark.ray
def test_the_next_attempt_waits_on_the_same_gpu():
    options = {"workers": 1, "torch": {"backend": "nccl"}, "scaling": {"use_gpu": True}}
    faults = [Fault("wait", 0, 15), Fault("kill", 0, 15), Fault("sleep", 0, 25)]
    with LocalRay(cpus=4, gpus=1) as local:
        calm = Run(local, "ahead.on_gpu", **options).value()
        run = Run(local, "ahead.on_gpu", faults, watch=AHEAD, **options)
        release_when(run, 0)
        assert run.value() == calm, run.output
    print(run.output)
    assert [cause for cause, _, _ in run.story] == ["process_killed"] and was_prepared(run, 2) and run.warnings == []
