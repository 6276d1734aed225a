"""Directed faults, with the default timeouts. The simulator checks its invariants in each of them too."""

from dataclasses import replace
from itertools import pairwise

import pytest

from raywatch import Incident, WatchConfig
from raywatch.supervisor.states import State
from testbed.simulator import Autoscaling, Fault, Job, Scenario, simulate


def causes(world):
    return [str(incident.cause) for incident in world.incidents]


def entered(world, state):
    return [at for at, each in world.states if each is state]


def test_the_healthy_seats_and_their_understudies_stay_when_one_node_of_eight_is_lost():
    fault = Fault("node_vanishes", node=3, step=20, replaced_after_s=20)
    world = simulate(Scenario((fault,), Job(import_s=4), workers=8, machines=8))
    first, second = ({rank.worker.machine.id: rank.worker for rank in each.ranks} for each in world.attempts)
    assert first.keys() ^ second.keys() == {"node-3", "node-9"}
    for node in first.keys() & second.keys():
        assert first[node].group == second[node].group and second[node].pid < second["node-9"].pid
    (incident,) = world.incidents
    assert (incident.cause, incident.ranks, incident.steps_redone) == ("node_lost", (2,), 0)


def test_machines_that_arrive_one_by_one_join_in_a_few_groups():
    arrivals = tuple(Fault("node_joins", after_s=8) for _ in range(6))
    job = Job(epochs=1, steps_per_epoch=15, step_s=2, setup_s=25)
    world = simulate(Scenario(arrivals, job, workers=(2, 8)))
    sizes = [len(attempt.ranks) for attempt in world.attempts]
    assert sizes[0] == 2 and sizes[-1] == 8 and len(sizes) <= 3
    assert set(causes(world)) == {"growth"} and not any(incident.steps_redone for incident in world.incidents)


def test_a_notices_last_call_follows_the_size_of_the_state():
    left_s = []
    for size in (10**6, 10**9, 4 * 10**9):
        notice = Fault("notice", step=150, for_s=60, replaced_after_s=90)
        world = simulate(Scenario((notice,), Job(epochs=1, steps_per_epoch=300, state_bytes=size), 1, machines=1))
        (incident,) = world.incidents
        assert (incident.cause, incident.action, incident.steps_redone) == ("preemption", "move", 0)
        left_s.append(world.faults.fired[0].at + 60 - entered(world, State.RESCUING)[0])
    assert left_s[0] < 5 and all(after > before + 5 for before, after in pairwise(left_s))


@pytest.mark.parametrize("tracked", [True, False])
def test_a_worker_that_freezes_while_it_imports_is_replaced_in_seconds(tracked):
    world = simulate(Scenario((Fault("freeze", point="import", after_s=1),), Job(tracked, import_s=5)))
    assert world.faults.fired[0].state is State.STARTING and causes(world) == ["hang"]
    assert entered(world, State.CLEARING)[0] < world.faults.fired[0].at + 6


def test_a_machine_that_is_no_longer_needed_is_given_back():
    """The silent node returns after the autoscaler has replaced it."""
    silence = Fault("node_goes_silent", node=2, step=5, for_s=20)
    world = simulate(Scenario((silence,), Job(epochs=8), autoscaling=Autoscaling(most=3)))
    assert [attempt.nodes for attempt in world.attempts] == [("node-1", "node-2"), ("node-1", "node-3")]
    assert [machine.id for machine in world.given_back] == ["node-2"]


def test_a_node_with_a_broken_gpu_is_given_back_and_replaced():
    world = simulate(
        Scenario((Fault("gpu_fault", rank=1, step=5),), Job(epochs=3), autoscaling=Autoscaling(2, idle_s=600))
    )
    assert causes(world) == ["gpu_hardware"] and world.attempts[1].nodes == ("node-1", "node-3")
    assert [machine.id for machine in world.given_back] == ["node-2"]


def test_an_evaluation_that_is_longer_than_the_time_between_preemptions_calls_for_a_person():
    notices = (Fault("notice", point="evaluation", after_s=10, for_s=10, replaced_after_s=0),) * 4
    world = simulate(Scenario(notices, Job(epochs=1, evaluation_s=50)))
    (call,) = [each for each in world.said if isinstance(each, Incident) and each.needs_person]
    assert "during the evaluation after step 8" in call.note and "shorter than the time between" in call.advice
    assert causes(world) == ["preemption"] * 4


