"""A node's shard store dies."""

import signal

from tests.runs.faults import Fault
from tests.runs.harness import Run, assert_nothing_left


def test_training_outlives_its_stores_and_new_ones_serve_the_next_rescue(cluster, weights):
    run = Run(cluster, faults=[Fault("outside", 1, 15), Fault("kill", 1, 25)])
    run.wait(lambda: run.fired(0) and run.status.get("checkpoint"), "the first checkpoint")
    stores = [(node, pid) for node in cluster.nodes for pid, name in node.processes().items() if "StoreActor" in name]
    assert len(stores) >= 2
    for node, pid in stores:
        node.signal(pid, signal.SIGKILL)
    run.release(0)
    assert run.value() == weights
    assert run.story == [("process_killed", [1], 0)]
    assert run.status["checkpoint"]["step"] >= 30
    assert_nothing_left(cluster)
