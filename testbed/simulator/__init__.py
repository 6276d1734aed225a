"""A cluster in virtual time, on which the real supervisor runs. One seed replays a run exactly.

    world = simulate(Scenario(workers=8, machines=9, faults=(Fault("node_vanishes", node=3, step=20),)))
    assert [incident.steps_redone for incident in world.incidents] == [0]

`python -m testbed.simulator --seeds 0:2000` runs seeded schedules, and `--seeds 17` prints one's trace.
"""

from testbed.simulator.ray_train import Product
from testbed.simulator.scenario import Autoscaling, Fault, Job, Scenario
from testbed.simulator.schedules import schedule
from testbed.simulator.violation import Invariant, Violation
from testbed.simulator.world import World, run_seed, simulate

__all__ = [
    "Autoscaling",
    "Fault",
    "Invariant",
    "Job",
    "Product",
    "Scenario",
    "Violation",
    "World",
    "run_seed",
    "schedule",
    "simulate",
]