@pytest.mark.parametrize("after_s", [0, 0.01, 1])
def test_ctrl_c_during_a_rescue_saves_the_step_that_was_reached(after_s):
    faults = Fault("crash", rank=0, step=5), Fault("ctrl_c", State.RESCUING, after_s=after_s)
    world = simulate(Scenario(faults, Job(state_bytes=10**9)))
    assert world.faults.fired[1].state is State.RESCUING
    assert "step-000000005" in world.launches[0].outcome.checkpoint
    assert world.attempts[1].resume.snapshot.position.step == 5


@pytest.mark.parametrize("state", [State.RESCUING, State.CLEARING, State.WAITING, State.STARTING, State.TRAINING])
def test_a_second_loss_during_the_restart_costs_no_step(state):
    losses = (Fault("node_vanishes", node=2, step=13), Fault("node_vanishes", state, node=3))
    faults = tuple(replace(each, replaced_after_s=10) for each in losses)
    world = simulate(Scenario(faults, workers=4, machines=4))
    assert world.faults.fired[1].state is state and causes(world) == ["node_lost"] * 2
    assert world.attempts[-1].resume.snapshot.position.step == 13


def test_a_lost_node_stays_lost_when_its_spare_has_been_used_up():
    """Without a spare, a silence must last longer to count."""
    world = simulate(
        Scenario((Fault("node_vanishes", node=1, step=3),), Job(epochs=3), machines=3, config=WatchConfig(1))
    )
    assert causes(world) == ["node_lost"] and not world.journal.notes


@pytest.mark.parametrize(("point", "updated"), [("forward", False), ("after update", True)])
def test_no_step_is_redone_wherever_the_survivors_wait(point, updated):
    """No routine snapshot is of that step."""
    world = simulate(Scenario((Fault("crash", point=point, step=6),), Job(reduces_loss=True), workers=4, seats=2))
    assert world.attempts[1].resume.snapshot.moment == ((6, 0, True, False), updated)
    assert world.incidents[0].steps_redone == 0


def test_a_store_that_dies_is_started_again_and_training_goes_on():
    world = simulate(Scenario((Fault("store_dies", step=3),), Job(epochs=3), workers=1, machines=1))
    assert not world.incidents and world.loop.now < 20


@pytest.mark.parametrize("after_s", [0.1, 0.5, 2])
def test_a_store_that_dies_during_a_restore_gets_its_shards_again(after_s):
    faults = Fault("crash", step=5), Fault("store_dies", State.TRAINING, node=2, after_s=after_s)
    world = simulate(Scenario(faults, Job(setup_s=3)))
    assert causes(world) == ["process_killed"] and world.incidents[0].downtime_s < 6


def test_a_rank_that_hangs_in_the_rendezvous_is_named_and_the_network_is_not_blamed():
    world = simulate(Scenario((Fault("hang", rank=1, point="rendezvous"),)))
    assert [(incident.cause, incident.ranks) for incident in world.incidents] == [("hang", (1,))]


def test_a_store_that_dies_while_it_reads_a_checkpoint_does_not_end_the_run():
    faults = Fault("ctrl_c", step=5), Fault("store_dies", State.STARTING, node=1, after_s=3)
    world = simulate(Scenario(faults, Job(state_bytes=10**9)))
    assert causes(world) == ["network"] and world.attempts[-1].resume.snapshot.position.step == 5


def test_storage_that_holds_up_a_start_is_named():
    world = simulate(Scenario((Fault("slow_storage", for_s=40),), config=WatchConfig(startup_timeout_s=30)))
    assert causes(world) == ["storage"] and "could not be read from storage" in world.incidents[0].summary


def test_the_stores_start_even_if_the_ranks_first_messages_are_lost():
    for seed in range(4):
        world = simulate(Scenario((Fault("lost_messages", for_s=2),), workers=1, machines=1, seed=seed))
        assert not world.incidents and world.loop.now < 10


def test_a_run_goes_back_past_a_damaged_checkpoint_and_deletes_nothing():
    faults = Fault("damaged_checkpoint", step=20), Fault("all_nodes_vanish", replaced_after_s=1)
    world = simulate(Scenario(faults, Job(epochs=5)))
    assert world.attempts[1].resume.snapshot.position.step == 8
    assert [each.key[0] for each in world.invariants.checkpoints.values()] == [16, 32, 40]


