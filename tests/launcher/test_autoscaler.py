"""A run under Ray's autoscaler, whose fake multi-node provider starts each node as processes on the head's machine."""

import contextlib
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FAKE_HEAD_NODE_TYPE

from testbed import Cluster
from testbed.host import head_arguments, node_arguments
from tests.launcher.watching import await_status, has_recovered, story, trains_past

pytestmark = [pytest.mark.ray, pytest.mark.namespaces, pytest.mark.timeout(900)]

MOST_NODES = 3
LIVING_NODES = "import ray; ray.init(); print(*(node['NodeID'] for node in ray.nodes() if node['Alive']))"


def start_autoscaled_head(cluster):
    worker = {"CPU": 1, "object_store_memory": 2**28}
    config = {
        "cluster_name": "fake",
        "max_workers": MOST_NODES,
        "cluster_synced_files": [],
        "setup_commands": [],
        "head_setup_commands": [],
        "worker_setup_commands": [],
        "provider": {
            # Not `type: fake_multinode`, whose file of defaults is missing from Ray's wheel.
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": cluster.ray_address,
            "launch_multiple": True,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": FAKE_HEAD_NODE_TYPE,
        "available_node_types": {
            FAKE_HEAD_NODE_TYPE: {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": worker, "node_config": {}, "min_workers": 0, "max_workers": MOST_NODES},
        },
    }
    file = cluster.shared / "autoscaling.json"
    file.write_text(json.dumps(config))
    head = cluster.head
    head.env |= {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": FAKE_HEAD_NODE_ID,
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "TESTBED_FORK_SERVER": "",  # Only its parent tells which of these nodes a worker is on.
        # Ray never learns of the loss, so only a request that shuns the lost node by label can bring a new one.
        "RAY_health_check_failure_threshold": "1000000",
    }
    arguments = head_arguments(6379, dashboard=False, extra=[f"--autoscaling-config={file}"])
    head.start_ray([*node_arguments(head.address, cpus=0, gpus=0), *arguments])


def worker_raylets(head):
    """Process ids by node id."""
    lines = {pid: line for pid, line in head.processes().items() if "/raylet/raylet " in line}
    raylets = {re.search(r"--node_id=(\w+)", line)[1]: pid for pid, line in lines.items()}
    return {node_id: pid for node_id, pid in raylets.items() if node_id != FAKE_HEAD_NODE_ID}


def parent_of(head, pid):
    with contextlib.suppress(OSError):
        return int((head.root / f"proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def node_of(head, pid):
    return {pid: node_id for node_id, pid in worker_raylets(head).items()}[parent_of(head, pid)]


def kill_node(head, raylet):
    """Its workers too, which would train on until they next needed their raylet."""
    for pid in [raylet, *(pid for pid in head.processes() if parent_of(head, pid) == raylet)]:
        with contextlib.suppress(ProcessLookupError):
            head.signal(pid, signal.SIGKILL)


def test_a_run_starts_from_no_workers_and_lost_and_retired_ones_are_replaced():
    with Cluster(nodes=0, start_ray=False) as cluster:
        head, run, log = cluster.head, cluster.shared / "ailing", cluster.shared / "output"
        start_autoscaled_head(cluster)
        assert not worker_raylets(head)
        job = [sys.executable, Path(__file__).with_name("ailing.py"), cluster.shared]
        with log.open("w") as output:
            head.popen(job, stdout=output, stderr=subprocess.STDOUT)
        await_status(run, trains_past(10), "training", log.read_text)

        first = worker_raylets(head)
        assert len(first) == 2
        lost = min(first)
        kill_node(head, first[lost])
        status = await_status(run, has_recovered, "the recovery", log.read_text)
        status = await_status(run, trains_past(status["step"] + 10), "more steps", log.read_text)

        [(cause, steps_redone)] = story(status)
        assert cause == "node_lost" and steps_redone <= 1
        now = worker_raylets(head)
        assert lost not in now and now.keys() - first.keys() and len(status["ranks"]) == 2
        assert lost in head.run([sys.executable, "-c", LIVING_NODES], check=True).stdout.split()

        # The lost node still counts, so the autoscaler may start another only when it has the retired one back.
        assert len(now) + 1 == MOST_NODES
        ailing = status["ranks"][1]["pid"]
        retired = node_of(head, ailing)
        (cluster.shared / str(ailing)).touch()
        status = await_status(run, lambda status: len(status["incidents"]) == 2, "the fault", log.read_text)
        status = await_status(run, trains_past(status["step"] + 10), "a node for the retired one", log.read_text)

        assert story(status)[1] == ("gpu_hardware", 0)
        last = worker_raylets(head)
        assert retired not in last and len(last) == 2 and last.keys() - now.keys()
        assert retired not in head.run([sys.executable, "-c", LIVING_NODES], check=True).stdout.split()
