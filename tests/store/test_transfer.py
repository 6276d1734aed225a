"""Stores fetch shards from each other."""

import json
import random
import sys
from concurrent.futures import Future
from pathlib import Path

import pytest

from raywatch.store import transfer
from tests.store.rig import Rank, run

DATA = random.Random(0).randbytes(5_000_000)


class Through:
    """A way to a store, on which something happens at the third chunk."""

    def __init__(self, store, happen):
        self.store, self.happen, self.asked, self.end_read = store, happen, [], store.end_read

    def read_chunk(self, name, offset, size, reader):
        self.asked.append(offset)
        return (len(self.asked) >= 3 and self.happen()) or self.store.read_chunk(name, offset, size, reader)


@pytest.fixture
def shard(nodes, monkeypatch):
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 500_000)
    monkeypatch.setattr(transfer, "SILENT_S", 0.02)
    return [Rank(nodes, node).stager.keep_large("shard", DATA) for node in "ab"][0]  # noqa: RUF015


def content(store):
    return bytes(store.read_chunk("shard", 0, len(DATA), "test").result()[0])


def test_a_source_that_falls_silent_is_left_for_the_next(nodes, shard):
    nodes.peers.update(a=Through(nodes["a"], Future), b=Through(nodes["b"], lambda: None))
    assert run(nodes["c"].fetch({shard: ["gone", "a", "b"]}, False)) == {"shard"} and content(nodes["c"]) == DATA
    assert nodes.peers["b"].asked[0] == 1_000_000
    nodes["c"].drop(["shard"])
    asked = len(nodes.peers["a"].asked)
    assert run(nodes["c"].fetch({shard: ["a", "b"]}, False)) and len(nodes.peers["a"].asked) == asked


def test_a_fetch_ends_when_its_only_source_is_silent(nodes, shard):
    nodes.peers["a"] = Through(nodes["a"], Future)
    assert not run(nodes["c"].fetch({shard: ["a"]}, False)) and nodes.peers["a"].asked.count(1_000_000) == 3


def test_a_transfer_outlasts_a_drop_at_its_source(nodes, shard):
    rank = Rank(nodes, "a")

    def replace_it():
        nodes["a"].drop(["shard"])
        rank.stager.keep_large("other", bytes(len(DATA)))

    nodes.peers["a"] = Through(nodes["a"], replace_it)
    assert run(nodes["c"].fetch({shard: ["a"]}, False)) and content(nodes["c"]) == DATA
    assert nodes.holdings("a") == {"other"} and len(nodes["a"]._pool._taken) == 1


def test_a_shard_that_is_dropped_on_its_way_does_not_stay(nodes, shard):
    nodes.peers["a"] = Through(nodes["a"], lambda: nodes["c"].drop(["shard"]))
    assert not run(nodes["c"].fetch({shard: ["a"]}, True)) and not nodes["c"]._pool._taken


def test_stores_on_a_real_cluster(cluster):
    driver = Path(__file__).with_name("driver.py")
    done = cluster.head.run([sys.executable, str(driver), str(cluster.shared)])
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == {
        "fetched past a stopped store": True,
        "written from another node": True,
        "damage": "ranks.pkl is missing",
        "an argument that cannot be unpickled": "OSError",
        "after a kill": ["StoreLost", "StoreLost", []],
        "after an end": "StoreLost",
        "warnings": ["memory_mirror"],
        "left by a dead owner": [],
    }
