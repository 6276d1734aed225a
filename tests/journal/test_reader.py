import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.fs as pafs
import pytest

from raywatch.journal import reader, registry
from raywatch.journal.objects import Store
from raywatch.journal.reader import RunNotFound, find_run, list_runs, mark_stopped, other_writer
from testbed import wait_until
from tests.journal.simulated import SimulatedRun

LOCAL = pafs.LocalFileSystem()
FORMAT_1 = Path(__file__).parent / "format_1"
CONTROLLER = """
import sys
from tests.journal.simulated import SimulatedRun
run = SimulatedRun(sys.argv[1], ago_s=20)
run.train(10)
run.go_live()
assert "torch" not in sys.modules and "ray" not in sys.modules
sys.stdin.read()
"""


@pytest.fixture
def controller(tmp_path):
    """A real process that writes the run `run`."""
    argv = [sys.executable, "-c", CONTROLLER, tmp_path / "run"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, cwd=Path(__file__).parents[2]) as process:
        try:
            wait_until(lambda: (tmp_path / "run/raywatch/heartbeat.json").exists())
            wait_until(
                lambda: find_run("run").status()["step"] == find_run(str(tmp_path / "run")).status()["step"] == 10
            )
            yield process
        finally:
            process.kill()


def kill(process):
    process.kill()
    assert process.wait() == -9


def test_a_killed_controller_is_lost_at_once_and_its_run_can_go_on(controller, tmp_path, monkeypatch):
    status = find_run("run").status()
    assert (status["state"], status["ray_address"], status["controller"]) == ("running", "head:6379", "c")
    assert "this machine" in other_writer(LOCAL, str(tmp_path / "run"))
    kill(controller)
    monkeypatch.setattr(reader, "QUIET_S", 10_000)
    monkeypatch.setattr(reader, "WATCH_WRITER_S", 10_000)
    assert find_run("run").status()["state"] == find_run(str(tmp_path / "run")).status()["state"] == "lost"
    assert other_writer(LOCAL, str(tmp_path / "run")) is None

    again = SimulatedRun(tmp_path / "run", ago_s=-5000)
    again.end()
    status = again.journal.status()
    assert (status["step"], status["attempt"]) == (10, 2) and status["totals"]["wall_s"] < 1000


@pytest.mark.slow
def test_from_another_machine_the_heartbeat_decides(controller, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYWATCH_HOME", str(tmp_path / "elsewhere"))
    monkeypatch.setattr(reader, "WATCH_WRITER_S", 120)
    path = str(tmp_path / "run")
    assert "at step 10" in other_writer(LOCAL, path)
    assert find_run(path).status()["state"] == "running"
    kill(controller)
    monkeypatch.setattr(reader, "WATCH_WRITER_S", 0.5)
    monkeypatch.setattr(reader, "QUIET_S", 0.4)
    assert other_writer(LOCAL, path) is None
    assert find_run(path).status()["state"] == "lost"


def test_mark_stopped_ends_only_a_dead_controller_s_journal(controller, tmp_path):
    path = str(tmp_path / "run")
    mark_stopped(LOCAL, path, "too early")
    assert find_run("run").status()["state"] == "running"
    kill(controller)
    mark_stopped(LOCAL, path, "its driver was killed")
    mark_stopped(LOCAL, path, "too late")
    for name in ("run", path):
        status = find_run(name).status()
        assert (status["state"], status["detail"], status["step"]) == ("stopped", "its driver was killed", 10)
        assert len(status["ranks"]) == 2


def test_a_run_that_never_was_has_no_writer_and_nothing_to_stop(tmp_path):
    assert other_writer(LOCAL, str(tmp_path / "run")) is None
    mark_stopped(LOCAL, str(tmp_path / "run"), "")
    assert list(tmp_path.iterdir()) == []


def test_a_run_is_found_by_name_directory_or_uri(tmp_path, monkeypatch):
    SimulatedRun(tmp_path / "my run é").end()
    monkeypatch.chdir(tmp_path)
    spellings = ["my run é", "./my run é/", "my run é/raywatch", (tmp_path / "my run é").as_uri()]
    assert len({find_run(spelling).id for spelling in spellings}) == 1
    assert {find_run(spelling).status()["name"] for spelling in spellings} == {"my run é"}


def test_of_two_runs_with_one_name_the_live_one_is_found(tmp_path):
    live = SimulatedRun(tmp_path / "a/run")
    wait_until((tmp_path / "a/run/raywatch/status.json").exists)
    SimulatedRun(tmp_path / "b/run").end()
    assert find_run("run").status()["location"] == str(tmp_path / "a/run")
    live.end()


@pytest.mark.parametrize(
    ("run", "message"),
    [("resnt", "known here: resnet"), ("/no/such", "no directory"), (".", "no raywatch journal"), ("x://y", "x://y")],
)
def test_a_missing_run_is_explained(tmp_path, monkeypatch, run, message):
    SimulatedRun(tmp_path / "resnet").end()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RunNotFound, match=message):
        find_run(run)


