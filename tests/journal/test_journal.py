import json
import shutil
import threading
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from raywatch.journal import segments as archive
from raywatch.journal.objects import Store
from raywatch.journal.reader import find_run
from testbed import wait_until
from tests.journal.bucket import Bucket
from tests.journal.simulated import SimulatedRun


def stored_events(path):
    store = Store.at(str(path))
    return list(archive.read_events(store, archive.segments(store)))


def mirrored(tmp_path):
    return list((tmp_path / "home").rglob("status.json"))


def test_the_status_is_the_same_live_stored_and_replayed(tmp_path, registry_home):
    run = SimulatedRun(tmp_path / "run", ago_s=100)
    run.train(10)
    run.recover(run.fault(evidence=("SIGKILL",)), 2.0, redone=4)
    run.train(10)
    run.checkpoint()
    run.journal.emit("note", message="hello")
    run.journal.emit("warning", key="k", message="slow", ranks=[1])
    run.journal.emit("warning", key="k", message="slow", ranks=[0, 1])
    run.end()
    live = run.journal.status()
    assert (live["state"], live["step"], live["attempt"]) == ("finished", 16, 2)
    assert [(w["count"], w["ranks"]) for w in live["warnings"]] == [(2, [0, 1])]
    assert [(i["cause"], i["downtime_s"], i["steps_redone"]) for i in live["incidents"]] == [("process_killed", 2, 4)]
    assert {**find_run("run").status(), "state_s": 0} == {**live, "state_s": 0}
    shutil.rmtree(registry_home)
    assert {**find_run(str(run.path)).status(), "state_s": 0} == {**live, "state_s": 0}
    (run.path / "raywatch/status.json").write_text('{"format": 1, "na')
    replayed = find_run(str(run.path)).status()
    for key in ("state", "step", "goodput", "totals", "incidents", "warnings", "attempts", "checkpoint", "notes"):
        assert replayed[key] == live[key]
    assert run.warnings == []


def test_a_run_started_again_continues_its_journal(tmp_path):
    first = SimulatedRun(tmp_path / "run", ago_s=5000)
    first.train(10)
    first.recover(first.fault(), 1.0)
    first.end("stopped")
    second = SimulatedRun(tmp_path / "run", ago_s=100)
    assert (second.attempt, second.journal.next_incident, second.step) == (3, 2, 10)
    second.train(10)
    second.end()
    snapshot = find_run("run").snapshot()
    assert (snapshot["launches"], len(snapshot["incidents"]), len(snapshot["attempts"])) == (2, 1, 3)
    assert len(snapshot["series"]["metrics"]["loss"]["points"]) == 20
    assert snapshot["totals"]["wall_s"] == pytest.approx(4.5 + 1 + 4.5)


def test_a_state_keeps_its_start_while_its_detail_changes(tmp_path):
    run = SimulatedRun(tmp_path / "run")
    for detail in ("5 of 8 GPUs", "6 of 8 GPUs", "6 of 8 GPUs"):
        run.journal.emit("state", state="waiting", detail=detail)
        run.wait(10)
    status = run.journal.status()
    assert (status["detail"], status["state_s"]) == ("6 of 8 GPUs", pytest.approx(30))
    run.end()
    assert sum(event.get("state") == "waiting" for event in stored_events(run.path)) == 2


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda journal: journal.emit("nonsense"), "nonsense"),
        (lambda journal: journal.emit("state", state="dancing"), "state"),
        (lambda journal: journal.emit("note", message="a", colour="red"), "colour"),
        (lambda journal: journal.emit("attempt_ended", attempt=1), "step"),
        (lambda journal: journal.emit("checkpoint", step=1, path="p", write_s=float("nan")), "write_s"),
        (lambda journal: journal.incident("a string"), "incident"),
        (lambda journal: journal.observe(1, 0, 0.1, [{"rank": "x"}], 0), "ranks.0.rank"),
        (lambda journal: journal.report(1, None), "metrics"),
        (lambda journal: journal.output(1, 0, b"bytes", False), "output"),
    ],
)
def test_a_bad_call_is_one_warning_and_changes_nothing(tmp_path, call, named):
    run = SimulatedRun(tmp_path / "run")
    before = run.journal.status()
    call(run.journal)
    call(run.journal)
    assert run.journal.status() == before
    run.end()
    assert len(run.warnings) == 1 and named in run.warnings[0]


def test_huge_and_unencodable_text_is_kept_in_part(tmp_path):
    run = SimulatedRun(tmp_path / "run")
    run.fault(summary="start \udcff" + "x" * 5_000_000 + "end", evidence=tuple(map(str, range(9000))))
    run.journal.output(1, 0, "stray \udcff byte\n", False)
    run.end()
    (incident,) = find_run("run").status()["incidents"]
    assert incident["summary"].startswith("start ?") and incident["summary"].endswith("end")
    assert incident["evidence"][-1] == "8999" and len(json.dumps(incident)) < 6000
    assert run.warnings == []


