"""The stores write checkpoint files from shards, and read them back into shards."""

import hashlib
import pickle
import shutil
import subprocess
import sys
import threading
import tracemalloc
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import fsspec
import pytest
import torch
from pyarrow.fs import FSSpecHandler, PyFileSystem

from raywatch.checkpoint.folders import CheckpointFolders, Damaged
from raywatch.checkpoint.snapshot import LoaderState, Older, Own
from raywatch.messages.stores import StoreLost
from raywatch.node.left import LeftFiles
from raywatch.store import transfer
from tests.store.rig import Rank, assert_same, names, network, run


def odd_values():
    tied = torch.randn(3)
    return {
        "tied": [tied, tied],
        "new dtypes": (torch.randn(2, 3).to(torch.float8_e4m3fn), torch.tensor([7], dtype=torch.uint16)),
        "empty": torch.empty(0, 3),
        "counts": Counter(a=torch.tensor(2)),
        "sparse": torch.eye(3).to_sparse(),
        "large": torch.randn(1100, 1000).t(),
        1: [None, 2.5, 1 << 70, b"bytes", torch.float16, torch.Size([2]), {}, ()],
    }


@pytest.mark.parametrize("mmap", [False, True])
def test_plain_torch_opens_files_from_the_shards_of_two_nodes(nodes, monkeypatch, mmap):
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 100_001)
    torch.manual_seed(0)
    odd = odd_values()
    first, second = (Rank(nodes, node, {**network(), "odd": odd}).train() for node in "ab")
    snapshot = first.snapshot(parts=(0,), count=2)
    second.stage((1,), 2)
    folder, manifest = nodes.write("b", snapshot)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(pickle|deprecated)")
        saved = {name: torch.load(folder / f"{name}.pt", weights_only=True, mmap=mmap) for name in snapshot.objects}
    assert_same(saved["model"], first.state()["model"])
    assert_same(saved["optimizer"]["state"], first.state()["optimizer"])
    assert saved["optimizer"]["param_groups"] == first.objects["optimizer"].state_dict()["param_groups"]
    assert repr(saved["odd"]) == repr(odd) and saved["odd"]["large"].equal(odd["large"])
    assert saved["odd"]["tied"][0].data_ptr() == saved["odd"]["tied"][1].data_ptr()
    assert not any(tensor.data_ptr() % 64 for tensor in saved["model"].values())
    for file, about in manifest.files.items():
        content = (folder / file).read_bytes()
        assert about == {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}

    loaded = nodes.load("c", folder, manifest)
    new = Rank(nodes, "c", {**network(seed=1), "odd": {}}).restore(loaded)
    assert repr(new.state()) == repr(first.state()) and new.objects["odd"]["large"].stride() == (1, 1000)


def test_ranks_pkl_has_the_released_keys(nodes):
    rank, large = Rank(nodes, "a"), bytes(range(256)) * 20_000
    shard = Rank(nodes, "b").stager.keep_large("large", large)
    ranks = {
        0: Own(b"zero", {"seed": 1}, LoaderState(1, 2, b"loader")),
        1: Own(b"one", {}, None, {"sums['a']": shard, "sums['b']": None}, Older(3, b"peer")),
    }
    snapshot = replace(rank.snapshot(), ranks=ranks)
    folder, manifest = nodes.write("a", snapshot)
    content = (folder / "ranks.pkl").read_bytes()
    saved = pickle.loads(content)
    assert isinstance(saved.pop("exact"), bytes) and b"raywatch.checkpoint" not in content
    assert saved == {
        "common": snapshot.common,
        "ranks": {0: (b"zero", {"seed": 1}, (1, 2, b"loader")), 1: (b"one", {}, None)},
        "large": {1: {"sums['a']": large, "sums['b']": None}},
        "older": {1: (3, b"peer")},
    }
    loaded = nodes.load("c", folder, manifest)
    assert loaded.ranks[0] == ranks[0] and nodes.holdings("c") == names(loaded.shards)
    assert (nodes.write("a", loaded, "again")[0] / "ranks.pkl").read_bytes() == content


