"""What `fit()` hands over of a tracked run, and what it says when storage has not taken it."""

import hashlib
import re
import signal
from pathlib import Path

import pytest
import torch
from ray.train import Result

from raywatch.journal.metrics import samples
from tests.runs.faults import Fault
from tests.runs.harness import Run

BEST_TWO = {"num_to_keep": 2, "checkpoint_score_attribute": "val_loss", "checkpoint_score_order": "min"}


def fingerprint(folder):
    weights = torch.load(Path(folder, "model.pt"), weights_only=True)
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in weights.values())).hexdigest()


def on_the_drivers_disk(text):
    return re.search(r"on the driver's disk, in (\S+)\. ", text)[1]


def test_the_best_checkpoints_are_kept_and_found_after_a_fault_and_a_relaunch(local_ray):
    first = Run(
        local_ray, "saving.scored", [Fault("kill", 0, 1, point="reported"), Fault("bug", 1, 45)], checkpoints=BEST_TWO
    )
    assert "a bug of the user's own" in first.finish()["message"]
    assert Result.from_path(first.path).get_best_checkpoint("val_loss", "min")

    run = Run(local_ray, "saving.scored", name=first.name, checkpoints=BEST_TWO)
    outcome, stored = run.finish(), Result.from_path(run.path)
    assert outcome["val_losses"] == list(stored.metrics_dataframe["val_loss"]) == [7, 2, 1]
    best = stored.get_best_checkpoint("val_loss", "min")
    assert outcome["lowest"] == Path(best.path).name
    assert fingerprint(best.path) == first.lines("reports")[1]["metrics"][0]["weights"]
    assert stored.checkpoint.path == outcome["checkpoint"] and fingerprint(outcome["checkpoint"]) == outcome["value"]
    assert stored.metrics == outcome["metrics"]
    assert len(list(run.path.glob("raywatch/**/model.pt"))) == 3
    assert Run(local_ray, "saving.scored", name=first.name, checkpoints=BEST_TWO).finish() == outcome


def test_checkpoints_that_fail_call_for_a_person_until_one_succeeds(local_ray):
    spec = {"watch": {"checkpoint_every_s": 1}, "config": {"linger_s": 0.5, "step_s": 0}, "fillable": True}
    run = Run(local_ray, "saving.scored", [Fault("fill", 0, 2)], linger=True, **spec)
    run.wait(lambda: run.lines("incidents"), "the incident")
    (incident,) = run.lines("incidents")
    assert (incident["cause"], incident["action"], incident["needs_person"]) == ("storage", "warn", True)
    assert "No space left" in incident["summary"]
    assert ("checkpoint_overdue", {}, 1) in samples({**run.status, "incidents": [incident]})

    (run.folder / "full").unlink()
    run.wait(lambda: len(run.lines("incidents")) == 2, "its end")
    run.hurry()
    run.value()
    assert [(each["id"], each["needs_person"]) for each in run.incidents] == [(incident["id"], False)]
    assert ("checkpoint_overdue", {}, 0) in samples(run.status) and run.status["goodput"] == 1


def test_a_run_that_finishes_on_full_storage_raises_and_says_where_its_weights_are(local_ray):
    spec = {"watch": {"checkpoint_every_s": 1}, "config": {"epochs": 2}, "fillable": True}
    run = Run(local_ray, "saving.scored", [Fault("fill", 0, 15)], **spec)
    message = run.finish()["message"]
    assert "No space left" in message
    assert fingerprint(on_the_drivers_disk(message)) == run.lines("reports")[-1]["metrics"][0]["weights"]
    assert [(each["cause"], each["action"]) for each in run.lines("incidents")][-1] == ("storage", "gave_up")


def test_a_run_that_can_use_none_of_its_tracked_checkpoints_ends_at_once(local_ray):
    spec = {"config": {"epochs": 1}, "workers": 1, "failures": {"max_failures": -1, "controller_failure_limit": 5}}
    first = Run(local_ray, "saving.scored", **spec)
    first.value()
    for path in first.path.glob("raywatch/**/optimizer.pt"):
        path.unlink()
    again = Run(local_ray, "saving.scored", name=first.name, **spec)
    assert "but none can be used" in again.finish()["message"]
    assert [(each["cause"], each["action"]) for each in again.lines("incidents")] == [("storage", "gave_up")]
    assert fingerprint(first.finish()["checkpoint"]) == first.value()


@pytest.mark.parametrize("end", ["bug", "report_when_halted"])
def test_a_run_that_fails_or_is_stopped_on_full_storage_says_where_its_state_is(local_ray, end):
    run = Run(local_ray, "saving.scored", [Fault("fill", 0, 12), Fault(end, 0, 15)], fillable=True, workers=1)
    if end == "bug":
        text = run.finish()["message"]
        assert "a bug of the user's own" in text
    else:
        run.wait(lambda: run.fired(1), "step 15")
        run.process.send_signal(signal.SIGINT)
        run.wait(lambda: run.process.poll() is not None, "Ctrl-C")
        text = run.output
    assert "The state of step 15 is not in storage" in text and fingerprint(on_the_drivers_disk(text))
