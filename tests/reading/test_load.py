"""`raywatch.load`, and what it shares with the commands: finding a checkpoint, and refusing a damaged one."""

import json
import os
import pickle
import shutil
import uuid
from pathlib import Path

import pyarrow.fs as pafs
import pytest
import torch
from ray.train import Checkpoint, Result
from torch import nn

import raywatch
from raywatch.checkpoint.folders import CheckpointFolders
from raywatch.checkpoint.reading import catalog, entries
from tests.journal.simulated import SimulatedRun
from tests.reading.written import CUTS, assert_same, edit_metadata, varied, write
from tests.state.run import Run
from tests.ui.test_status_and_logs import raywatch as command

both = pytest.mark.parametrize("sharded", [False, True], ids=["whole", "sharded"])


def weights(value):
    return {"w": torch.full((4, 4), float(value))}


def loaded(*arguments):
    return raywatch.load(*arguments)["model"]["w"][0, 0].item()


def refused(run, words, out):
    with pytest.raises(ValueError, match=words):
        raywatch.load(run)
    assert words in command("export", run, out / "new" / "model", code=1)
    assert not (out / "new").exists() and not list(out.glob(".raywatch*"))


def test_what_a_run_tracked_comes_back_and_ties_hold(storage):
    def train(me):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        model[1].weight = model[0].weight
        loose = nn.Parameter(torch.ones(()))
        optimizer = torch.optim.AdamW([*model.parameters(), loose])
        state = me.track(model=model, optimizer=optimizer, sums={"sparse": torch.eye(2).to_sparse()})
        for _ in state.steps(3):
            optimizer.zero_grad()
            (model(torch.ones(3)).sum() * loose).backward()
            optimizer.step()
        return model.state_dict(), optimizer.state_dict()

    [(model, optimizer)] = Run(storage).finish(train, 1)
    found = raywatch.load(storage.path)
    assert list(Path(storage.path).rglob("raywatch-leftovers.pt"))
    assert torch.equal(found.pop("sums")["sparse"].to_dense(), torch.eye(2))
    assert_same(found, {"model": model, "optimizer": optimizer})
    assert list(raywatch.load(storage.path, names="model")) == ["model"]


@pytest.mark.parametrize("fixture", ["format_1", "format_1_varied"])
def test_checkpoints_of_a_release(fixture):
    run = Path(__file__).parents[1] / "state" / fixture
    assert_same(raywatch.load(run), {path.stem: torch.load(path, weights_only=True) for path in run.rglob("*.pt")})