def test_the_registry_forgets_old_and_deleted_runs_but_no_live_one(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "MOST_ENDED_RUNS", 2)
    live = SimulatedRun(tmp_path / "live")
    for number in range(6):
        SimulatedRun(tmp_path / f"ended{number}").end()
    shutil.rmtree(tmp_path / "ended5")
    names = {run.name for run in list_runs()}
    live.end()
    assert len(registry.mirrors()) == 4 and len(names) == 3 and "live" in names and "ended5" not in names
    assert find_run(str(tmp_path / "ended0")).status()["state"] == "finished"


def test_a_bucket_s_location_has_its_endpoint_and_no_credentials(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    options = {"endpoint_override": "127.0.0.1:9000", "scheme": "http"}
    s3 = pafs.S3FileSystem(access_key="id", secret_key="secret", region="r", **options)
    location = Store(pafs.SubTreeFileSystem("bucket", s3), "a run/").location
    assert location == "s3://bucket/a%20run?endpoint_override=127.0.0.1%3A9000&region=r&scheme=http"
    assert Store.at(location).location == location
    assert Store(pafs.GcsFileSystem(anonymous=True), "bucket/run").location == "gs://anonymous@bucket/run"
    with pytest.raises(RunNotFound) as raised:
        find_run("x://id:secret@bucket/run")
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("saved_as", ["it is", "events alone", "CRLF and BOM"])
def test_a_format_1_journal_always_opens(tmp_path, saved_as):
    """Never regenerate the fixture: it stands for the journals that users already have."""
    path = shutil.copytree(FORMAT_1, tmp_path / "fixture")
    if saved_as == "events alone":
        (path / "raywatch/status.json").unlink()
    if saved_as == "CRLF and BOM":
        for file in [*path.rglob("*.json"), *path.rglob("*.jsonl")]:
            file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    run = find_run(str(path))
    status = run.status()
    assert (status["state"], status["step"], status["goodput"]) == ("finished", 19, pytest.approx(0.8))
    assert [(i["cause"], i["ranks"], i["downtime_s"]) for i in status["incidents"]] == [("hang", [1], 2.0)]
    assert [warning["count"] for warning in status["warnings"]] == [2]
    assert [output.text for output in run.output(rank=1)] == ["hello\n", "host:1:1 [0] NCCL WARN trouble\n"]
    assert run.incident(1)["stacks"] == "data.py:88"
    again = SimulatedRun(path)
    again.end()
    assert (again.attempt, again.journal.next_incident, again.warnings) == (3, 2, [])


def test_damage_and_later_additions_are_passed_over_but_a_later_format_is_refused(tmp_path):
    path = shutil.copytree(FORMAT_1, tmp_path / "fixture")
    (path / "raywatch/status.json").unlink()
    segment = path / "raywatch/journal/99999999999999.jsonl"
    lines = ['{"kind":"new","at":1}', "[]", '{"kind":[]}', '{"kind":"note","at":1,"message":"kept","new":1}', '{"ki']
    segment.write_text("\n".join(lines))
    assert find_run(str(path)).status()["notes"][-1]["message"] == "kept"
    segment.write_text('{"format":2}')
    with pytest.raises(RunNotFound, match="Upgrade raywatch"):
        find_run(str(path))