def test_only_numbers_are_charted(tmp_path):
    run = SimulatedRun(tmp_path / "run")
    values = {"a": np.float32(0.5), "b": np.array(2), "nan": float("nan"), "text": "1", "flag": True, "row": np.ones(3)}
    run.journal.report(1, {**values, "huge": 10**400, 7: 1})
    run.journal.report(2, {**{f"m{n}": n for n in range(100)}, "val_loss": 3})
    run.end()
    metrics = find_run("run").status()["metrics"]
    assert dict(list(metrics.items())[:4]) == {"a": 0.5, "b": 2, "nan": None, "7": 1}
    assert metrics["val_loss"] == 3 and len(metrics) == 17


def test_nothing_is_lost_when_storage_comes_back(tmp_path):
    bucket = Bucket()
    run = SimulatedRun(tmp_path / "run", filesystem=bucket.filesystem())
    bucket.failing = True
    run.journal.output(1, 0, "last words\n", False)
    run.recover(run.fault(), 1.0)
    wait_until(lambda: bucket.refused >= 3)
    wait_until(lambda: mirrored(tmp_path) and find_run("run").status()["incidents"])
    bucket.failing = False
    run.end()
    assert len(run.warnings) == 1 and "503" in run.warnings[0]
    assert [event["downtime_s"] for event in stored_events(run.path) if event["kind"] == "incident"] == [None, 1.0]
    for name in ("run", str(run.path)):
        assert [output.text for output in find_run(name).output()] == ["last words\n"]


def test_hung_storage_holds_up_neither_the_controller_nor_the_local_status(tmp_path):
    bucket = Bucket()
    run = SimulatedRun(tmp_path / "run", filesystem=bucket.filesystem())
    bucket.answering.clear()
    try:
        run.train(5)
        run.journal.emit("run_ended", state="finished")
        wait_until(lambda: mirrored(tmp_path) and find_run("run").status()["state"] == "finished")
        run.journal.close(0.2)
        assert len(run.warnings) == 1 and "did not answer" in run.warnings[0]
    finally:
        bucket.answering.set()


def test_a_launch_that_cannot_read_its_journal_overwrites_none_of_it(tmp_path):
    first = SimulatedRun(tmp_path / "run", ago_s=100)
    first.fault(summary="first")
    first.end("stopped")
    bucket = Bucket()
    bucket.failing = True
    second = SimulatedRun(tmp_path / "run", filesystem=bucket.filesystem(), ago_s=50)
    bucket.failing = False
    second.fault(summary="second")
    second.end("stopped")
    assert "could not read" in second.warnings[0]
    third = SimulatedRun(tmp_path / "run")
    third.end()
    assert [incident["summary"] for incident in third.journal.status()["incidents"]] == ["first", "second"]


def test_an_unwritable_home_costs_only_the_name(tmp_path, registry_home):
    registry_home.write_text("a file")
    run = SimulatedRun(tmp_path / "run")
    run.end()
    assert len(run.warnings) == 1
    assert find_run(str(run.path)).status()["state"] == "finished"


def test_many_threads_lose_nothing_and_write_each_object_once_a_second(tmp_path):
    bucket = Bucket()
    run = SimulatedRun(tmp_path / "run", workers=512, filesystem=bucket.filesystem())
    enough, sent = threading.Event(), Counter()

    def pester(number):
        while not enough.wait(0.01):
            run.journal.emit("note", message=str(number))
            run.journal.report(1, {"loss": 1.0})
            for rank in range(number, 512, 4):
                run.journal.output(1, rank, "line\n", False)
            sent[str(number)] += 1

    threads = [threading.Thread(target=pester, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    try:
        wait_until(lambda: sum(path.endswith("status.json") for path, _ in bucket.writes) >= 3 and len(sent) == 4)
    finally:
        enough.set()
        for thread in threads:
            thread.join()
    writes = list(bucket.writes)
    run.end()
    for path in {path for path, _ in writes}:
        assert all(b - a >= 0.99 for a, b in pairwise(when for other, when in writes if other == path))
    assert len({path for path, _ in bucket.writes if "/logs/" in path}) == 8
    assert Counter(event["message"] for event in stored_events(run.path) if event["kind"] == "note") == sent
    assert next(find_run("run").output(rank=511)).text == "line\n" * sent["3"]


def test_a_flood_of_warnings_stays_small_and_hides_no_other_kind(tmp_path):
    run = SimulatedRun(tmp_path / "run")
    run.journal.emit("warning", key="straggler", message="rank 1 is slow")
    for number in range(3000):
        run.journal.emit("warning", key=str(number), message="differs", nccl=True)
        run.journal.emit("warning", key="same", message="repeats", ranks=[number], nccl=True)
    run.end()
    events = stored_events(run.path)
    assert len(events) < 1000
    assert sum(event["count"] for event in events if event.get("key") == "same") == 3000
    warnings = {warning["key"]: warning for warning in find_run("run").status()["warnings"]}
    assert len(warnings) == 100 and "straggler" in warnings and warnings["same"]["ranks"] == list(range(3000))
