"""Reports and checkpoints that a fault must not lose."""

import shutil
import signal

from tests.runs.faults import Fault
from tests.runs.harness import Run


def epochs(run):
    return [report["metrics"][0]["epoch"] for report in run.lines("reports")]


def spoil(path):
    """Keeps the size, so that only loading can tell."""
    path.write_bytes(b"\xff" * path.stat().st_size)


def test_a_report_that_has_returned_survives_its_rank(local_ray):
    faults = [Fault("kill", 0, 1, point="reported"), Fault("kill", 1, 2, point="reported")]
    run = Run(local_ray, "saving.by_hand", faults)
    assert run.value() == 3
    assert epochs(run) == [0, 1, 2, 3]
    assert run.finish()["lowest"] == "epoch-1"


def test_a_rank_does_not_wait_for_an_upload_that_another_makes_in_the_background(local_ray):
    assert Run(local_ray, "saving.uploading").finish()["checkpoint"].endswith("uploaded")


def test_a_report_does_not_wait_for_a_preempted_rank_if_collectives_are_relaxed(cluster):
    faults = [Fault("notice", 1, point="ready", seconds=280), Fault("kill", 0, point="reported")]
    run = Run(cluster, "saving.deserted", faults, failures={"relax_collectives_on_preemption": True})
    assert run.value() == "resumed"


def test_a_stop_saves_the_step_whose_report_is_under_way(local_ray):
    faults = [Fault("report_when_halted", rank, 5, point="updated") for rank in (0, 1)]
    run = Run(local_ray, "saving.scored", faults, config={"report_steps": True})
    run.wait(lambda: run.fired(0) and run.fired(1), "the fifth update")
    run.process.send_signal(signal.SIGINT)
    run.wait(lambda: run.process.poll() is not None, "Ctrl-C")
    assert (run.status["state"], run.status["checkpoint"]["step"], len(run.lines("reports"))) == ("stopped", 5, 5)


def test_ctrl_c_during_a_rescue_lets_it_finish(local_ray):
    run = Run(local_ray, "saving.scored", [Fault("give_slowly", 0), Fault("kill", 1, 5)])
    run.wait((run.folder / "giving").exists, "the rescue")
    run.process.send_signal(signal.SIGINT)
    run.wait(lambda: run.process.poll() is not None, "Ctrl-C")
    assert (run.status["state"], run.status["checkpoint"]["step"]) == ("stopped", 5)


def test_an_error_of_the_data_is_not_blamed_on_the_only_reported_checkpoint(local_ray):
    faults = [Fault("kill", 0, 1, point="epoch"), Fault("stale_handle", 0, point="data")]
    run = Run(local_ray, "saving.by_hand", faults, workers=1)
    assert run.value() == 1
    assert [incident["cause"] for incident in run.incidents] == ["process_killed", "storage"]
    assert not run.warnings


def test_an_error_of_the_data_is_not_blamed_on_a_tracked_checkpoint(local_ray, weights):
    first = Run(local_ray, faults=[Fault("bug", 1, 15)])
    assert "a bug of the user's own" in first.finish()["message"]
    again = Run(local_ray, name=first.name, faults=[Fault("stale_handle", 0), Fault("kill", 1, after=0)])
    assert again.value() == weights
    assert [attempt["first_step"] for attempt in again.status["attempts"]] == [0, 15, 15, 15]
    assert not again.warnings


def test_checkpoints_with_a_nan_loss_or_that_fail_to_load_are_passed_over_and_kept(local_ray):
    first = Run(local_ray, "saving.by_hand", config={"nan_from": 2}, workers=1)
    first.value()
    spoil(first.path / "epoch-1" / "state.pt")
    again = Run(local_ray, "saving.by_hand", name=first.name, config={"epochs": 1}, workers=1)
    assert again.value() == 1
    assert "epoch-3 was reported with a NaN val_loss" in again.output
    assert "epoch-1 is damaged (loading it failed" in again.output
    assert len(list(first.path.glob("epoch-*/state.pt"))) == 4


def test_checkpoints_with_a_nan_loss_do_not_push_out_the_last_sound_one(local_ray):
    run = Run(local_ray, "saving.by_hand", config={"nan_from": 2}, workers=1, checkpoints={"num_to_keep": 1})
    run.value()
    assert sorted(path.name for path in run.path.glob("epoch-*")) == ["epoch-1", "epoch-3"]


def test_a_run_that_can_use_none_of_its_reported_checkpoints_stops_and_says_why(local_ray):
    first = Run(local_ray, "saving.by_hand", config={"epochs": 1}, workers=1)
    first.value()
    saved = first.path / "epoch-0" / "state.pt"
    content = saved.read_bytes()
    spoil(saved)
    again = Run(local_ray, "saving.by_hand", name=first.name, workers=1, failures={"max_failures": -1})
    message = again.finish()["message"]
    assert "can use none" in message and "epoch-0 is damaged (loading it failed" in message
    assert not again.lines("reports")

    shutil.rmtree(saved.parent)
    assert "epoch-0 is missing" in Run(local_ray, "saving.by_hand", name=first.name, workers=1).finish()["message"]

    saved.parent.mkdir()
    saved.write_bytes(content)
    assert Run(local_ray, "saving.by_hand", name=first.name, workers=1).value() == 1


def test_a_failure_in_the_background_is_one_warning(local_ray):
    run = Run(local_ray, "saving.by_hand", workers=1, broken_task=True)
    assert run.value() == 0
    assert run.output.count("watching met an error and goes on: KeyError") == len(run.warnings) == 1


def test_a_restart_on_full_storage_keeps_the_rescued_steps(local_ray):
    faults = [Fault("fill", 0, 0), Fault("kill", 1, 15), Fault("kill", 0, 25), Fault("free", 0, 35)]
    run = Run(local_ray, "saving.scored", faults, fillable=True)
    run.value()
    assert run.story == [("process_killed", [1], 0), ("process_killed", [0], 0)]
    assert "no checkpoint can be saved from" in run.output
