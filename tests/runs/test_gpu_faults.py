"""Faults of CUDA, played by real workers on nodes with logical GPUs and a stand-in for NVML."""

import pytest

from testbed.nvml import StandInNvml
from tests.runs.faults import Fault
from tests.runs.harness import Run

ON_GPUS = {"use_gpu": True}


@pytest.fixture
def nvml(cluster, tmp_path):
    return StandInNvml(cluster.shared / f"nvml-{tmp_path.name}")


def add_gpu_nodes(cluster, nvml, count):
    for _ in range(count):  # Ray gives a node 30 s to start, which four at once may need on a busy machine.
        cluster.add_node(cpus=0, gpus=1, env=nvml.environ)


def told(run):
    return [(incident["cause"], incident["ranks"], incident["action"]) for incident in run.incidents]


def test_an_error_that_follows_the_node_retires_it_in_the_rendezvous_and_in_training(cluster, nvml, weights):
    add_gpu_nodes(cluster, nvml, 4)
    faults = [Fault("cuda_busy", 1, point="rendezvous"), Fault("cublas_fails", 0, 5, after=0)]
    run = Run(cluster, faults=faults, scaling=ON_GPUS)
    assert run.value() == weights
    assert run.story == [("gpu_hardware", [1], 0), ("gpu_hardware", [0], 0)]
    assert not {run.fired(0)["address"], run.fired(1)["address"]} & {rank["node"] for rank in run.status["ranks"]}


def test_an_error_that_follows_the_code_ends_the_run(cluster, nvml):
    add_gpu_nodes(cluster, nvml, 3)
    again = Run(cluster, faults=[Fault("cuda_busy", 1, 5, always=True)], scaling=ON_GPUS)
    assert "as the attempt before did on another node" in again.finish()["message"]
    assert told(again) == [("gpu_hardware", [1], "restart"), ("environment", [1], "gave_up")]

    late = [Fault("cuda_busy", 0, point="setup"), Fault("sleep", 1, point="setup", seconds=1)]
    everywhere = Run(cluster, faults=[*late, Fault("cuda_busy", 1, point="setup")], scaling=ON_GPUS)
    assert "on every node" in everywhere.finish()["message"]
    assert told(everywhere) == [("environment", [0, 1], "gave_up")]

    nvml.set(0, memory_used=(80 << 30) - (10 << 20))
    full = Run(cluster, faults=[Fault("cublas_fails", 0, 5)], scaling=ON_GPUS, workers=1)
    assert "nearly full GPU" in full.finish()["message"]
    assert told(full) == [("gpu_oom", [0], "gave_up")]


def test_the_drivers_only_node_is_not_retired(local_ray):
    run = Run(local_ray, faults=[Fault("cuda_busy", 0, 5)], scaling=ON_GPUS, workers=1)
    assert "only node" in run.finish()["message"]


def test_a_spin_in_cuda_is_a_hang_and_a_native_computation_is_not(cluster, nvml, weights):
    add_gpu_nodes(cluster, nvml, 2)
    nvml.set(0, utilization=100)
    faults = [Fault("spin_behind_a_kernel", 1, 5), Fault("spin_in_torch_cuda", 0, 10), Fault("spin", 1, 15, seconds=13)]
    run = Run(cluster, faults=faults, scaling=ON_GPUS)
    assert run.value() == weights
    assert run.story == [("hang", [1], 0), ("hang", [0], 0)]
    assert all("waits in CUDA at faults.py" in incident["summary"] for incident in run.incidents)