@pytest.mark.parametrize("block_bytes", [16, 100, 1 << 20])
def test_chunks_of_any_shape_make_the_whole_tensor(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(entries, "BLOCK_BYTES", block_bytes)
    state = varied() | {"wide": torch.randn(3, dtype=torch.complex128), "extra": {"list": [1, torch.ones(2)], "a": ()}}
    write(tmp_path, 1, True, CUTS, model=state)
    assert_same(raywatch.load(tmp_path), {"model": state})


@pytest.mark.parametrize("steps", [0, 1])
def test_a_plain_optimizer_takes_a_sharded_one(tmp_path, steps):
    model = nn.Linear(2, 2)
    optimizer, other = (torch.optim.Adam([{"params": p} for p in model.parameters()], lr=lr) for lr in (0.1, 0.5))
    model(torch.ones(2)).sum().backward()
    for _ in range(steps):
        optimizer.step()
    write(tmp_path, 1, True, optimizer=optimizer.state_dict())
    other.load_state_dict(raywatch.load(tmp_path)["optimizer"])
    assert_same(other.state_dict(), optimizer.state_dict())


def test_each_ranks_own_entries(tmp_path):
    ranks = {rank: {"expert": torch.full((2,), rank), "alike": torch.ones(2)} for rank in range(2)}
    flat = {rank: {"state": {0: {"sum": torch.full((2,), rank)}}, "param_groups": [{"lr": 1}]} for rank in range(2)}
    write(tmp_path, 1, True, model={"ranks": ranks, "gate": torch.ones(1)}, optimizer={"ranks": flat})
    model = {"ranks": ranks, "gate": torch.ones(1), "alike": torch.ones(2)}
    assert_same(raywatch.load(tmp_path), {"model": model, "optimizer": {"ranks": flat, "param_groups": [{"lr": 1}]}})


def test_every_way_to_name_a_run_or_a_checkpoint(tmp_path, monkeypatch):
    run = tmp_path / "runs" / "job"
    SimulatedRun(run).end()
    first, last = write(run, 10, model=weights(1)), write(run, 20, model=weights(2))
    copy = shutil.copytree(first, tmp_path / "best")
    monkeypatch.chdir(tmp_path)
    inside = pafs.SubTreeFileSystem(str(tmp_path), pafs.LocalFileSystem())
    reported = Result({}, Checkpoint(tmp_path / "checkpoint_0"), None, "runs/job", _storage_filesystem=inside)
    for name in ("job", run, "runs/job/", run.as_uri(), run / "raywatch", last.parent, reported):
        assert (loaded(name), loaded(name, 10)) == (2, 1)
    for name in (first, copy, "best", Checkpoint(first)):
        assert (loaded(name), loaded(name, 10)) == (1, 1)
    result = Result({}, Checkpoint(first), None, str(run))
    assert (loaded(result), loaded(result, 20)) == (1, 2)


def test_what_is_not_there(tmp_path):
    path = write(tmp_path / "run", 10, model=weights(1))
    write(tmp_path / "run", 20, model=weights(2))
    for arguments, error, words in (
        ((tmp_path / "run", 15), FileNotFoundError, "no checkpoint of step 15. Its steps: 10, 20"),
        ((path, 20), FileNotFoundError, "Its steps: 10"),
        ((tmp_path,), FileNotFoundError, "no raywatch checkpoint"),
        ((tmp_path / "typo",), FileNotFoundError, "no directory"),
        (("typo",), FileNotFoundError, "No run named 'typo'"),
        ((path / "model.pt",), NotADirectoryError, "is a file"),
        (("odd://me:secret@place/run",), OSError, r"^(?!.*secret)Could not open"),
        ((None,), TypeError, "Give a run's name"),
        ((path, "10"), TypeError, "whole number"),
    ):
        with pytest.raises(error, match=words):
            raywatch.load(*arguments)
    with pytest.raises(ValueError, match=r"has no 'net'\. It has model"):
        raywatch.load(path, names=["net"])


def test_the_newest_is_the_last_written_and_never_an_unfinished_one(storage):
    for serial, step in enumerate((10, 30, 10, 20), 1):
        write(storage.path, step, serial=serial, model=weights(serial))
    CheckpointFolders(storage).begin(40, "abcdef")
    assert (loaded(storage.path), loaded(storage.path, 10)) == (4, 3)


def flip(path):
    data = bytearray(path.read_bytes())
    data[data.index(torch.tensor(2.0).numpy().tobytes())] ^= 1
    path.write_bytes(data)


@both
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda values, _: flip(values), "does not match its hash"),
        (lambda values, _: os.truncate(values, 10), "has 10 bytes instead of"),
        (lambda values, _: values.unlink(), "is missing"),
        (lambda _, manifest: manifest.unlink(), "manifest.json is missing"),
        (lambda _, manifest: manifest.write_text("{"), "manifest.json is unreadable"),
        (lambda _, manifest: manifest.write_text(json.dumps({"format": 99})), "upgrade raywatch"),
    ],
)
def test_older_weights_never_stand_in_for_damaged_ones(tmp_path, sharded, damage, words):
    write(tmp_path, 10, sharded, model=weights(1))
    path = write(tmp_path, 20, sharded, model=weights(2))
    damage(max([*path.rglob("*.distcp"), *path.glob("*.pt")], key=os.path.getsize), path / "manifest.json")
    refused(tmp_path, words, tmp_path)
    refused(tmp_path, "Choose another step: 10", tmp_path)
    assert loaded(tmp_path, 10) == 1
    write(tmp_path, 30, sharded, model=weights(3))
    assert loaded(tmp_path) == 3