def test_a_run_whose_storage_stays_full_says_where_its_last_state_is():
    world = simulate(
        Scenario((Fault("full_storage", step=10, for_s=1000),), Job(epochs=4), config=WatchConfig(checkpoint_every_s=2))
    )
    assert world.launch.state is State.FAILED and causes(world) == ["storage"] * 2
    assert "step 32 is not in storage" in world.launch.outcome.unsaved
    assert "on the driver's disk" in world.launch.outcome.unsaved


@pytest.mark.parametrize("tracked", [True, False])
@pytest.mark.parametrize("job", [{"slowest": 60}, {"evaluation_s": 200}, {"setup_s": 300}, {"import_s": 100}], ids=str)
def test_a_healthy_uneven_run_is_never_restarted(tracked, job):
    world = simulate(Scenario(job=Job(tracked, epochs=2, **job), workers=3, machines=3))
    assert not world.incidents and len(world.attempts) == 1


def test_a_file_that_a_silent_node_writes_late_is_not_taken_for_a_damaged_checkpoint():
    silence = Fault("node_goes_silent", point="forward", step=8, node=1, after_s=1, for_s=8)
    faults = silence, Fault("all_nodes_vanish", after_s=9, replaced_after_s=1)
    world = simulate(Scenario(faults, Job(epochs=2, state_bytes=10**9), workers=1, machines=1))
    assert world.launch.state is State.FINISHED and not any("damaged" in key for key in world.journal.warnings)


def test_a_survivor_on_a_leaving_node_keeps_the_snapshot_when_rank_0s_node_is_lost():
    """Nothing can be mirrored to a node that leaves, so its own description of the snapshot must stay."""
    notice = Fault("notice", node=2, after_s=3, for_s=60)
    faults = notice, Fault("node_vanishes", point="evaluation", node=1, replaced_after_s=1)
    job = Job(epochs=1, steps_per_epoch=12, evaluation_s=1)
    world = simulate(Scenario(faults, job, workers=(1, 2)))
    assert world.attempts[1].resume.snapshot.position.step == 11


def test_state_goes_through_storage_to_a_node_that_cannot_reach_its_holder():
    faults = Fault("cut", step=3, for_s=100), Fault("gpu_fault", rank=0, step=9)
    job = Job(epochs=2, state_bytes=10**8)
    world = simulate(Scenario(faults, job, workers=1, config=WatchConfig(spares=1)))
    assert causes(world) == ["gpu_hardware", "network"] and world.attempts[-1].resume.snapshot.position.step == 8


def test_a_checkpoint_that_comes_after_the_final_one_does_not_push_it_out():
    """A snapshot whose message is late becomes a timed checkpoint while the final one is being written."""
    faults = Fault("late_messages", step=2, for_s=0.3), Fault("slow_storage", for_s=10)
    job, config = Job(epochs=1, steps_per_epoch=4, step_s=0.15), WatchConfig(checkpoint_every_s=1)
    for seed in range(6):
        world = simulate(Scenario(faults, job, workers=1, machines=1, config=config, keep=1, seed=seed))
        assert [each.key[3] for each in world.invariants.checkpoints.values()] == [True]


def test_no_timed_checkpoint_begins_while_the_last_state_goes_to_the_drivers_disk():
    """Storage has room again by then."""
    job, config = Job(epochs=1, state_bytes=10**8), WatchConfig(checkpoint_every_s=2)
    world = simulate(Scenario((Fault("full_storage", for_s=16),), job, config=config, network_bytes_per_s=1e7))
    assert "on the driver's disk" in world.launch.outcome.unsaved


def test_a_leaving_node_stays_while_a_write_reads_from_it():
    """Another node gets a copy meanwhile, of which the write does not know."""
    faults = Fault("full_storage", for_s=10), Fault("crash", rank=0, step=3), Fault("notice", State.STARTING, for_s=60)
    for seed in range(4):
        stop = Fault("ctrl_c", State.TRAINING, after_s=0.1 * seed)
        world = simulate(
            Scenario((*faults[:2], replace(faults[2], node=2, replaced_after_s=0), stop), Job(state_bytes=3 * 10**8))
        )
        assert "on the driver's disk" in world.launches[0].outcome.unsaved
