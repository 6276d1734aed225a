"""A rank's state goes into its node's store, and comes out of it."""

import copy
import gc
import os
import stat
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch import nn

from raywatch.messages.link import KnownFault
from raywatch.node import store_client
from raywatch.worker import restore, staging
from raywatch.worker.objects.group import NotFinite, Spoilt
from tests.store.rig import Rank, assert_same, names, network, run, until


def test_parts_from_two_nodes_make_one_state(nodes):
    first, second = Rank(nodes, "a").train(), Rank(nodes, "b", rank=1).train()
    one, other = first.stage((0,), 2), second.stage((1,), 2)
    assert other.snapshot is None and set(one.snapshot.shards) == {*one.held, *other.held}
    assert one.sizes == other.sizes and max(one.sizes) < 1.05 * min(one.sizes)
    nodes.fetch("c", one.snapshot)
    new = Rank(nodes, "c", network(seed=1)).restore(one.snapshot)
    assert_same(new.train().state(), first.train().state())


@pytest.mark.parametrize("where", ["model", "optimizer"])
def test_ranks_that_have_drifted_share_no_part(nodes, where):
    first, second = Rank(nodes, "a").train(), Rank(nodes, "b", rank=1).train()
    assert first.stage((0, 1), 2).held == second.stage((0, 1), 2).held
    state = second.state()[where]
    (state["2.bias"] if where == "model" else state[5]["exp_avg"]).add_(1e-3)
    assert not set(first.stage((0, 1), 2).snapshot.parts) & set(second.stage((0, 1), 2).held)


def test_a_copy_made_alone_has_names_of_its_own(nodes):
    rank = Rank(nodes, "a").train()
    assert not set(rank.stage().held) & set(rank.stage(alone=True).held)


def test_routine_snapshots_take_turns_with_two_buffers(nodes):
    rank = Rank(nodes, "a").train()
    skipped = rank.stage(needed=False)
    assert (skipped.held, skipped.snapshot, skipped.pause_s) == ((), None, 0) and skipped.sizes[0] > 1 << 20
    older, newer = rank.routine(), rank.train().routine()
    expected = copy.deepcopy(rank.state())
    assert older.pause_s > 0 and rank.train().stage(needed=False).held == ()
    for _ in range(3):
        nodes["a"].drop(names(older.held))
        older = rank.train().stage(needed=False)
        assert older.held
    assert nodes["a"].memory_bytes() <= 2 * (skipped.sizes[0] + (64 << 10))
    assert_same(Rank(nodes, "a").restore(newer.snapshot).state(), expected)


def test_a_new_attempt_snapshots_beside_what_it_started_from(nodes):
    rank = Rank(nodes, "a").train()
    rank.routine(), rank.train().routine()
    assert Rank(nodes, "a", attempt="second").train().routine().held


def test_settings_and_structure_that_change_reach_the_next_snapshot(nodes):
    rank = Rank(nodes, "a").train()
    optimizer = rank.objects["optimizer"]
    state = optimizer.state[rank.objects["model"][0].bias]
    changes = [
        lambda: optimizer.param_groups[0].update(lr=0.5),
        lambda: state.update(count=1),
        lambda: state.update(count=1.0),
        lambda: state.update(extra=torch.ones(3, 2)),
        lambda: state.update(extra=torch.ones(2, 3).t()),
        lambda: state.update(tied=state["extra"]),
        lambda: state.update(tied=state["extra"].clone()),
    ]
    for change in changes:
        rank.train().stage()
        change()
        new = Rank(nodes, "a").restore(rank.snapshot())
        restored = new.objects["optimizer"].state[new.objects["model"][0].bias]
        assert repr(new.objects["optimizer"].state_dict()) == repr(optimizer.state_dict())
        if "extra" in state:
            assert restored["extra"].stride() == state["extra"].stride()
            assert (restored.get("tied") is restored["extra"]) == (state.get("tied") is state["extra"])


@pytest.mark.parametrize("write", [lambda p: p.detach().add_(1), lambda p: p.data.add_(1)])
def test_weights_written_since_the_boundary_are_refused(nodes, write):
    rank = Rank(nodes, "a").train()
    capture = rank.capture()
    write(rank.objects["model"][2].weight)
    with pytest.raises(Spoilt, match="outside an optimizer's step"):
        rank.stage(capture=capture)
    assert not nodes.holdings("a") and rank.stage().held


def test_a_copy_made_in_inference_mode_can_be_written_over_outside_it(nodes):
    rank = Rank(nodes, "a").train()
    for _ in range(2):
        with torch.inference_mode():
            first = rank.routine()
        nodes["a"].drop(names(first.held))
    held = [rank.train().routine(), rank.train().routine()]
    assert_same(Rank(nodes, "a").restore(held[1].snapshot).state(), rank.state())


