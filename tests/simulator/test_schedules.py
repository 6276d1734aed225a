"""Seeded schedules of faults. The simulator checks the invariants, and that each fault has fired."""

import itertools
import os
import subprocess
import sys

import pytest

from testbed.simulator import run_seed, schedule
from testbed.simulator.faults import KINDS
from testbed.simulator.schedules import STATES

SEEDS, CHUNK = range(2000), 200


def chunk(first):
    """Each may run in a process of its own, and the first is in `make quick`."""
    return pytest.param(first, marks=[pytest.mark.xdist_group(f"seeds-{first}"), *[pytest.mark.slow] * bool(first)])


@pytest.mark.parametrize("first", [chunk(first) for first in SEEDS[::CHUNK]])
def test_the_invariants_hold(first):
    for seed in range(first, first + CHUNK):
        world = run_seed(seed)
        assert tuple(each.fault for each in world.faults.fired) == world.scenario.faults


@pytest.mark.slow
def test_the_schedules_fire_every_kind_of_fault_in_every_state():
    missing = set(itertools.product(KINDS, STATES))
    for seed in range(20_000):  # A few pairs need a rare moment.
        if not missing:
            break
        if any((fault.kind, fault.state) in missing for fault in schedule(seed).faults):
            missing -= {(each.fault.kind, each.state) for each in run_seed(seed).faults.fired}
    assert not missing


@pytest.mark.slow
def test_a_seed_replays_exactly_whatever_pythons_hashes_are():
    def trace(hash_seed):
        script = "from testbed.simulator import run_seed\nfor seed in range(30): print(run_seed(seed).format_trace())"
        environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
        return subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
        )

    here = "".join(f"{run_seed(seed).format_trace()}\n" for seed in range(30))
    assert "FAULT" in here and trace("1").stdout == here
