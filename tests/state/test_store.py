"""Checkpoints in a folder and in a bucket, and what can go wrong with them."""

import asyncio
import errno
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
from collections import Counter, defaultdict, deque
from dataclasses import replace
from functools import partial
from pathlib import Path

import fsspec
import numpy as np
import pyarrow
import pytest
import torch
from pyarrow.fs import AwsStandardS3RetryStrategy, FSSpecHandler, PyFileSystem

from raywatch import files
from raywatch.checkpoint import reach, reported
from raywatch.checkpoint.folders import CheckpointFolders
from raywatch.worker.objects.pickles import loads
from tests.state.harness import Fault, ThreadCrew, folder, wait_until
from tests.state.run import PATIENT, Run


def train(me, epochs=3, width=4, poison=None, after_epoch=lambda epoch: None):
    """Waits for each checkpoint, so that none is overtaken by the next."""
    torch.manual_seed(0)
    model = torch.nn.Linear(width, 1)
    optimizer = torch.optim.Adam(model.parameters())
    state = me.track(model=model, optimizer=optimizer)
    first = state.step
    for epoch in state.epochs(epochs):
        me.wait_for_storage()
        for batch in state.batches(torch.utils.data.DataLoader(torch.randn(4, width), batch_size=2)):
            optimizer.zero_grad()
            (model(batch).sum() * (float("nan") if epoch == poison else 1)).backward()
            optimizer.step()
        after_epoch(epoch)
    return {"first": first, "weights": model.weight.tolist()}


def manifests(storage, damaged=False):
    return CheckpointFolders(storage).manifests(lambda name, damage: damaged or pytest.fail(damage))


def steps(storage, damaged=False):
    return [manifest.position.step for manifest in manifests(storage, damaged)]


def folders(storage):
    return {path.split("/")[0] for path in files.sizes(storage.filesystem, f"{storage.path}/raywatch/checkpoints")}


def test_each_epoch_is_saved_and_three_are_kept(any_storage):
    run = Run(any_storage)
    run.finish(partial(train, epochs=5), 1)
    assert run.saved_steps() == [2, 4, 6, 8, 10]
    assert steps(any_storage) == [10, 8, 6]
    assert len(folders(any_storage)) == 3
    assert run.snapshots.writer.last_write_s > 0
    assert run.snapshots.newest_checkpoint() == CheckpointFolders(any_storage).path(manifests(any_storage)[0].name)


@pytest.mark.parametrize(
    ("file", "harm"),
    [
        ("model.pt", lambda content: content[:-10]),
        ("optimizer.pt", lambda content: content[:700] + bytes([content[700] ^ 1]) + content[701:]),
        ("ranks.pkl", None),
        ("manifest.json", lambda content: content[:50]),
        ("manifest.json", lambda content: content.replace(b'"step": 6', b'"step": 7')),
    ],
    ids=["truncated", "flipped bit", "missing", "manifest truncated", "manifest changed"],
)
def test_a_damaged_checkpoint_is_passed_over(any_storage, file, harm):
    first = Run(any_storage)
    first.finish(train, 1)
    filesystem, path = any_storage.filesystem, f"{first.snapshots.newest_checkpoint()}/{file}"
    if harm:
        files.write(filesystem, path, harm(files.read(filesystem, path)))
    else:
        filesystem.delete_file(path)
    second = Run(any_storage)
    assert second.finish(partial(train, epochs=4), 1)[0]["first"] == 4
    assert [file in warning for warning in second.said("warning")] == [True]
    assert steps(any_storage, damaged=True)[:2] == [8, 6]
    assert files.sizes(filesystem, path.rpartition("/")[0]), "passing over deletes nothing"


def test_non_finite_weights_never_push_out_a_good_checkpoint(any_storage, monkeypatch):
    monkeypatch.setattr(ThreadCrew, "on_non_finite", "warn")
    run = Run(replace(any_storage, keep=1))
    run.finish(partial(train, epochs=5, poison=2), 1)
    assert steps(any_storage) == [4]
    assert "model (weight) held values that are not finite" in run.said("warning")[0]