def test_snapshots_of_a_sparse_tensor_leave_nothing_in_the_worker(nodes):
    rank = Rank(nodes, "a", {**network(), "sums": {"sparse": torch.eye(3).to_sparse()}})
    Rank(nodes, "a", {**network(), "sums": {}}).restore(rank.snapshot())
    rank.train().stage()
    # Newer versions of torch have one such list for each thread.
    held = getattr(torch._utils, "_get_sparse_tensors_to_validate", lambda: torch._utils._sparse_tensors_to_validate)
    assert not held()


def test_the_copy_is_what_must_be_finite(nodes):
    rank = Rank(nodes, "a").train()
    moment = rank.state()["optimizer"][4]["exp_avg"]
    moment.fill_(3e38)  # whose sum is not finite
    good = rank.stage()
    moment[17, 3] = float("nan")
    rank.stager.require_finite(good)
    rank.step += 1
    bad = rank.stage()
    for staged in (bad, rank.stage()):
        with pytest.raises(NotFinite, match=r"optimizer \(state 4\)"):
            rank.stager.require_finite(staged)


def test_a_discard_spares_what_has_been_reported(nodes):
    rank, neighbour = Rank(nodes, "a").train(), Rank(nodes, "a", rank=1).train()
    rank.stager.discard(rank.stage())
    assert not nodes.holdings("a")
    reported = rank.stage()
    rank.stager.discard(rank.stage())
    mine, theirs = rank.train().stage(), neighbour.train().stage()
    rank.stager.discard(mine)
    assert nodes.holdings("a") == names(reported.held) | names(theirs.held)


def tuned():
    """A frozen layer, a large buffer that stays, and an averaged model."""
    objects = network()
    objects["model"][0].requires_grad_(False)
    objects["model"].register_buffer("table", torch.randn(1_200_000))
    return {**objects, "average": nn.Linear(256, 256).requires_grad_(False)}


def test_what_does_not_change_goes_in_once_a_run(nodes):
    rank = Rank(nodes, "a", tuned()).train()
    first, second = rank.snapshot(), rank.train().snapshot()
    once = set(first.parts) & set(second.parts)
    assert sorted(shard.size for shard in once) == [4 * 256 * 257, 4_800_000]
    pool = nodes["a"]._pool
    with pool.changed:
        wanted, _, lacking = pool._sort(Counter())
    assert not wanted and not lacking
    new = Rank(nodes, "a", tuned(), attempt="second").restore(second)
    assert once < set(new.train().snapshot(parts=(0, 1, 2), count=3).parts)


@pytest.mark.parametrize(
    ("write", "needed"),
    [
        (lambda model: model[0].weight.data.mul_(0.99), False),
        (lambda model: model[0].weight[3, 100].add_(1), False),
        (lambda model: model[0].weight.data[3, 100].add_(1), True),
        (lambda model: model.table.data[12345].add_(1), False),
    ],
)
def test_what_seemed_frozen_is_copied_once_it_changes(nodes, write, needed):
    rank = Rank(nodes, "a", tuned())
    for _ in range(40):
        rank.stage(parts=(), needed=False)
    rank.train()
    nodes["a"].drop(names(shard for shard in rank.stage().held if "lasting" not in shard.name))
    write(rank.objects["model"])
    staged = rank.train().stage() if needed else rank.train().routine()
    assert_same(Rank(nodes, "a", tuned()).restore(staged.snapshot).state(), rank.state())


@pytest.mark.parametrize("size", [1_100_000, 30_000])
def test_a_ranks_own_large_value_comes_back_to_it(nodes, size):
    def objects():
        return {**network(), "sums": {"first": torch.zeros(1 << 20), "bank": torch.zeros(size)}}

    first, second = Rank(nodes, "a", objects()), Rank(nodes, "a", objects(), rank=1)
    bank = second.objects["sums"]["bank"].normal_()
    shard = second.stager.keep_large("bank", bank if size < 1 << 20 else bank.numpy().tobytes())
    share = second.stage((), large={"sums['bank']": shard})
    assert share.held == (shard,)
    snapshot = replace(first.stage().snapshot, ranks={1: share.own})
    assert_same(Rank(nodes, "a", objects(), rank=1).restore(snapshot).state(), second.state())


def test_a_restore_lets_go_of_the_shards_and_the_second_one_takes_no_memory(nodes):
    rank = Rank(nodes, "a").train()
    snapshot, new = rank.snapshot(), Rank(nodes, "a")
    gc.disable()
    try:
        values = restore.open_snapshot(new.link, snapshot)
        nodes["a"].drop(names(snapshot.shards))
        expected = copy.deepcopy(rank.state())
        rank.train().routine(), rank.train().stage()
        restore.restore(new.group, values, 0)
        assert_same(new.state(), expected)
        with torch.profiler.profile(profile_memory=True) as profile:
            restore.restore(new.group, values, 0)
        assert max(event.self_cpu_memory_usage for event in profile.events()) < 10_000
        (part,) = [held for worker in nodes["a"]._server._workers.values() for held in worker._open[1:]]
        del values
        until(lambda: not part.users)
    finally:
        gc.enable()
    assert_same(new.state(), expected)