@pytest.mark.parametrize("fixture", ["format_1", "format_1_varied"])
def test_a_released_checkpoint_is_loaded_and_written_again(nodes, fixture):
    shutil.copytree(Path(__file__).parents[1] / "state" / fixture, nodes.storage.path)
    folders = CheckpointFolders(nodes.storage)
    (manifest,) = folders.manifests(pytest.fail)
    old = Path(folders.path(manifest.name))
    new, written = nodes.write("b", nodes.load("a", old, manifest))
    assert written.files.keys() == manifest.files.keys()
    for file in old.glob("*.pt"):
        assert repr(torch.load(new / file.name, weights_only=True)) == repr(torch.load(file, weights_only=True))
    before, after = (pickle.loads((folder / "ranks.pkl").read_bytes()) for folder in (old, new))
    assert {key: after[key] for key in before} == before


@pytest.mark.parametrize(
    ("file", "harm", "why"),
    [
        ("optimizer.pt", lambda content: content[:-1], "does not match its hash"),
        ("optimizer.pt", lambda content: content + b"x", "does not match its hash"),
        ("ranks.pkl", lambda content: b"x" + content[1:], "does not match its hash"),
        ("ranks.pkl", None, "is missing"),
    ],
)
def test_a_damaged_checkpoint_leaves_no_shard(nodes, file, harm, why):
    folder, manifest = nodes.write("a", Rank(nodes, "a").train().snapshot())
    path = folder / file
    path.write_bytes(harm(path.read_bytes())) if harm else path.unlink()
    with pytest.raises(Damaged, match=f"{file} {why}"):
        nodes.load("b", folder, manifest)
    assert not nodes.holdings("b")


def test_a_write_takes_little_memory(nodes, monkeypatch):
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 1 << 20)
    snapshot = Rank(nodes, "a", network(1500)).snapshot()
    tracemalloc.start()
    try:
        _, manifest = nodes.write("b", snapshot)
        assert tracemalloc.get_traced_memory()[1] < 2e6 < manifest.size / 8 and not nodes["b"].memory_bytes()
    finally:
        tracemalloc.stop()


class Slow(FSSpecHandler):
    """Its first file waits to be let through, and then fails."""

    def __init__(self):
        super().__init__(fsspec.filesystem("file"))
        self.opened, self.go = threading.Event(), threading.Event()

    def open_output_stream(self, path, metadata):
        if not self.opened.is_set():
            self.opened.set()
            self.go.wait()
            raise OSError("503")
        return super().open_output_stream(path, metadata)


@pytest.mark.parametrize("dies", [False, True])
def test_a_slow_write_holds_up_nothing_and_outlasts_a_drop(nodes, dies):
    rank, disk = Rank(nodes, "a").train(), Slow()
    snapshot, expected = rank.snapshot(), rank.state()["model"]["0.weight"].clone()
    storage = replace(nodes.storage, filesystem=PyFileSystem(disk))
    with ThreadPoolExecutor() as threads:
        written = threads.submit(run, nodes["a"].write(snapshot, {}, storage, str(nodes.path), "model.pt"))
        try:
            assert disk.opened.wait(60)
            nodes["a"].drop(names(snapshot.shards))
            assert not nodes.holdings("a") and rank.train().stage().held and rank.train().stage().held
            if dies:
                nodes.kill("a")
                assert isinstance(written.exception(60), StoreLost)
                return
        finally:
            disk.go.set()
        written.result()
    assert torch.load(nodes.path / "model.pt", weights_only=True)["0.weight"].equal(expected)


def test_a_write_says_which_shard_is_lost(nodes):
    snapshot = Rank(nodes, "a").snapshot(parts=(0,), count=2)
    with pytest.raises(OSError, match=f"no node could give the shard {snapshot.parts[1].name}"):
        nodes.write("a", snapshot)


def test_large_values_that_a_dead_rank_left_become_shards(nodes):
    files, key = LeftFiles(nodes.folder("a")), (4, 0, True, False)
    large = {"kept": files.keep_large(b"values" * 1_000_000), "lost": files.keep_large(b"gone")}
    files.write("slot", key, Own(b"state", {}, None), large)
    large["lost"].path.unlink()
    assert run(nodes["a"].read_left(files._pid, (3, 0, True, False))) is None
    found, own = run(nodes["a"].read_left(files._pid, key))
    assert (found, own.state, own.large["lost"]) == (key, b"state", None)
    assert nodes["a"].read_chunk(own.large["kept"].name, 0, 1 << 30, "test").result() == [b"values" * 1_000_000]


@pytest.mark.slow
def test_the_store_imports_neither_torch_nor_ray_train():
    code = (
        "import sys, raywatch.store.shard_store; assert not {'ray', 'torch'} & set(sys.modules);"
        "import raywatch.store.actor; assert not {'ray.train', 'torch'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
