"""Runs, journals, logs and the panel on servers that behave as S3, GCS and Azure's Blob Storage do."""

import json
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace
from urllib.request import ProxyHandler, build_opener

import pyarrow.fs as pafs
import pytest

from raywatch import files
from raywatch.journal.objects import Store
from raywatch.journal.reader import RunNotFound, find_run
from raywatch.ray_train.checkpoints import ReportedCheckpoints
from raywatch.ui.check.storage import Scratch
from testbed import wait_until
from testbed.azure_container import AzureContainer, why_no_azurite
from testbed.bucket import why_no_bucket
from tests.journal.conftest import registry_home  # noqa: F401
from tests.journal.simulated import SimulatedRun
from tests.ui.serving import dashboard
from tests.ui.test_status_and_logs import raywatch

# The server answers only once this process has read a line, which it cannot while the download holds the GIL.
READ_BESIDE_A_THREAD = """
import sys, threading
from pyarrow.fs import FileSystem
from raywatch import files
threading.Thread(target=lambda: print(sys.stdin.readline(), end="", flush=True)).start()
print(files.read(*FileSystem.from_uri(sys.argv[1])).decode())
"""


@pytest.fixture(params=["bucket", "google_bucket", "azure_container"])
def cloud(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def folder():
    return f"{uuid.uuid4().hex}/runs"


@pytest.fixture
def short_retries(monkeypatch):
    monkeypatch.setattr(files, "_GCS_RETRY_LIMIT", timedelta(seconds=0.2))
    monkeypatch.setattr(files, "_PATIENCE_S", 0.1)


@pytest.mark.parametrize("kind", ["s3", "gcs", "azure"])
def test_a_real_run_from_an_empty_bucket_to_its_model(local_ray, kind):
    if reason := {"s3": why_no_bucket(), "azure": why_no_azurite()}.get(kind):
        pytest.skip(reason)
    outcome = local_ray.shared / f"{kind}.json"
    done = local_ray.head.run([sys.executable, "-m", "tests.cloud.bucket_driver", kind, outcome], check=True)
    assert "Caught exception" not in done.stdout + done.stderr
    found = json.loads(outcome.read_text())
    assert found["weight"] == 2 and "epoch 2 is done" in found["logs"]
    assert [found["status"][key] for key in ("state", "step", "warnings")] == ["finished", 6, []]
    assert sum(name.endswith("model.pt") for name in found["files"]) == 2  # one tracked, one reported, the rest pruned
    assert not [name for name in found["files"] if name.endswith(".part")]


@pytest.mark.slow
def test_status_logs_and_panel_over_two_launches(cloud, folder):
    uri = cloud.uri(f"{folder}/r%C3%A9sum%C3%A9")
    filesystem, path = pafs.FileSystem.from_uri(uri)
    for launch in (1, 2):
        run = SimulatedRun(path, ago_s=100 / launch, filesystem=filesystem)
        run.train(10)
        run.journal.output(launch, 1, f"launch {launch}\n", False)
        run.end("stopped")
        assert not run.warnings
    status = json.loads(raywatch("status", uri, "--json"))
    assert (status["name"], status["launches"], status["step"]) == ("résumé", 2, 20)
    assert "?" not in status["location"] and "@" not in status["location"]
    assert raywatch("logs", uri) == "==> attempt 1, rank 1 <==\nlaunch 1\n==> attempt 2, rank 1 <==\nlaunch 2\n"
    assert raywatch("logs", uri, "--attempt", "2") == "==> attempt 2, rank 1 <==\nlaunch 2\n"
    if not uri.startswith("s3"):  # The registry keeps no keys, so S3's client would look for some.
        assert raywatch("logs", "résumé") == raywatch("logs", uri)
    with dashboard(uri) as address:
        get = lambda path: json.load(build_opener(ProxyHandler({})).open(f"{address}/raywatch/api/{path}"))  # noqa: E731
        [row] = get("runs")["runs"]
        assert get(f"runs/{row['id']}")["step"] == 20


def test_a_file_that_is_being_replaced_is_never_empty(cloud, folder):
    store = Store(cloud.filesystem(), f"{cloud.name}/{folder}")
    store.write("status.json", b"whole")
    seen = set()
    with ThreadPoolExecutor() as pool:
        writes = pool.submit(lambda: [store.write("status.json", b"whole") for _ in range(20)])
        while not writes.done():
            seen.add(store.read("status.json"))
        writes.result()
    assert seen == {b"whole"}


def test_a_damaged_list_of_checkpoints_is_set_aside(cloud, folder):
    filesystem, path = cloud.filesystem(), f"{cloud.name}/{folder}"
    storage = SimpleNamespace(
        storage_filesystem=filesystem, experiment_fs_path=path, checkpoint_manager_snapshot_path=f"{path}/list.json"
    )
    files.write(filesystem, f"{path}/list.json", b'{"cut')
    with ReportedCheckpoints(storage, SimpleNamespace(warn=lambda *_: None), True).mended_index():
        assert files.sizes(filesystem, path) == {"list.json.aside": 5}
    assert files.sizes(filesystem, path) == {"list.json": 5}


@pytest.mark.parametrize("path", ["run", "runs/run", "a/b/c/run"])
def test_ray_can_make_its_folders_in_a_new_google_bucket(google_bucket, path):
    filesystem, path = google_bucket.filesystem(), f"{google_bucket.name}/{path}"
    with pytest.raises(PermissionError, match=r"storage\.buckets\.get"):
        filesystem.create_dir(path)
    for _ in range(2):
        files.prepare_bucket(filesystem, path)
        filesystem.create_dir(f"{path}/checkpoint")
    assert google_bucket.forbidden == 1


def test_a_read_from_google_leaves_other_threads_running(google_bucket):
    files.write(google_bucket.filesystem(), f"{google_bucket.name}/file", b"content")
    asked, heard = threading.Event(), threading.Event()
    google_bucket.refuse = lambda method, path: "alt=media" in path and (asked.set() or not heard.wait(30))
    argv = [sys.executable, "-c", READ_BESIDE_A_THREAD, google_bucket.uri("file")]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as reader:
        assert asked.wait(120)
        print("awake", file=reader.stdin, flush=True)
        assert reader.stdout.readline() == "awake\n" and not google_bucket.refused
        heard.set()
        assert reader.stdout.readline() == "content\n"


@pytest.mark.slow
def test_an_outage_at_google_is_an_error_and_no_long_wait(google_bucket, short_retries):
    google_bucket.refuse = lambda method, path: True
    with pytest.raises(RunNotFound, match="Could not read the run"):
        find_run(google_bucket.uri("runs/run"))
    with pytest.raises(OSError, match=r"cannot reach gs://training"):
        files.prepare_bucket(google_bucket.filesystem(), "training/runs/run")


def test_a_journal_at_google_warns_of_an_outage_and_catches_up(google_bucket, short_retries):
    run = SimulatedRun("training/run", ago_s=100, filesystem=google_bucket.filesystem())
    google_bucket.refuse = lambda method, path: True
    run.train(10)
    run.go_live()
    wait_until(lambda: run.warnings, 120, "the warning")
    google_bucket.refuse = lambda method, path: False
    run.end()
    assert "Training is not affected" in run.warnings[0]
    assert find_run(google_bucket.uri("run")).status()["state"] == "finished"


def test_a_user_s_own_retry_limit_is_kept(google_bucket):
    filesystem, _ = pafs.FileSystem.from_uri(f"{google_bucket.uri('run')}&retry_limit_seconds=300")
    assert files.with_short_retries(filesystem) is filesystem


def test_raywatch_check_leaves_no_file_in_the_bucket(cloud, folder):
    scratch = Scratch(cloud.uri(folder))
    if isinstance(cloud, AzureContainer):  # Azurite cannot delete a folder for the holder of a URI's signature.
        scratch.filesystem = cloud.filesystem()
    scratch.prepare()
    files.write(scratch.filesystem, f"{scratch.root}/{scratch.calm_run}/raywatch/status.json", b"{}")
    assert len(files.sizes(scratch.filesystem, scratch.root)) == 3
    scratch.remove()
    assert not files.sizes(scratch.filesystem, scratch.root)
