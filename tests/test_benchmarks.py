import contextlib
import json
from types import SimpleNamespace

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import chaos, faults, healthy_tables, pace, report, soak, steps, tables
from benchmarks import restarts as restart_command
from benchmarks.jobs.model import Transformer
from benchmarks.parts import Part
from benchmarks.restart_figures import Loss
from benchmarks.restart_tables import headline, restarts
from benchmarks.results import ROOT, Results
from benchmarks.runs import RayRun
from benchmarks.shapes import SHAPES, TRIAL
from benchmarks.steps import Event
from benchmarks.turns import Turns
from tests.runs.harness import assert_nothing_left


def stretch(first, last, began, pid=1, ranks=(0, 1)):
    """Steps `first` to `last` of 0.1 s each, the first of which ends at `began`."""
    numbers = range(first, last + 1)
    return [Event("step", rank, n, began + (n - first) / 10, f"node-{rank}", pid) for n in numbers for rank in ranks]


BEFORE = stretch(1, 60, began=0.1)
FAULT = Event("fault", 1, 60, 6.001)


def test_downtime_is_split_into_detection_restart_and_redone_work():
    figures = steps.downtime(BEFORE + stretch(11, 70, began=16, pid=2), FAULT, noticed_at=8)
    assert figures == pytest.approx(
        {
            "downtime_s": 15,
            "detection_s": 2,
            "restart_s": 8,
            "redo_s": 5,
            "first_worker_s": 15,
            "steps_redone": 50,
            "batches_missed": 0,
        }
    )


def test_downtime_has_no_end_while_work_is_being_redone():
    assert steps.downtime(BEFORE + stretch(11, 60, began=16, pid=2), FAULT, None) is None


def test_a_peer_that_logs_its_step_just_after_the_fault_has_not_restarted():
    late = Event("step", 0, 60, 6.002, "node-0", 1)
    log = [*BEFORE[:-2], BEFORE[-1], late, *stretch(61, 61, 7, 2, ranks=[1]), *stretch(61, 61, 7.5, 2, ranks=[0])]
    figures = steps.downtime(log, FAULT, None)
    assert (figures["restart_s"], figures["redo_s"], figures["steps_redone"]) == pytest.approx((1.5, 0, 0))


def test_a_survivor_that_trains_on_alone_does_not_end_the_downtime():
    log = BEFORE + stretch(61, 80, began=7, ranks=[0]) + stretch(81, 90, began=9, pid=2)
    figures = steps.downtime(log, FAULT, None)
    assert figures["detection_s"] is None
    assert (figures["downtime_s"], figures["first_worker_s"], figures["batches_missed"]) == pytest.approx((3, 1, 20))


@pytest.mark.parametrize(
    ("after", "downtime_s", "lost_s"),
    [
        (stretch(61, 400, began=6.1), 0.1, 0.1),
        (stretch(61, 400, began=7, pid=2), 1, 1),
        (stretch(61, 100, began=6.5) + stretch(101, 400, began=11.4, pid=2), 1, 1.4),
        (stretch(61, 330, began=6.1) + stretch(321, 400, began=45, pid=2), 13, 13),
    ],
    ids=["no pause", "an early move", "a save and then a move", "a restart that outlasts the notice"],
)
def test_a_notice_has_its_longest_pause_and_all_the_time_lost_over_it(after, downtime_s, lost_s):
    figures = steps.lost_over_notice(BEFORE + after, 6.05, 36.05)
    assert (figures["downtime_s"], figures["lost_s"]) == pytest.approx((downtime_s, lost_s))


def test_a_fault_costs_its_longest_wait_and_the_slow_steps_after_it_but_not_the_redone_ones():
    log = BEFORE + stretch(11, 20, began=9, pid=2) + stretch(21, 30, began=10.5, pid=2)
    assert pace.moved_at(BEFORE, 1, FAULT.time) is None
    assert pace.moved_at(log, 1, FAULT.time) == 9
    cost = pace.fault_cost(log, FAULT.time, 12, quiet=[0.1, 0.1, 0.7])
    assert cost == pytest.approx({"step_s": 0.1, "downtime_s": 2.9, "slowed_s": 0.5, "alone_s": 0})


