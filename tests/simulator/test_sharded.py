"""Directed faults on sharded state, with the default timeouts. The simulator checks its invariants in each too.

These jobs take snapshots after steps 9, 13, 17 and so on. With 100 MB of state, the one after 13 is at 29.
"""

from dataclasses import replace

import pytest

from raywatch.supervisor.states import State
from testbed.simulator import Fault, Job, Scenario, simulate

FSDP, HSDP, STAGES = (Job(sharding=each, steps_per_epoch=40, step_s=0.3) for each in ("fsdp", "hsdp", "stages"))


def sizes(world):
    return [len(attempt.ranks) for attempt in world.attempts]


def start(world):
    return world.attempts[-1].resume.snapshot


@pytest.mark.parametrize("job", [FSDP, HSDP, STAGES, replace(FSDP, sharding="presumed")], ids=lambda job: job.sharding)
def test_a_notice_to_two_nodes_costs_no_step(job):
    notice = Fault("notice", step=10, nodes=2, for_s=20, replaced_after_s=1)
    world = simulate(Scenario((notice,), job, workers=4, machines=4))
    assert [(each.cause, each.steps_redone) for each in world.incidents] == [("preemption", 0)]


@pytest.mark.parametrize(("job", "redone"), [(FSDP, 1), (HSDP, 0)], ids=["fsdp", "hsdp"])
def test_a_lost_node_costs_the_steps_since_the_mirrored_snapshot_unless_a_replica_is_left(job, redone):
    fault = Fault("node_vanishes", node=2, step=18, replaced_after_s=1)
    world = simulate(Scenario((fault,), job, workers=4, seats=2))
    assert world.incidents[0].steps_redone == redone
    assert ("the state is sharded, and ranks 2" in world.incidents[0].note) == bool(redone)


@pytest.mark.parametrize(("second", "step"), [(3, 17), (2, None)], ids=["apart", "neighbours"])
def test_two_lost_nodes_lose_the_snapshot_only_if_they_are_neighbours(second, step):
    faults = Fault("node_vanishes", node=1, step=18), Fault("node_vanishes", node=second)
    world = simulate(Scenario(tuple(replace(x, replaced_after_s=1) for x in faults), FSDP, 16, machines=4, seats=4))
    assert (start(world) and start(world).position.step) == step


def test_the_mirrored_snapshot_stays_when_a_node_shuts_down_during_the_next_mirror():
    fault = Fault("node_shuts_down", point="after update", step=29, rank=1, after_s=0.1, replaced_after_s=1)
    world = simulate(Scenario((fault,), replace(FSDP, state_bytes=10**8), network_bytes_per_s=2e8))
    assert start(world).position.step == 13


@pytest.mark.parametrize(("network_bytes_per_s", "step"), [(2e10, 45), (2e8, 29)])
def test_slow_mirrors_count_against_the_snapshot_budget(network_bytes_per_s, step):
    job = replace(FSDP, state_bytes=10**8, steps_per_epoch=60)
    world = simulate(Scenario((Fault("crash", step=50),), job, network_bytes_per_s=network_bytes_per_s))
    assert start(world).position.step == step


@pytest.mark.parametrize("through_storage", [False, True])
def test_fully_sharded_state_goes_from_two_ranks_to_three_and_back_and_loses_no_step(through_storage):
    grow, shrink = Fault("node_joins", step=4), Fault("notice", step=30, node=3, for_s=10)
    faults = (Fault("ctrl_c", step=4), shrink) if through_storage else (grow, shrink)
    scenario = Scenario(faults, replace(FSDP, steps_per_epoch=80), (2, 3), relaunch_with=(2, 3))
    world = simulate(replace(scenario, workers=2, machines=3) if through_storage else scenario)
    assert sizes(world) == [2, 3, 2] and not any(each.steps_redone for each in world.incidents)


def test_stages_fail_once_under_another_count_and_go_on_with_their_own():
    world = simulate(Scenario((Fault("ctrl_c", step=5),), STAGES, workers=3, machines=3, relaunch_with=2))
    assert [each.state for each in world.launches] == [State.STOPPED, State.FAILED, State.FINISHED]
    (incident,) = world.incidents
    assert "needs 3 workers, and the run has 2" in incident.summary and start(world).position.step == 5


@pytest.mark.parametrize("job", [STAGES, replace(STAGES, sharding="presumed", parts_at=3)], ids=["stages", "parted"])
def test_an_elastic_run_waits_for_the_count_that_its_state_needs_and_does_not_grow(job):
    faults = Fault("node_vanishes", node=2, step=22, replaced_after_s=20), Fault("node_joins", step=24)
    world = simulate(Scenario(faults, job, workers=(1, 4), machines=3))
    assert sizes(world) == [3, 3] and world.incidents[0].downtime_s > 20


def test_a_rescue_does_not_give_one_ranks_weights_to_ranks_that_have_just_parted():
    """They were alike when they were last compared."""
    job = replace(FSDP, sharding="presumed", parts_at=18)
    world = simulate(Scenario((Fault("ctrl_c", step=18),), job))
    assert start(world).position.step == 17


@pytest.mark.parametrize("job", [FSDP, HSDP], ids=["fsdp", "hsdp"])
def test_the_best_and_the_epochs_shares_of_one_moment_are_not_mixed_up(job):
    """Late messages bring them in any order."""
    job = replace(job, scored=True, epochs=4, steps_per_epoch=4, state_bytes=10**7)
    for seed in range(4):
        world = simulate(Scenario((Fault("late_messages", for_s=30),), job, workers=4, seats=2, keep=1, seed=seed))
        assert not world.incidents and not world.journal.warnings and world.loop.now < 100
        assert max(each.score or 0 for each in world.invariants.checkpoints.values()) >= 7


def test_a_damaged_file_of_one_rank_sends_all_ranks_to_the_checkpoint_before():
    faults = Fault("damaged_checkpoint", step=20), Fault("all_nodes_vanish", replaced_after_s=1)
    world = simulate(Scenario(faults, replace(FSDP, epochs=4, steps_per_epoch=8), 3, machines=3))
    assert start(world).position.step == 8 and ".distcp does not match" in "".join(world.journal.warnings.values())
