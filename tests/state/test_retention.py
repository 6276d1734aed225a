"""A run deletes only what it wrote and has replaced, keeps its best, and never starts again over its own work."""

import shutil
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

import fsspec
import pytest
import torch
from pyarrow.fs import PyFileSystem

from raywatch.checkpoint.folders import CheckpointFolders
from raywatch.checkpoint.scores import Score
from raywatch.messages.link import KnownFault
from raywatch.supervisor.snapshots.coordinator import RankLink
from tests.state.harness import Fault, folder, wait_until
from tests.state.run import Run
from tests.state.test_own_state import parts, update
from tests.state.test_store import Disk, steps, train

LOSSES = [5.0, 1.0, 4.0, 2.0, 6.0, 7.0]
LOWEST = Score("val_loss", "min")


def checkpoints(storage):
    return sorted(Path(storage.path, "raywatch/checkpoints").iterdir())


def contents(storage):
    return {path: path.read_bytes() for path in Path(storage.path).rglob("*") if path.is_file()}


@pytest.mark.parametrize("removed", [["optimizer.pt"], ["manifest.json"], ["manifest.json", "ranks.pkl"]])
def test_a_run_that_can_use_none_of_its_checkpoints_stops_and_deletes_nothing(storage, removed):
    Run(storage).finish(train, 1)
    for path in (each / name for each in checkpoints(storage) for name in removed):
        path.unlink()
    before = contents(storage)
    with pytest.raises(KnownFault, match=rf"none can be used .*{removed[0]} is missing.*Nothing was deleted"):
        Run(storage).finish(partial(train, epochs=9), 1)
    assert contents(storage) == before


def test_what_the_user_has_put_there_is_never_deleted(storage):
    Run(storage).finish(train, 1)
    first, second, third = checkpoints(storage)
    shutil.copytree(first, f"{first}-best")
    shutil.copytree(first, first.with_name("step-best"), ignore=shutil.ignore_patterns("manifest.json"))
    (second / "model.onnx").write_text("exported")
    (first / "manifest.json").unlink()
    run = Run(storage)
    assert run.finish(partial(train, epochs=8), 1)[0]["first"] == 6
    assert all(Path(each, "model.pt").exists() for each in (first, f"{first}-best", first.with_name("step-best")))
    assert [path.name for path in second.iterdir()] == ["model.onnx"] and not third.exists()
    assert (steps(storage), run.said("warning")) == ([16, 14, 12, 2], [])


