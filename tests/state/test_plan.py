"""The pure decisions about shards, over seeded clusters."""

import random
from dataclasses import replace

import pytest

from raywatch.checkpoint.plan import deal_again, deal_parts, is_complete, plan_mirrors, plan_restore
from raywatch.checkpoint.snapshot import Own, Position, Shard, Snapshot


def snapshot(step, parts=3):
    shards = tuple(Shard(f"{step}-{part}", 10) for part in range(parts))
    return Snapshot(Position(step), Shard(f"{step}-layout", 1), shards, {}, {}, b"")


def names(each):
    return {shard.name for shard in each.shards}


@pytest.mark.parametrize("seed", range(30))
def test_a_deal_survives_any_one_node_and_any_survivors_can_take_it_over(seed):
    chance = random.Random(seed)
    ranks = [f"n{node}" for node in range(chance.randint(2, 20)) for _ in range(chance.choice([1, 2, 8]))]
    deal = deal_parts(ranks)
    assert 0 in deal.hands[0]
    for part in range(deal.count):
        assert len({node for node, hand in zip(ranks, deal.hands, strict=True) if part in hand}) == 2
    survivors = sorted(chance.sample(range(len(ranks)), chance.randint(1, len(ranks))))
    hands = deal_again(deal, ranks, survivors)
    assert set().union(*hands.values()) == set(range(deal.count))
    assert all(set(deal.hands[rank]) <= set(hands[rank]) for rank in survivors)


def test_a_ranks_share_shrinks_as_the_run_grows():
    deals = [deal_parts([f"n{rank // 2}" for rank in range(size)]) for size in (2, 4, 16, 64)]
    assert [max(map(len, deal.hands)) / deal.count for deal in deals] == [1 / 2, 1 / 2, 1 / 8, 1 / 32]


@pytest.mark.parametrize("seed", range(100))
def test_a_plan_takes_the_newest_complete_snapshot_and_brings_each_node_all_of_it(seed):
    chance, snapshots = random.Random(seed), [snapshot(step) for step in (8, 24, 16)]
    everything = sorted(set().union(*map(names, snapshots)))
    inventory = {node: {name for name in everything if chance.random() < 0.5} for node in "abc"}
    complete = [each.position.step for each in snapshots if names(each) <= set().union(*inventory.values())]
    plan = plan_restore(snapshots, inventory, ["a", "a", "d"])
    assert (plan and plan.snapshot.position.step) == max(complete, default=None)
    for node in "ad" if plan else ():
        fetches = plan.fetches.get(node, {})
        assert {shard.name for shard in fetches} == names(plan.snapshot) - inventory.get(node, set())
        assert all(nodes and all(shard.name in inventory[each] for each in nodes) for shard, nodes in fetches.items())


def test_a_newer_checkpoint_wins_and_an_equal_one_does_not():
    inventory = {"a": names(snapshot(8))}
    assert plan_restore([snapshot(8)], inventory, ["a"], stored=Position(9).key) is None
    assert plan_restore([snapshot(8)], inventory, ["a"], stored=Position(8).key).fetches == {}


def test_a_ranks_own_shard_is_needed_and_goes_only_to_its_node():
    own = Shard("own", 5)
    each = replace(snapshot(8), ranks={1: Own(b"", {}, None, {"table": own})})
    assert plan_restore([each], {"a": names(snapshot(8))}, ["a", "b"]) is None
    plan = plan_restore([each], {"a": names(each)}, ["c", "b"])
    assert own in plan.fetches["b"] and own not in plan.fetches["c"]


def test_mirrors_leave_no_shard_on_one_node_or_only_on_leaving_ones():
    each = snapshot(8)
    inventory = {"a": {"8-0", "8-layout"}, "b": {"8-0"}, "leaving": {"8-1", "8-2"}, "going": {"8-2"}}
    for node, shards in plan_mirrors(each.shards, inventory, ["a", "b"]).items():
        assert "8-0" not in {shard.name for shard in shards}
        inventory[node] |= {shard.name for shard in shards}
    assert is_complete(each.shards, {node: inventory[node] for node in "ab"})
    assert all(sum(name in held for held in inventory.values()) >= 2 for name in names(each))
