"""The whole supervisor on a simulated cluster: which machines it keeps and gives back, and what it calls a change."""

import pytest

from raywatch import WatchConfig
from raywatch.supervisor.seats import GIVE_WAY_AFTER_S
from raywatch.supervisor.states import State
from testbed.simulator import Autoscaling, Fault, Job, Scenario, World, simulate


def story(world):
    return [(incident.cause, incident.action) for incident in world.incidents]


def sizes(world):
    return [len(attempt.nodes) for attempt in world.attempts]


def sampled(scenario, look):
    """Runs it, and returns what `look` has seen of the world each second."""
    world, seen = World(scenario), []

    def again():
        seen.append(look(world))
        world.loop.call_later(1, again)

    world.loop.call_later(1, again)
    return world.run(), seen


def test_a_run_with_too_few_seats_gives_way_to_another_that_waits_but_not_at_once():
    times = {}

    def be_another_run(world):
        groups, now = world.scheduler.groups, world.loop.now
        if world.incidents and not times:
            times["asked"] = now
            world.scheduler.create(-1, "PACK", [{}, {}])
        elif -1 in groups and groups[-1].placed:
            times["placed"] = now
            world.scheduler.remove(-1)

    lost = Fault("node_vanishes", node=3, step=12, replaced_after_s=100)
    world, _ = sampled(Scenario((lost,), workers=3, machines=3), be_another_run)
    assert GIVE_WAY_AFTER_S - 2 < times["placed"] - times["asked"] < GIVE_WAY_AFTER_S + 10
    assert [incident.steps_redone for incident in world.incidents] == [0]


@pytest.mark.parametrize(("spares", "noticed_within_s"), [(4, (2, 3.5)), (1, (4, 5.5))])
def test_spares_count_in_seats(spares, noticed_within_s):
    """Only spares that could replace a whole node make a mistaken verdict cheap."""
    lost = Fault("node_vanishes", node=1, step=12)
    world = simulate(Scenario((lost,), workers=8, machines=3, seats=4, config=WatchConfig(spares=spares)))
    (incident,) = world.incidents
    assert noticed_within_s[0] <= incident.detection_s < noticed_within_s[1] and "spares=4" in incident.advice
    assert (incident.downtime_split["start_s"] < Job.import_s) == (spares == 4)


@pytest.mark.parametrize("fault", [Fault("notice", node=2, step=12, for_s=30), Fault("node_vanishes", node=2, step=12)])
def test_a_replaced_node_is_not_replaced_again_when_ray_finds_it_dead(fault):
    job = Job(epochs=3, steps_per_epoch=40, step_s=1)
    world = simulate(Scenario((fault,), job, workers=3, machines=3, autoscaling=Autoscaling(most=9, boot_s=4.5)))
    assert not world.machines[2].listed and len(world.machines[1:]) == 4


def test_a_machine_whose_seat_has_become_surplus_is_given_back():
    """The silent node comes back after a spare has been found in its place."""
    silent, job = Fault("node_goes_silent", node=2, step=12, for_s=20), Job(epochs=3, steps_per_epoch=40, step_s=1)
    scenario = Scenario(
        (silent,), job, machines=3, autoscaling=Autoscaling(most=9, boot_s=4.5), config=WatchConfig(spares=1)
    )
    _, running = sampled(scenario, lambda world: sum(machine.running for machine in world.machines[1:]))
    assert (max(running), running[-10]) == (4, 3)


def test_a_growth_that_makes_up_for_a_loss_carries_its_cause_and_a_further_one_does_not():
    faults = Fault("node_vanishes", node=2, step=4), Fault("node_joins", step=12), Fault("node_joins", step=30)
    world = simulate(Scenario(faults, Job(epochs=6), workers=(1, 3)))
    assert sizes(world) == [2, 1, 2, 3]
    assert [cause for cause, _ in story(world)] == ["node_lost", "node_lost", "growth"]


def test_a_node_that_is_lost_while_the_run_waits_is_an_incident_of_its_own():
    first = Fault("node_vanishes", node=1, step=12, replaced_after_s=40)
    second = Fault("node_vanishes", node=2, state=State.WAITING, after_s=10, replaced_after_s=10)
    world = simulate(Scenario((first, second), workers=3, machines=3))
    assert [(each.cause, each.node) for each in world.incidents] == [("node_lost", f"10.0.0.{n}") for n in (1, 2)]