def test_an_update_is_put_back_without_the_ranks_own_state(nodes):
    rank = Rank(nodes, "a").train()
    before = rank.capture()
    snapshot = rank.snapshot(capture=before._replace(reading=rank.train().capture().reading), updated=True)
    new = Rank(nodes, "a").restore(snapshot)
    values, group = restore.open_snapshot(new.link, snapshot), new.objects["optimizer"].param_groups[0]
    new.train()
    group["lr"] = 0.5
    restore.restore_update(new.group, values, "optimizer")
    assert snapshot.updated and new.objects["optimizer"].param_groups[0] is group and group["lr"] == 0.5
    assert_same(new.state()["optimizer"], rank.state()["optimizer"])
    assert_same(list(new.objects["model"].parameters()), list(rank.objects["model"].parameters()))
    assert new.objects["model"][1].num_batches_tracked == 2


def test_a_worker_waits_for_its_store_and_for_its_shards(nodes):
    rank, new = Rank(nodes, "a").train(), Rank(nodes, "late")
    snapshot = rank.snapshot()
    with ThreadPoolExecutor() as threads:
        restored, staged = threads.submit(new.restore, snapshot), threads.submit(Rank(nodes, "late").stage)
        assert Rank(nodes, "late").stage(needed=False).held == ()
        nodes.fetch("late", snapshot)
        assert_same(restored.result().state(), rank.state())
        assert staged.result().held


def test_shards_that_do_not_come_are_a_fault_that_passes(nodes, monkeypatch):
    snapshot = Rank(nodes, "a").train().snapshot()
    sources = nodes.sources(snapshot)
    nodes.kill("a")
    assert not run(nodes["b"].fetch(sources, False))
    with pytest.raises(KnownFault, match="step 1 did not reach rank 0's node: no node could give") as raised:
        Rank(nodes, "b").restore(snapshot)
    assert not raised.value.lasting
    monkeypatch.setattr(store_client, "PATIENCE_S", 0.1)
    with pytest.raises(KnownFault, match="store could not be reached"):
        Rank(nodes, "a").restore(snapshot)


def test_training_outlives_its_store(nodes):
    rank = Rank(nodes, "a").train()
    rank.routine()
    nodes.kill("a")
    assert rank.train().stage(needed=False).held == ()
    with pytest.raises(TimeoutError, match="store could not be reached"):
        rank.stage(timeout_s=0.1)
    until(lambda: not rank.stager._store._mapper.buffers)
    nodes["a"]
    assert_same(Rank(nodes, "a").restore(rank.routine().snapshot).state(), rank.state())


def test_a_store_that_dies_during_the_copy_leaves_no_share(nodes, monkeypatch):
    rank, copy_to_host = Rank(nodes, "a").train(), staging.copy_to_host
    monkeypatch.setattr(staging, "copy_to_host", lambda *arguments: (nodes.kill("a"), copy_to_host(*arguments)))
    until(lambda: rank.stage(needed=False).held == () and "a" not in nodes.stores)
    nodes["a"]
    with pytest.raises(TimeoutError, match="store has gone"):
        rank.stage()


def test_a_stuck_store_holds_up_training_only_once(nodes, monkeypatch):
    monkeypatch.setattr(staging, "ROUTINE_S", 0.2)
    rank = Rank(nodes, "a").train()
    rank.routine(), rank.train()
    with nodes["a"]._changed:
        assert rank.stage(needed=False).held == ()
        monkeypatch.setattr(staging, "ROUTINE_S", 1000)
        assert rank.stage(needed=False, timeout_s=1000).held == ()
    assert rank.routine().held


def test_what_a_worker_finishes_after_its_attempt_is_refused(nodes, monkeypatch):
    rank, copy_to_host = Rank(nodes, "a").train(), staging.copy_to_host
    monkeypatch.setattr(staging, "copy_to_host", lambda *args: (run(nodes["a"].keep_only([])), copy_to_host(*args)))
    with pytest.raises(TimeoutError, match="attempt is over"):
        rank.stage()
    assert not nodes.holdings("a")


def test_the_socket_is_private_and_comes_back_if_its_folder_is_removed(nodes):
    path = nodes.folder("a") / "store.socket"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600 and len(str(path)) > 108
    path.unlink(), path.parent.rmdir()
    run(nodes["a"].keep_only([]))
    assert Rank(nodes, "a").stage().held


def test_small_shards_cost_no_descriptors_and_a_rank_leaves_no_thread(nodes):
    def threads():
        return {thread for thread in threading.enumerate() if thread.name == "raywatch-map"}

    others, rank, before = threads(), Rank(nodes, "a"), len(os.listdir("/proc/self/fd"))
    shards = [rank.stager.keep_large(f"value {index}", bytes(100_000)) for index in range(100)]
    assert len(run(nodes["b"].fetch(dict.fromkeys(shards, ("a",)), False))) == 100
    assert len(os.listdir("/proc/self/fd")) < before + 10
    del rank
    until(lambda: threads() <= others)