def test_a_lone_survivor_does_not_end_a_restart_but_its_time_counts_by_half():
    log = BEFORE + stretch(61, 81, began=7, ranks=[0]) + stretch(82, 90, began=9.1, pid=2)
    cost = pace.fault_cost(log, FAULT.time, pace.moved_at(log, 1, FAULT.time), quiet=[0.2])
    assert cost == pytest.approx({"step_s": 0.2, "downtime_s": 2.9, "slowed_s": 0, "alone_s": 1})


def test_a_run_s_clock_stands_still_between_its_turns():
    turns = Turns(SimpleNamespace(steps=lambda: stretch(1, 3, began=0.1) + stretch(4, 6, began=5.1)))
    turns.spans = [(0, 0.35), (5, 6)]
    assert turns.step_times(2, 5) == pytest.approx([0.1, 0.15, 0.1])
    assert turns.medians(2, 5) == pytest.approx([0.1, 0.1])
    with pytest.raises(RuntimeError, match="not each taken once"):
        turns.step_times(2, 7)


def test_a_half_written_line_is_read_once_it_is_whole(tmp_path):
    log = steps.Log(tmp_path)
    (tmp_path / "events.jsonl").write_text('["step", 0, 1, 1.0]\n["step", 1,')
    assert len(log.read("step")) == 1
    with (tmp_path / "events.jsonl").open("a") as file:
        file.write(" 1, 1.0]\n")
    assert [event.rank for event in log.read("step")] == [0, 1]


def test_seeded_faults_are_the_same_each_time_and_of_every_kind():
    drawn = [fault for burst in chaos.draw(0, 100) for fault in burst]
    assert chaos.draw(0, 100) == chaos.draw(0, 100) != chaos.draw(1, 100)
    assert len(drawn) == 100
    assert {fault.kind for fault in drawn} == set(chaos.CAUSES)
    assert {fault.moment for fault in drawn} == {"any", "checkpoint", *chaos.DURING_RESTART}


def test_a_verdict_on_the_wrong_rank_is_not_right():
    incident = {"cause": "hang", "ranks": [0], "summary": "rank 0 hung", "downtime_s": 3, "steps_redone": 0}
    records, strays = soak.judge([chaos.Fault("freeze", 1, "any", 0)], [incident])
    assert (records[0]["right"], strays) == (False, ["hang [0]: rank 0 hung"])


def test_a_snapshot_is_a_step_after_which_every_rank_pauses():
    gaps = {1: (9, 9), 2: (0, 0), 3: (0.5, 0), 4: (0.2, 0.3), 5: (2, 2)}
    log = [
        Event("step", rank, step + 1, step, note=json.dumps({"gap_s": gap_s}))
        for step, pair in gaps.items()
        for rank, gap_s in enumerate(pair)
    ]
    assert steps.snapshot_pauses(log, copy_s=0.15, epoch_ends=[5]) == [0.3]


def test_the_main_job_has_a_gigabyte_of_state():
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in Transformer(*SHAPES["1gb"]).parameters())
    assert 12 * count == SHAPES["1gb"].state_bytes > 1e9


def test_the_report_shows_what_was_measured_and_nothing_else(tmp_path):
    def add(part, kind, **figures):
        Results(tmp_path, "sitting").add({"part": part, "kind": kind, **figures})

    split = {"detection_s": 9, "rescue_s": 0.2, "start_s": 0.5, "setup_s": 9, "restore_s": 0.3, "first_step_s": 9}
    add("large", "fault", fault="crash", point="step", outcome="recovered", downtime_s=28, steps_redone=0, split=split)
    add("large", "fault", fault="vanish", point="update", outcome="still stuck")
    add("large", "saves", how="raywatch", pauses_s=[0.2])
    add("large-ray", "saves", how="torch.save", pauses_s=[4])
    cell = {"contender": "ray-default", "fault": "deadlock", "rehearsal": False, "parallel": 1}
    Results(tmp_path, "downtime").add({**cell, "outcome": "still stuck", "after_s": 200})
    page = tmp_path / "page.md"
    page.write_text((ROOT / "docs" / "benchmarks.md").read_text())
    report.main(["--results", str(tmp_path), "--page", str(page)])
    text = page.read_text()
    assert "crash/vanished node, no spare, s | 1.0/no recovery **missed** |  | 2 |" in text
    assert "| checkpoint, ms | 200 | 4,000 `torch.save` | 0.1x |" in text
    assert "| checkpoint, ms | not measured |  | 1x |" in text
    assert "still stuck after 200 s (1 of 1)" in text
    assert f"<!-- restarts -->\n{tables.NOTHING}\n" in text
    assert all(f"<!-- /{render.__name__} -->" in text for render in report.SECTIONS if render is not headline)
    assert report.fill_in(text, tmp_path) == text