def test_a_cluster_that_is_lost_during_a_write_costs_no_checkpoint(any_storage, monkeypatch):
    run, commit, lost = Run(any_storage), CheckpointFolders.commit, threading.Event()

    def never_for_step_4(self, manifest):
        if manifest.position.step == 4:
            lost.set()
            raise asyncio.CancelledError  # Nothing of the run cleans up.
        commit(self, manifest)

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointFolders, "commit", never_for_step_4)
        crew = run.start(train, 1)
        assert lost.wait(120)
        crew.fired = True
        crew.kill()
        run.close()
    assert (steps(any_storage), len(folders(any_storage))) == ([2], 2)
    again = Run(any_storage)
    assert again.finish(train, 1)[0]["first"] == 2
    assert (steps(any_storage), len(folders(any_storage))) == ([6, 4, 2], 3)
    assert again.said("warning") == []


class Disk(FSSpecHandler):
    """A folder whose files go to /dev/full if their names contain `full_for`."""

    full_for = None

    def open_output_stream(self, path, metadata):
        stream = super().open_output_stream(path, metadata)
        if self.full_for and self.full_for in Path(path).name:
            stream.close()
            return pyarrow.OSFile("/dev/full", "w")
        return stream


@pytest.mark.parametrize("file", ["optimizer.pt", "manifest.json"])
def test_a_full_disk_costs_no_checkpoint_no_training_and_not_the_final_weights(storage, file, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYWATCH_HOME", str(tmp_path / "home"))
    disk = Disk(fsspec.filesystem("file"))
    storage = replace(storage, filesystem=PyFileSystem(disk), keep=1)
    run = Run(storage, deadlines=replace(PATIENT, last_write_s=0.1))
    fills = partial(train, epochs=4, after_epoch=lambda epoch: epoch == 1 and setattr(disk, "full_for", file))
    (result,) = run.finish(fills, 1)
    assert (steps(storage), len(folders(storage))) == ([2], 1)
    assert os.strerror(errno.ENOSPC) in run.said("warning")[0]
    (model,) = (tmp_path / "home").rglob("model.pt")
    assert str(model.parent) in run.unsaved and os.strerror(errno.ENOSPC) in run.unsaved
    assert torch.load(model, weights_only=True)["weight"].tolist() == result["weights"]

    disk.full_for = None
    shutil.copytree(model.parents[3], storage.path, dirs_exist_ok=True)
    assert Run(storage).finish(partial(train, epochs=5), 1)[0]["first"] == 8


def test_the_last_checkpoint_is_tried_again_until_storage_takes_it(storage):
    disk = Disk(fsspec.filesystem("file"))
    disk.full_for = "model.pt"
    run = Run(replace(storage, filesystem=PyFileSystem(disk)), deadlines=replace(PATIENT, last_write_s=10))
    threading.Thread(target=lambda: (wait_until(lambda: run.said("warning")[1:]), setattr(disk, "full_for", 0))).start()
    run.finish(partial(train, epochs=1), 1)
    assert (run.unsaved, steps(storage)) == (None, [2])


def test_passing_503s_are_ridden_out(bucket, monkeypatch):
    seen = Counter()

    def refuse(method, path):
        request = method, path.split("?")[0].split("/")[-1].partition(".")[2]
        seen[request] += 1
        return seen[request] == 1

    monkeypatch.setattr(bucket, "refuse", refuse)
    filesystem = bucket.filesystem(retry_strategy=AwsStandardS3RetryStrategy(1))  # so that the retries are ours
    storage = replace(folder(f"{bucket.name}/flaky"), filesystem=filesystem)
    marker = reach.leave_marker(filesystem, storage.path)
    seen.clear()
    assert reach.check_reach(filesystem, storage.path, marker) is None
    for epochs in (2, 3):
        seen.clear()
        run = Run(storage)
        assert run.finish(partial(train, epochs=epochs), 1)[0]["first"] == (4 if epochs == 3 else 0)
        assert run.said("warning") == []
    assert steps(storage) == [6, 4, 2]
    assert bucket.refused > 10


def test_unreadable_storage_is_not_taken_for_empty(bucket, monkeypatch):
    monkeypatch.setattr(files, "with_retries", lambda action: action())
    storage = replace(folder(f"{bucket.name}/locked"), filesystem=bucket.filesystem(secret_key="wrong"))
    with pytest.raises(OSError):
        Run(storage).finish(train, 1)
    assert "cannot read" in reach.check_reach(storage.filesystem, storage.path, "marker")


def test_nodes_with_no_memory_to_spare_still_rescue_and_save(storage):
    def large(me):
        torch.manual_seed(0)
        model = torch.nn.Linear(300, 300)
        optimizer = torch.optim.Adam(model.parameters())
        state = me.track(model=model, optimizer=optimizer)
        for step in state.steps(6):
            me.point("top", 0, step)
            optimizer.zero_grad()
            me.backward(model(torch.randn(300)).sum(), model)
            optimizer.step()
        return model.weight.tolist()

    run = Run(storage, room=0)
    assert run.fail(large, 2, Fault("kill_node", 1, "top", 0, 3)).step == 3
    assert run.finish(large, 2) == Run(replace(storage, path=f"{storage.path}-whole")).finish(large, 2)
    assert steps(storage)[0] == 6 and "memory" in run.said("warning")[0]


def test_a_checkpoint_comes_on_time_and_on_a_notice(tmp_path):
    def endless(me, run):
        torch.manual_seed(0)
        model = torch.nn.Linear(1, 1)
        optimizer, sums = torch.optim.SGD(model.parameters(), lr=0.1), {"rank": me.rank, "steps": 0}
        state = me.track(model=model, optimizer=optimizer, sums=sums)
        for _ in state.steps(10**9):
            optimizer.step()
            sums["steps"] += 1
            if me.mean(torch.tensor(float(bool(run.saved_steps())))):
                break

    for every_s, nudge in ((0.01, lambda snapshots: None), (300, lambda snapshots: snapshots.save_now())):
        run = Run(folder(tmp_path / str(every_s), keep=1000, every_s=every_s), step_s=0.1, budget=0)
        crew = run.start(partial(endless, run=run), 2)
        wait_until(lambda: nudge(run.snapshots) or crew.ended())  # noqa: B023
        crew.kill()
        manifest = manifests(run.storage)[-1]
        assert not manifest.position.final
        saved = pickle.loads(Path(CheckpointFolders(run.storage).path(manifest.name), "ranks.pkl").read_bytes())
        for rank in (0, 1):
            assert loads(saved["ranks"][rank][0])["sums"] == {"rank": rank, "steps": manifest.position.step}


def test_the_model_comes_out_in_plain_types_and_goes_back_in_its_own(storage):
    def awkward(me, epochs):
        inner = torch.nn.Linear(2, 2, dtype=torch.bfloat16)
        tied = torch.nn.Linear(2, 2, dtype=torch.bfloat16)
        tied.weight = inner.weight
        model = torch.nn.DataParallel(torch.nn.Sequential(torch.compile(inner, backend="eager"), tied))
        optimizer = torch.optim.SGD(model.parameters(), lr=np.float64(0.1))
        extra = {"seen": defaultdict(int), "recent": deque(maxlen=2), "path": None, "array": None, "empty": None}
        state = me.track(model=model, optimizer=optimizer, extra=extra)
        for _ in state.epochs(epochs):
            for _ in state.batches(range(2)):
                optimizer.step()
                extra["seen"]["x"] += 1
                extra["recent"].append(np.float32(state.step))
            if epochs == 1:
                extra.update(path=Path("a"), array=np.arange(3), empty=torch.empty(0, 3), big=torch.ones(2_000_000))
                extra.update(sparse=torch.eye(2).to_sparse())
        return extra

    run = Run(storage)
    run.finish(partial(awkward, epochs=1), 1)
    saved = {
        path.stem: torch.load(path, weights_only=True) for path in Path(run.snapshots.newest_checkpoint()).glob("*.pt")
    }
    assert list(saved["model"]) == ["0.weight", "0.bias", "1.weight", "1.bias"]
    assert saved["model"]["0.weight"].dtype == torch.bfloat16
    assert saved["model"]["0.weight"].data_ptr() == saved["model"]["1.weight"].data_ptr()
    assert saved["extra"]["recent"] == [0.0, 1.0]
    extra = Run(storage).finish(partial(awkward, epochs=2), 1)[0]
    assert (extra["seen"], list(extra["recent"]), extra["path"]) == ({"x": 4}, [2, 3], Path("a"))
    assert isinstance(extra["array"], np.ndarray) and extra["empty"].shape == (0, 3)
    assert extra["big"].add_(1).sum() == 4_000_000 and extra["sparse"].is_sparse


def test_format_1_still_opens(storage):
    shutil.copytree(Path(__file__).parent / "format_1", storage.path)
    run = Run(storage)
    crew = run.start(resume_format_1, 2)
    wait_until(crew.ended)
    crew.kill()
    assert run.said("note") == ["resuming from step 3"]
    for rank in (0, 1):
        assert crew.outcomes[rank] == {"weight": -5.125, "rank": rank, "seen": 4.0, "samples": [[6], [7]][rank]}


def resume_format_1(me):
    """The fixture is this function's state at step 3, after a move."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    sums, samples = {"seen": torch.zeros(())}, []
    state = me.track(model=model, optimizer=optimizer, sums=sums)
    sums.setdefault("rank", me.rank if state.step == 0 else None)
    sampler = torch.utils.data.DistributedSampler(range(8), 2, me.rank, shuffle=False)
    for epoch in state.epochs(1):
        for batch in state.batches(torch.utils.data.DataLoader(range(8), sampler=sampler)):
            me.point("top", epoch, state.batch)
            optimizer.zero_grad()
            me.backward(model.weight.sum(), model)
            with me.aside():
                optimizer.step()
            sums["seen"] += 1
            samples += batch.tolist()
    return {"weight": model.weight.item(), "rank": sums["rank"], "seen": sums["seen"].item(), "samples": samples}


def test_a_later_format_is_refused_and_left_alone(storage):
    shutil.copytree(Path(__file__).parent / "format_1", storage.path)
    (path,) = Path(storage.path).rglob("manifest.json")
    path.write_text(json.dumps({"format": 3}))
    with pytest.raises(ValueError, match="Upgrade raywatch"):
        Run(storage).finish(train, 1)
    assert path.exists()


def test_damage_to_a_reported_checkpoint_is_found(any_storage):
    filesystem, run_path = any_storage.filesystem, any_storage.path
    path = f"{run_path}/checkpoint_1"
    damage = partial(reported.find_damage, filesystem, run_path, path)
    assert damage() == "it has no files"
    files.write(filesystem, f"{path}/model.pt", b"12345")
    files.write(filesystem, f"{path}/rank 1/état.gz", b"1")
    assert damage() is None
    reported.record_sizes(filesystem, run_path, path)
    assert files.sizes(filesystem, path) == {"model.pt": 5, "rank 1/état.gz": 1}
    files.write(filesystem, f"{path}/.metadata.json", b"{}")
    assert damage() is None
    filesystem.delete_file(f"{path}/rank 1/état.gz")
    assert damage() == "rank 1/état.gz is missing"
    files.write(filesystem, f"{path}/rank 1/état.gz", b"")
    assert damage() == "rank 1/état.gz has 0 bytes instead of 1"


def test_a_node_that_sees_other_storage_is_told_the_fix(any_storage):
    filesystem, path = any_storage.filesystem, any_storage.path
    marker = reach.leave_marker(filesystem, path)
    assert reach.check_reach(filesystem, path, marker) is None
    problem = reach.check_reach(filesystem, f"{path}-of-another-node", marker, patience_s=0)
    assert "is not shared" in problem and "storage_path" in problem


def test_a_node_that_cannot_write_is_told_so(storage):
    marker = reach.leave_marker(storage.filesystem, storage.path)
    disk = Disk(fsspec.filesystem("file"))
    disk.full_for = marker
    assert "cannot write" in reach.check_reach(PyFileSystem(disk), storage.path, marker)


@pytest.mark.slow
def test_imports_stay_light():
    code = (
        "import sys, raywatch.checkpoint.reach, raywatch.checkpoint.reported; assert 'torch' not in sys.modules;"
        "import raywatch.worker.track, raywatch.supervisor.snapshots.coordinator; assert 'ray' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