def chunks(metadata):
    return metadata.state_dict_metadata["w"].chunks


def overlap(metadata):
    """As many values as the tensor has, but some twice."""
    chunks(metadata)[0].sizes, chunks(metadata)[1].sizes = torch.Size([4, 2]), torch.Size([4, 2])


def swap(metadata):
    one, other = (index for index in metadata.storage_data if index.fqn == "w")
    metadata.storage_data[one] = metadata.storage_data[other]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda metadata: chunks(metadata).pop(), "do not make up the whole tensor"),
        (lambda metadata: metadata.storage_data.popitem(), "do not make up the whole tensor"),
        (overlap, "do not make up the whole tensor"),
        (swap, "not the tensor that the metadata describes"),
        (lambda metadata: [setattr(i, "relative_path", "../x") for i in metadata.storage_data.values()], "not in its"),
    ],
)
def test_a_missing_chunk_is_an_error_though_all_hashes_match(tmp_path, change, words):
    write(
        tmp_path, 1, True, {"w": ([], [1])}, edit=lambda path: edit_metadata(path / "model", change), model=weights(1)
    )
    refused(tmp_path, words, tmp_path)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@both
def test_no_code_that_a_checkpoint_names_is_run(tmp_path, sharded):
    call = MakesAFolder(tmp_path / "ran")
    write(tmp_path, 1, sharded, model={**weights(1), "call": call})
    with pytest.raises(ValueError, match="holds more than tensors and plain values"):
        raywatch.load(tmp_path)
    assert "Left out what is no tensor: call" in command("export", tmp_path, tmp_path / "out")
    write(tmp_path, 2, True, edit=lambda path: (path / "model/.metadata").write_bytes(pickle.dumps(call)), model={})
    refused(tmp_path, "the metadata of model is unreadable", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("prunes", [1, 99])
def test_a_run_that_prunes_the_checkpoint_being_read(storage, monkeypatch, prunes):
    folders, opened, steps = CheckpointFolders(storage), catalog.StoredCheckpoint.open, [1]
    write(storage.path, 1, model=weights(1), other=weights(1))

    def prune_first(self, file, *rest):
        if file == "other.pt" and len(steps) <= prunes:
            steps.append(step := steps[-1] + 1)
            write(storage.path, step, model=weights(step), other=weights(step))
            folders.prune([self.manifest])
        return opened(self, file, *rest)

    monkeypatch.setattr(catalog.StoredCheckpoint, "open", prune_first)
    if prunes == 1:
        assert_same(raywatch.load(storage.path), {"model": weights(2), "other": weights(2)})
    else:
        with pytest.raises(OSError, match="faster than they can be read"):
            raywatch.load(storage.path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bucket", "google_bucket", "azure_container"])
def test_a_run_in_a_bucket(request, tmp_path, kind):
    uri = request.getfixturevalue(kind).uri(f"{uuid.uuid4().hex}/run")
    filesystem, path = pafs.FileSystem.from_uri(uri)
    write(tmp_path / "run", 1, model=varied())
    write(tmp_path / "run", 2, True, CUTS, model=varied())
    for file in filter(Path.is_file, (tmp_path / "run").rglob("*")):
        with filesystem.open_output_stream(f"{path}/{file.relative_to(tmp_path / 'run')}") as stream:
            stream.write(file.read_bytes())
    listed = json.loads(command("checkpoints", uri, "--json"))
    assert [(row["step"], row["problem"]) for row in listed] == [(1, None), (2, None)]
    assert all(row["time"] and "?" not in row["path"] and "@" not in row["path"] for row in listed)
    for step in (1, 2):
        assert_same(raywatch.load(uri, step), {"model": varied()})
        for out, run in enumerate((uri, tmp_path / "run")):
            command("export", run, tmp_path / f"{out}.safetensors", "--step", step, "--force")
        assert (tmp_path / "0.safetensors").read_bytes() == (tmp_path / "1.safetensors").read_bytes()
