"""How chunks of tensors are cut, dealt and put together."""

import math
import random

import pytest
import torch

from raywatch.checkpoint import dcp
from raywatch.checkpoint.layout import Item, ObjectLayout
from raywatch.checkpoint.plan import assemble, deal_parts, deal_team
from raywatch.checkpoint.snapshot import Portion, Shard
from raywatch.worker.objects.flat import boxes


def test_any_flat_run_is_a_few_boxes_in_order():
    draw = random.Random(0)
    for _ in range(300):
        shape = tuple(draw.randint(1, 4) for _ in range(draw.randint(0, 4)))
        start, stop = sorted(draw.randint(0, math.prod(shape)) for _ in range(2))
        whole, found = torch.arange(math.prod(shape)).view(shape), list(boxes(shape, start, stop))
        cuts = (whole[tuple(slice(at, at + size) for at, size in zip(*box, strict=True))] for box in found)
        assert [value for cut in cuts for value in cut.flatten().tolist()] == list(range(start, stop))
        assert len(found) <= max(1, 2 * len(shape) - 1)


def test_any_survivors_of_a_team_copy_all_its_portions():
    draw = random.Random(0)
    for _ in range(200):
        nodes = [draw.choice("abcd") for _ in range(draw.randint(1, 12))]
        team = tuple(sorted(draw.sample(range(len(nodes)), draw.randint(1, len(nodes)))))
        for survivors in (None, draw.sample(team, draw.randint(1, len(team)))):
            dealt = [deal_team(deal_parts(nodes), team, rank, survivors) for rank in survivors or team]
            (count,) = {count for count, _ in dealt}
            assert {number for _, hand in dealt for number in hand} == set(range(count))


def test_portions_make_a_snapshot_only_if_they_fit_and_no_team_is_missing():
    def portion(team, number, count=2, values="x"):
        return Portion(team, number, count, values, Shard("layout", 1), (), ())

    first, second, alone = portion((0, 2), 0), portion((0, 2), 1), portion((1,), 0, 1)
    assert assemble([alone, second, first], [(0, 2), (1,)]) == (first, second, alone)
    assert assemble([first, second], [(0, 2), (1,)]) is None
    assert assemble([first, alone], [(0, 2), (1,)]) is None
    assert assemble([first, portion((0, 2), 1, values="drifted"), alone], [(0, 2), (1,)]) is None


def test_no_metadata_is_written_for_a_tensor_that_lacks_a_chunk():
    half = Item((("weight",),), (), "float32", (4,), (0,), (2,), ObjectLayout(b"", {"0": (0, 0, 8)}))
    assert dcp.metadata({"a": [half], "b": [half._replace(offset=(2,))]})
    with pytest.raises(ValueError, match="do not make up weight"):
        dcp.metadata({"a": [half], "b": [half]})