def test_a_baseline_saves_at_its_best_interval_but_not_before_its_last_write_ends():
    loss = Loss(downtime_s=44, slowed_s=0)
    # An interval of sqrt(4 * 256 * 1) - 1 steps, since half of the faults are announced.
    assert loss.saving_at_best(step_s=1, cost_s=1, background_s=0) == pytest.approx((44, 0, 8, 31 / 4))
    assert loss.saving_at_best(step_s=1, cost_s=1, background_s=40).redone_s == (20 + 40) / 2


def test_the_restart_tables_count_all_time_lost_and_mark_each_missed_target(tmp_path):
    def add(contender, start, **downtimes):
        results.add({"cell": f"fsdp {contender} start", "step_s": 1, **start})
        for fault, seconds in downtimes.items():
            cost = {"downtime_s": seconds, "slowed_s": 2 * (fault != "crash"), "alone_s": 0}
            results.add({"cell": f"fsdp {contender} {fault}", **cost})
            restarts(tmp_path)

    results = Results(tmp_path, "restarts")
    add("ahead", {}, crash=4, notice=1, vanish=22)
    add("raywatch", {"save_s": 1, "interval_s": 28}, crash=10, notice=5, vanish=20)
    add("ray-train", {"save_s": 1, "background_s": 0}, crash=40, notice=44, vanish=48)
    assert [line.split(" | ", 3)[3] for line in restarts(tmp_path).splitlines()[2:5]] == [
        "40.0 | 44.0 | 48.0 | 44.0+2.0+8.0+7.8 | 79.4% |",
        "10.0 (4.0x) | 5.0 (8.8x) | 20.0 (2.4x) **missed** | 10.0+2.0+10.0+7.0 | 90.3% **missed** |",
        "4.0 (10.0x) | 1.0 (44.0x) | 22.0 (2.2x) **missed** | 7.0+2.0+10.1+7.0 | 91.3% **missed** |",
    ]
    assert "| 1 GB, FSDP2 | raywatch | 10.0 | 5.0 | 20.0 | 90.3% |" in headline(tmp_path)


def test_a_failed_fault_costs_only_its_own_cell_which_alone_is_measured_again(tmp_path, monkeypatch, capsys):
    suffered = []

    def suffer(fault):
        suffered.append(fault)
        if suffered == ["vanish"]:
            raise RuntimeError("the planted fault")
        return {"downtime_s": 1, "slowed_s": 0, "alone_s": 0}

    run = SimpleNamespace(folder=tmp_path / "run")
    run.folder.mkdir()
    monkeypatch.setattr(restart_command, "running", lambda *_: contextlib.nullcontext(run))
    monkeypatch.setattr(
        restart_command, "Trials", lambda *_: SimpleNamespace(start=lambda *_: {"step_s": 1}, suffer=suffer)
    )
    results = Results(tmp_path, "restarts")
    for cell in ("ddp ahead crash", "fsdp ahead crash"):
        results.add({"cell": cell, "sitting": "another"})
    arguments = ["--results", str(tmp_path), "--jobs", "fsdp", "--contenders", "ahead"]
    assert restart_command.main(arguments) == 1
    assert capsys.readouterr().out.endswith("--jobs fsdp --contenders ahead --faults vanish\n")
    cells = [sample["cell"] for sample in results.samples()]
    assert cells == ["ddp ahead crash", "fsdp ahead start", "fsdp ahead notice", "fsdp ahead crash"]
    assert restart_command.main(arguments) == 0
    assert restart_command.main([*arguments, "--fresh", "--faults", "crash"]) == 0
    assert suffered == ["vanish", "notice", "crash", "vanish", "crash"]


