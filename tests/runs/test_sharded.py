"""Sharded state through each kind of fault. tests/state has every way of sharding, and the simulator the variations."""

import pytest

from tests.runs.faults import Fault
from tests.runs.harness import Run, assert_nothing_left
from tests.runs.sharded import fingerprint
from tests.state.harness import ProcessCrew, folder
from tests.state.run import Run as PlainRun
from tests.state.sharded_jobs import Job


def faultless(tmp_path, job):
    """In plain processes, which take a fifth of the time."""
    return fingerprint(PlainRun(folder(tmp_path), crew=ProcessCrew).finish(job, 2)[0][0])


def test_fsdp_outlives_a_crash_a_lost_node_a_second_loss_and_a_notice(cluster, tmp_path):
    faults = [
        Fault("kill", 1, 2),
        Fault("outside", 0, 6),
        Fault("vanish", 1, point="restored", after=1),
        Fault("notice", 0, 9, seconds=8),
    ]
    cluster.add_node()
    cluster.add_node()
    run = Run(cluster, "sharded.train", faults, config={"kind": "fsdp2"}, linger=True)
    run.wait(lambda: run.fired(1) and (run.status["checkpoint"] or {}).get("step", 0) >= 4, "the first epoch")
    cluster.node_at(run.fired(1)["address"]).vanish()
    run.wait(lambda: len(run.incidents) == 4 and run.incidents[-1]["downtime_s"] is not None, "the move")
    run.hurry()
    assert run.value() == faultless(tmp_path, Job("fsdp2", epochs=6))
    assert [(cause, ranks) for cause, ranks, _ in run.story] == [
        ("process_killed", [1]),
        ("node_lost", [0]),
        ("node_lost", [1]),
        ("preemption", [0]),
    ]
    crash, *_, notice = run.incidents
    assert crash["steps_redone"] == crash["step"] - crash["resumed_step"] <= 1
    assert ("the state is sharded" in crash["note"]) == bool(crash["steps_redone"])
    assert sum(redone for _, _, redone in run.story[1:3]) <= 2 and notice["steps_redone"] == 0
    assert_nothing_left(cluster)


@pytest.mark.xdist_group("hangs")
@pytest.mark.parametrize("kind, collective", [("fsdp2", "all_gather"), ("deepspeed3", "all_")])
def test_a_hang_is_named_under_the_frameworks_collectives(local_ray, kind, collective):
    run = Run(local_ray, "sharded.train", [Fault("deadlock", 1, 14)], config={"kind": kind})
    run.value()
    (incident,) = run.incidents
    assert (incident["cause"], incident["ranks"]) == ("hang", [1])
    assert "in deadlock" in incident["summary"] and f"1 rank waits for it in {collective}" in incident["summary"]
    assert incident["steps_redone"] == 14 - incident["resumed_step"] <= 2
