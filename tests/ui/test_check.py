"""`raywatch check`, as a user runs it."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from raywatch import files
from raywatch.ui.check.storage import Scratch
from testbed import LocalRay, wait_until
from testbed.bucket import Bucket, why_no_bucket
from testbed.google_bucket import GoogleBucket
from testbed.metadata import NodeMetadata
from testbed.nvml import StandInNvml, why_no_stand_in
from tests.runs.harness import assert_nothing_left

ON_A_GPU = {"nvml", "cuda", "nccl", "side_stream"}


class Check:
    """Runs the command with a storage folder that does not exist yet, and a registry and a /tmp of its own."""

    def __init__(self, cluster, *arguments, storage=None, env=None):
        self.cluster, self.folder = cluster, Path(tempfile.mkdtemp(dir=cluster.shared))
        env = {"RAYWATCH_HOME": str(self.folder / "registry"), "TMPDIR": str(self.folder), **(env or {})}
        env.setdefault("RAY_TMPDIR", cluster.head.env.get("RAY_TMPDIR", "/tmp"))
        argv = ["raywatch", "check", "--storage", storage or self.folder / "new/runs", *arguments]
        self.process = cluster.head.popen(argv, env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def finish(self, code):
        self.output, errors = self.process.communicate(timeout=380)
        assert self.process.returncode == code and "Traceback" not in errors, self.output + errors
        assert_nothing_left(self.cluster)
        left = [str(path) for path in self.folder.rglob("*") if "torchinductor" not in str(path)]
        assert not left, "\n".join([self.output, *left])
        return self

    def rows(self, check=None, result=None):
        rows = json.loads(self.output)["checks"]
        return [row for row in rows if check in (None, row["check"]) and result in (None, row["result"])]


def test_a_healthy_cluster_passes_on_every_node_and_through_every_drill(cluster):
    with GoogleBucket() as bucket:
        check = Check(cluster, "--json", storage=bucket.uri("team/runs", bucket.serve_on(cluster.head))).finish(0)
    assert not bucket.objects
    assert json.loads(check.output)["passed"] and {row["check"] for row in check.rows(result="skip")} == ON_A_GPU
    for name in ("versions", "storage", "memory", "notices"):
        nodes = {row["node"] for row in check.rows(name, "pass")}
        assert nodes == {node.address for node in (cluster.head, *cluster.nodes)}
    assert all(row["values"]["write_bytes_per_s"] > 0 for row in check.rows("storage"))
    (all_reduce,) = check.rows("all_reduce", "pass")
    assert "gloo, 3 ranks" in all_reduce["detail"] and all_reduce["values"]["bus_bytes_per_s"] > 0
    for drill in ("crash", "freeze", "notice"):
        (row,) = check.rows(drill, "pass")
        assert row["values"]["downtime_s"] > 0 and row["values"]["steps_redone"] <= 1
    assert check.rows("weights", "pass") and check.rows("clean_up", "pass")


def test_one_worker_passes_with_no_survivor_and_a_silenced_recorder_fails(local_ray):
    check = Check(local_ray, "--workers=1", env={"TORCH_FR_BUFFER_SIZE": "0"}).finish(1)
    failures = [line for line in check.output.splitlines() if line.startswith("FAIL")]
    assert len(failures) == 1 and "flight recorder" in failures[0] and "To do: Unset TORCH_FR_" in check.output
    assert "pass  weights" in check.output and "1 check failed" in check.output


@pytest.mark.skipif(bool(why_no_stand_in()), reason=str(why_no_stand_in()))
def test_each_fault_of_a_node_is_named_with_what_to_do(cluster):
    nvml = StandInNvml(cluster.shared / "check-nvml", gpus=2)
    nvml.set(1, error=15)  # NVML_ERROR_GPU_IS_LOST
    packages = cluster.shared / "check-packages"
    (packages / "torch-2.0.1.dist-info").mkdir(parents=True)
    (packages / "torch-2.0.1.dist-info/METADATA").write_text("Name: torch\nVersion: 2.0.1\n")
    common = {**nvml.environ, "GCE_METADATA_HOST": NodeMetadata.host, "TESTBED_FORK_SERVER": ""}
    common["CUDA_VISIBLE_DEVICES"] = "98,99"  # so that CUDA fails on a machine with GPUs too
    odd = cluster.add_node(gpus=2, env={**common, "PYTHONPATH": f"{packages}:{cluster.head.env['PYTHONPATH']}"})
    metadata = NodeMetadata(odd)

    check = Check(cluster, "--gpu", "--json", storage="/tmp/ray/only-on-the-head")
    check.process.wait(300)
    metadata.close()
    check.finish(1)

    failures = {row["check"]: row for row in check.rows(result="fail")}
    assert failures.keys() == {"versions", "storage", "notices", "nvml", "cuda"}
    assert all(row["node"] == odd.address and row["advice"] for row in check.rows(result="fail"))
    assert "torch 2.0.1" in failures["versions"]["detail"] and "not shared" in failures["storage"]["detail"]
    assert "raywatch notices gce" in failures["notices"]["advice"]
    assert "GPU 1: the GPU is lost" in failures["nvml"]["detail"]
    assert check.rows("weights", "skip") and not (cluster.head.root / "tmp/ray/only-on-the-head").exists()


def test_a_node_that_cannot_join_the_all_reduce_fails_it_with_the_cause(cluster):
    cluster.add_node(env={"GLOO_SOCKET_IFNAME": "missing0"})
    check = Check(cluster, "--json").finish(1)
    (failure,) = check.rows(result="fail")
    assert failure["check"] == "all_reduce" and "missing0" in failure["detail"]
    assert failure["advice"] and check.rows("crash", "skip")


@pytest.mark.parametrize(("number", "when"), [(signal.SIGINT, "*-drills/**/manifest.json"), (signal.SIGTERM, "*-calm")])
def test_an_interrupted_check_leaves_nothing(local_ray, number, when):
    check = Check(local_ray)
    wait_until(lambda: any((check.folder / "new/runs").glob(when)) or check.process.poll(), 300, when)
    (pid,) = [pid for pid, line in local_ray.head.processes().items() if "bin/raywatch check" in line]
    local_ray.head.signal(pid, number)
    assert "skip  weights          interrupted" in check.finish(130).output


def test_a_cluster_that_is_too_small_is_not_waited_for(local_ray):
    assert "no room for 7 workers: 6 of 6 CPUs are free" in Check(local_ray, "--workers=7").finish(1).output


@pytest.mark.parametrize("storage", ["/proc/runs", "nowhere://me:hunter2@bucket/runs"])
def test_storage_that_cannot_be_written_fails_before_any_machine_is_asked_for(local_ray, storage):
    check = Check(local_ray, "--json", storage=storage).finish(1)
    assert [row["check"] for row in check.rows(result="fail")] == ["storage"] and check.rows("machines", "skip")
    assert "hunter2" not in check.output


@pytest.mark.skipif(bool(why_no_bucket()), reason=str(why_no_bucket()))
@pytest.mark.slow
def test_the_probe_of_an_s3_bucket_deletes_its_own_files_and_no_others():
    with Bucket() as bucket:
        files.write(bucket.filesystem(), f"{bucket.name}/runs/mine/model.pt", b"weights")
        scratch = Scratch(bucket.uri("runs"))
        scratch.prepare()
        assert scratch.probe().result == "pass"
        scratch.remove()
        assert files.sizes(bucket.filesystem(), f"{bucket.name}/runs") == {"mine/model.pt": 7}


def test_without_a_cluster_it_says_where_to_run_it(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = {**os.environ, "RAY_ADDRESS": f"127.0.0.1:{closed.getsockname()[1]}"}
        env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # otherwise Ray trades loopback for the machine's own address
        argv = [sys.executable, "-m", "raywatch", "check", "--storage", tmp_path]
        done = subprocess.run(argv, env=env, capture_output=True, text=True)
    assert done.returncode == 1 and "no Ray head answers at 127.0.0.1" in done.stdout and "ray exec" in done.stdout


@pytest.mark.gpu
@pytest.mark.ray
@pytest.mark.parametrize("workers", [1, 2])
def test_real_gpus_pass(workers):
    import torch

    if torch.cuda.device_count() < workers:
        pytest.skip(f"needs {workers} CUDA devices")
    with LocalRay(cpus=2, gpus=workers) as local:
        check = Check(local, "--gpu", f"--workers={workers}", "--json").finish(0)
    assert not check.rows(result="skip") and {row["check"] for row in check.rows(result="pass")} > ON_A_GPU
    assert check.rows("nccl")[0]["values"]["backend"] != "none"
    assert "nccl" in check.rows("all_reduce")[0]["values"]["backend"]