def test_the_tables_of_soaks_and_healthy_steps_say_what_went_wrong(tmp_path):
    fault = {"kind": "crash", "moment": "setup", "right": False}
    run = {"faults": [fault], "stray_verdicts": ["hang"], "leftovers": [], "same_weights": False}
    Results(tmp_path, "soak").add({"job": "ddp", **run, "growth_mb": {"store": 0.2, "driver": 12}})
    Results(tmp_path, "soak").add({"job": "fsdp2", **run, "growth_mb": {}, "error": "TimeoutError()"})
    assert "| ddp | 1 | 1 | 2 | **differ** | 0 | 12.0 (driver) |" in tables.soak(tmp_path)
    assert "| fsdp2 | 1 | 1 | 2 | **did not finish** | 0 |  |" in tables.soak(tmp_path)
    steps = {"raywatch_s": 0.051, "ray_train_s": 0.05, "slowdown": 0.02, "error": 0.001}
    Results(tmp_path, "lightning").add(steps | {"settling_s": 40.2, "settling_slowdown": 0.1})
    assert "Lightning +10% for 40 s" in healthy_tables.frameworks(tmp_path)
    assert "| Lightning | 51.0 | 50.0 | +2.0% ±0.1% **missed** |" in healthy_tables.frameworks(tmp_path)
    for contender, step_s in (("raywatch", 0.1005), ("ray-train", 0.1)):
        assert healthy_tables.gpu(tmp_path) == tables.NOTHING
        Results(tmp_path, "gpu").add({"cell": f"loop {contender}", "gpu": "H100", "steps": 600, "step_s": step_s})
    assert "| 100.5 | 100.0 | +0.5% |\n\nThe mean of 600 steps on one H100." in healthy_tables.gpu(tmp_path)


def test_the_sharded_tables_are_worked_out_from_whatever_is_stored(tmp_path):
    def save(how, cost_s, background_s):
        return "save", {"how": how, "pause_s": 0.1, "cost_s": cost_s, "background_s": background_s}

    healthy = {"steps": 32, "step_s": 1, "rested": True}
    snapshots = {"snapshots": 2, "quiet_step_s": 1, "pause_s": 0.16, "mirror_s": 2, "checkpoint_every_s": 300}
    parts = {
        "raywatch": [("healthy", healthy | snapshots), save("checkpoint", 3, 5)],
        "ray-train": [
            *(("healthy", healthy), ("copy", {"shard_bytes": 5e8, "copy_s": 0.1, "block_s": 0.1})),
            *(save("save", 1, 0), save("async_save", 1, 40)),
        ],
    }
    page = (ROOT / "docs" / "benchmarks.md").read_text()
    for part, samples in parts.items():
        assert "| FSDP2 step, ms | not measured |" in report.fill_in(page, tmp_path)
        for kind, figures in samples:
            Results(tmp_path, "sharded").add({"part": part, "kind": kind, **figures})
            text = report.fill_in(page, tmp_path)
    assert "| FSDP2 step, ms | 1,010 | 1,000 | 1.015x |" in text
    assert "| FSDP2 snapshot, ms | 160 **missed** | 100 copy | 1.5x |" in text


def test_a_sitting_drops_another_s_results_and_goes_on_after_a_part_fails(tmp_path, monkeypatch, capsys):
    def fail(sitting):
        sitting.record("first", {})
        raise RuntimeError("the planted fault")

    results = Results(tmp_path, "sitting")
    results.add({"part": "old", "kind": "old", "sitting": "another"})
    parts = {"failing": Part(fail, 0), "long": Part(fail, 1e9), "sound": Part(lambda s: s.record("second", {}), 0)}
    monkeypatch.setattr(command, "PARTS", parts)
    assert command.main(["--results", str(tmp_path)]) == 1
    assert "python -m benchmarks failing long\n" in capsys.readouterr().out
    assert command.main(["--results", str(tmp_path), "sound"]) == 0
    assert [sample["kind"] for sample in results.samples()] == ["first", "second"]


def test_a_crash_is_measured_on_a_real_cluster(cluster):
    run = RayRun(cluster, "transformer", watch={}, epoch_ends=[3], **TRIAL._asdict())
    sample = faults.measure(run, "crash", at_step=5, cap_s=300, notice_s=0)
    assert (sample["outcome"], sample["steps_redone"], sample["batches_missed"]) == ("recovered", 0, 0)
    assert sample["downtime_s"] == pytest.approx(sample["detection_s"] + sample["restart_s"] + sample["redo_s"])
    assert len(steps.gaps(run.steps())[3]) == 2
    incidents = run.wait(run.incidents, "the journal")
    assert [(incident["cause"], incident["ranks"]) for incident in incidents] == [("process_killed", [1])]
    run.driver.kill()
    assert_nothing_left(cluster)
