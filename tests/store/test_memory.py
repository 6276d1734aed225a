"""The store takes only memory that the node can spare, and gives back what it does not need."""

import errno
import os
import subprocess
import sys
import time

import pytest

from raywatch.node.pages import buffer_size
from raywatch.store import pool
from raywatch.store.actor import MALLOC_SETTINGS
from raywatch.store.memory import free_memory
from tests.store.rig import Rank, assert_same, names, network, run, until

MB, GB = 1 << 20, 1 << 30


@pytest.fixture(autouse=True)
def quick_looks(monkeypatch):
    monkeypatch.setattr(pool, "SPARE_S", 0.05)
    monkeypatch.setattr(pool, "_LOOK_S", 0.01)


@pytest.fixture
def rank(nodes):
    return Rank(nodes, "a", network(512)).train()


@pytest.fixture
def share(rank):
    return buffer_size(*rank.stage(parts=()).sizes)


def test_mirrors_are_given_up_first(nodes, rank, share):
    theirs = {Rank(nodes, "b").stager.keep_large("theirs", bytes(share)): ["b"]}
    nodes.limits["a"] = 2 * share + MB
    rank.routine()
    for _ in range(2):
        assert not run(nodes["a"].fetch(theirs, True))
    assert rank.train().routine().held and nodes.warnings == [("a", "memory_mirror")]
    nodes.limits["a"] += share
    assert run(nodes["a"].fetch(theirs, True)) == {"theirs"}


def test_then_the_second_buffer(nodes, rank, share):
    nodes.limits["a"] = share + MB
    first = rank.routine()
    until(lambda: nodes.warnings)
    assert not rank.train().stage(needed=False).held
    nodes["a"].drop(names(first.held))
    assert rank.routine().held
    assert (nodes.warnings, nodes["a"].memory_bytes()) == ([("a", "memory_second")], share)


def test_at_last_the_disk_serves_for_checkpoints_and_restores(nodes, rank):
    nodes.limits.update(a=0, b=0, c=0)
    assert not rank.stage(needed=False).held
    rank.stage()
    snapshot = rank.train().snapshot()
    nodes.fetch("b", snapshot)
    loaded = nodes.load("c", *nodes.write("a", snapshot))
    for node, each in (("b", snapshot), ("c", loaded)):
        assert_same(Rank(nodes, node, network(512)).restore(each).state(), rank.state())
    for node in "abc":
        assert (nodes.warnings.count((node, "memory_disk")), nodes[node].memory_bytes()) == (1, 0)
        assert os.listdir(nodes.folder(node)) == ["store.socket"]


def test_a_full_disk_too_is_an_error_and_no_crash(nodes, rank, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    nodes.limits["a"] = 0
    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(OSError, match=r"no room for [\d,]+ bytes in memory or on disk"):
        rank.stage()
    del nodes.limits["a"]
    assert rank.stage().held


def test_free_buffers_go_when_training_needs_the_memory(nodes, rank, share):
    held = rank.routine()
    until(lambda: len(rank.stager._store._mapper.buffers) == 2)
    nodes.limits["a"] = MB
    until(lambda: nodes["a"].memory_bytes() == share and len(rank.stager._store._mapper.buffers) == 1)
    assert nodes.holdings("a") == names(held.held)


def test_what_is_beyond_twice_the_share_is_given_back(nodes, rank, share):
    staged = [rank.train().stage() for _ in range(4)]
    assert nodes["a"].memory_bytes() == 4 * share
    run(nodes["a"].keep_only(names(staged[-1].held)))
    until(lambda: nodes["a"].memory_bytes() == 2 * share)
    smaller = Rank(nodes, "a", network(512), attempt="second").train().routine(count=4)
    nodes["a"].drop(names(staged[-1].held))
    until(lambda: nodes["a"].memory_bytes() == 2 * buffer_size(smaller.sizes[0]))


def test_mirrors_take_turns_with_two_buffers_for_as_long_as_there_is_room(nodes):
    size, stager, store = 8 * MB, Rank(nodes, "b").stager, nodes["a"]

    def mirror(name, *replaced):
        assert run(store.fetch({stager.keep_large(name, bytes(size)): ["b"]}, True)) == {name}
        store.drop(replaced)

    mirror("first")
    mirror("second", "first")
    mirror("third")
    mirror("fourth", "second", "third")
    until(lambda: store.memory_bytes() == 2 * size)
    time.sleep(4 * pool.SPARE_S)
    assert store.memory_bytes() == 2 * size
    nodes.limits["a"] = MB
    until(lambda: store.memory_bytes() == size)


def test_a_spare_node_has_memory_ready_for_what_is_to_come(nodes, rank, share):
    snapshot, store = rank.snapshot(), nodes["b"]
    run(store.prepare([shard.size for shard in snapshot.parts]))
    (buffer,) = until(lambda: [each for each in store._pool._free if each.ready])
    assert 512 * os.fstat(buffer.descriptor).st_blocks >= share
    nodes.fetch("b", snapshot)
    assert store._pool._taken == {buffer}
    run(store.prepare([5 * MB]))
    until(lambda: store.memory_bytes() == share + 5 * MB)
    run(store.prepare([]))
    until(lambda: store.memory_bytes() == share)


V1 = {"memory.limit_in_bytes": 10 * GB, "memory.usage_in_bytes": 8 * GB, "memory.stat": f"total_inactive_file {GB}"}
V2 = {"memory.max": 10 * GB, "memory.current": 8 * GB, "memory.stat": f"shmem {GB}\ninactive_file {GB}"}


@pytest.mark.parametrize(
    ("groups", "folders", "free"),
    [
        ("0::/", {"": {"memory.max": "max"}}, 40 * GB),
        ("0::/pod/job", {"pod": V2, "pod/job": {"memory.max": "max"}}, 2 * GB),
        ("0::/", {"": {**V2, "memory.high": 5 * GB}}, -2.5 * GB),
        ("4:memory:/docker/abc\n3:cpu:/other\n0::/", {"memory": V1}, 2 * GB),
        ("4:memory:/job", {"memory/job": {**V1, "memory.limit_in_bytes": 1 << 62}}, 40 * GB),
    ],
    ids=["no limit", "v2, on a parent", "v2, throttled", "v1, in a container", "v1, no limit"],
)
def test_the_narrowest_limit_counts(tmp_path, groups, folders, free):
    contents = {"proc/meminfo": f"MemTotal: {100 * MB} kB\nMemAvailable: {50 * MB} kB", "proc/self/cgroup": groups}
    for folder, files in folders.items():
        contents |= {f"sys/fs/cgroup/{folder}/{name}": content for name, content in files.items()}
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert free_memory(tmp_path) == free


def test_a_transfers_chunks_take_no_new_pages_once_the_first_have_passed():
    code = """
import resource
from concurrent.futures import ThreadPoolExecutor
from raywatch.store.transfer import AHEAD, CHUNK_BYTES

def new_pages():
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    chunks = [b"x" * CHUNK_BYTES for _ in range(2 * AHEAD)]
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

with ThreadPoolExecutor(1) as thread:
    print(*(thread.submit(new_pages).result() for _ in range(4)))
"""
    first, *later = map(
        int, subprocess.check_output([sys.executable, "-c", code], env=os.environ | MALLOC_SETTINGS).split()
    )
    assert max(later) < first / 20