def validating(me, style):
    """Returns the weights of which each loss was reported."""
    model, optimizer = parts()
    seen = {}
    state = me.track(model=model, optimizer=optimizer, seen=seen)

    def validate(number):
        seen[LOSSES[number]] = model.weight.tolist()
        me.report(val_loss=LOSSES[number], number=number)

    for step in state.steps(18) if style.endswith("update") else ():
        me.point("top", *divmod(step, 3))
        if style == "before the update" and step % 3 == 2:
            validate(step // 3)
        update(me, model, optimizer)
        if style == "after the update" and step % 3 == 2:
            validate(step // 3)
    for epoch in () if style.endswith("update") else state.epochs(6):
        for batch in state.batches(range(3)):
            me.point("top", epoch, batch)
            update(me, model, optimizer) if style == "epochs" or batch == 1 else me.mean(torch.zeros(1))
        validate(epoch)
    return seen


@pytest.mark.parametrize("style", ["epochs", "accumulation", "before the update", "after the update"])
@pytest.mark.parametrize("fault", [None, Fault("kill", 0, "top", 2, 1)])
def test_the_best_checkpoints_are_kept_and_so_is_the_newest(tmp_path, style, fault):
    run, function = Run(folder(tmp_path, keep=2, score=LOWEST)), partial(validating, style=style)
    if fault:
        run.fail(function, 2, fault)
    seen = run.finish(function, 2)[0]
    newest, *best = run.snapshots.kept()
    assert newest[0] == run.snapshots.newest_checkpoint() and len(checkpoints(run.storage)) == 3
    assert [metrics for _, metrics in best] == [{"val_loss": 2.0, "number": 3}, {"val_loss": 1.0, "number": 1}]
    for path, metrics in best:
        assert torch.load(f"{path}/model.pt")["weight"].tolist() == seen[metrics["val_loss"]]


@pytest.mark.parametrize("style", ["epochs", "after the update"])
def test_the_best_weights_are_saved_though_rank_0_dies_right_after_reporting_them(tmp_path, style):
    def function(me):
        model, optimizer = parts()
        state = me.track(model=model, optimizer=optimizer)
        for epoch in state.epochs(2):
            for batch in state.batches(range(3)):
                update(me, model, optimizer)
                if style == "after the update" and batch == 1:
                    me.report(val_loss=epoch + 1.0)
                    me.point("reported", epoch)
            if style == "epochs":
                me.report(val_loss=epoch + 1.0)
                me.point("reported", epoch)

    run = Run(folder(tmp_path, keep=1, score=LOWEST))
    run.nodes.seats.update({0: "shared", 1: "shared"})  # so that rank 1 alone copies only half of a snapshot
    step = run.fail(function, 2, Fault("kill", 0, "reported", 0)).step
    run.snapshots.newest_checkpoint()  # waits for the writer
    assert run.saved_steps() == [step] == [3 if style == "epochs" else 2], "the next attempt must not overtake it"
    run.finish(function, 2)
    assert run.snapshots.kept()[-1][1] == {"val_loss": 1.0}


def test_a_later_launch_keeps_the_best_of_an_earlier_one(tmp_path):
    storage, function = folder(tmp_path, keep=1, score=LOWEST), partial(validating, style="epochs")
    first = Run(storage)
    first.fail(function, 2, Fault("kill_all", 0, "top", 3, 1))
    first.snapshots.secure()
    second = Run(storage)
    second.finish(function, 2)
    assert [metrics["val_loss"] for _, metrics in second.snapshots.kept()] == [7.0, 1.0]


def test_a_start_that_was_given_up_installs_nothing(storage, monkeypatch):
    run, listed, slow, release, late = (
        Run(storage),
        CheckpointFolders.manifests,
        threading.Event(),
        threading.Event(),
        [],
    )

    def first_one_is_slow(*arguments):
        if not slow.is_set():
            slow.set()
            release.wait(120)
        return listed(*arguments)

    def given_up():
        with pytest.raises(RuntimeError, match="given up") as error:
            run.snapshots.begin_attempt(0, [RankLink(run.nodes.of(0), 0, None)])
        late.append(error)

    monkeypatch.setattr(CheckpointFolders, "manifests", first_one_is_slow)
    threading.Thread(target=given_up).start()
    slow.wait(120)
    run.finish(partial(train, after_epoch=lambda _: (release.set(), wait_until(lambda: late))), 1)
    assert run.saved_steps() == [2, 4, 6]


def test_a_long_evaluation_does_not_keep_the_epoch_from_being_saved(tmp_path):
    run = Run(folder(tmp_path, every_s=0.01))

    def function(me):
        model, optimizer = parts()
        state = me.track(model=model, optimizer=optimizer)
        for _ in state.epochs(1):
            for _ in state.batches(range(4)):
                update(me, model, optimizer)
            with me.aside():
                wait_until(lambda: 3 in run.saved_steps())

    run.finish(function, 1)
    assert run.saved_steps()[-2:] == [3, 4]


def test_checkpoints_are_overdue_after_three_intervals_with_unsaved_steps(tmp_path, monkeypatch):
    monkeypatch.setattr("raywatch.supervisor.snapshots.timer._LEAST_OVERDUE_S", 0)
    disk = Disk(fsspec.filesystem("file"))
    disk.full_for = "model.pt"
    run = Run(replace(folder(tmp_path, every_s=0.01), filesystem=PyFileSystem(disk)), step_s=0.1)

    def function(me):
        model, optimizer = parts()
        for _ in me.track(model=model, optimizer=optimizer).steps(10**9):
            update(me, model, optimizer)

    crew = run.start(function, 1)
    wait_until(lambda: "the run has none: no checkpoint at step" in (run.snapshots.overdue() or ""))
    disk.full_for = None
    wait_until(lambda: run.saved_steps() and run.snapshots.overdue() is None)
    crew.kill()
