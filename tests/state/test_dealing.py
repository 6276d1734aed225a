"""The dealing of Ray Data's blocks to ranks, with blocks of plain numbers."""

import random
from itertools import accumulate, islice

import numpy as np
import pytest

from raywatch.worker.data.dealing import Block, Dealer, Layout, OtherBlocks, Place, shuffle_block, shuffle_hand


def stream(sizes, first=0):
    starts = [0, *accumulate(sizes)]
    return (Block(sizes[number], number, starts[number]) for number in range(first, len(sizes)))


def rows_of(dealt, pieces, rank, seed):
    rows = []
    for number, start, stop in pieces:
        block = dealt.blocks[number]
        order = np.arange(block.rows) if seed is None else shuffle_block(seed, number, block.rows)
        rows += (block.data + order[start:stop]).tolist()
    return rows if seed is None else shuffle_hand(pieces, np.array(rows), seed, dealt.place.samples, rank).tolist()


def steps(sizes, place, samples, layout, seed):
    """A row for each rank at a time, with the place of its round."""
    dealer = Dealer(place, stream(sizes, place.trail or 0), seed)
    dealt, used = dealer.resume(samples, layout)
    while True:
        hands = [rows_of(dealt, hand, rank, seed)[used:] for rank, hand in enumerate(dealt.hands)]
        yield from ((dealt.place, rows) for rows in zip(*hands, strict=True))
        if dealt.final:
            yield dealt.place, rows_of(dealt, dealt.extras, 0, seed)
            return
        dealt, used = dealer.deal(), 0


@pytest.mark.parametrize("seed", [None, 5])
def test_every_row_comes_once_through_any_stops_and_resizes(seed):
    for case in range(150):
        chance = random.Random(case)
        sizes = [chance.choice([0, 1, 3, 10, 11, 60]) for _ in range(chance.randrange(30))]
        layout = Layout(chance.randint(1, 5), chance.choice([1, 4]), chance.choice([None, 25]))
        place, seen = Place(layout), []
        for count in [*(chance.randrange(25) for _ in range(5)), None]:
            taken = list(islice(steps(sizes, place, len(seen), layout, seed), count))
            seen += [row for _, rows in taken for row in rows]
            if taken:  # After an update, the count of rows is newer than the place.
                place = chance.choice(taken)[0]
            if chance.random() < 0.6:
                layout = layout._replace(ranks=chance.randint(1, 5))
        assert sorted(seen) == list(range(sum(sizes))), case


@pytest.mark.parametrize("seed", [None, 5])
def test_with_as_many_ranks_the_order_goes_on_unchanged(seed):
    sizes, layout = [7, 30, 0, 12, 12, 3, 50, 9, 9, 21], Layout(3, 4, 10)
    whole = list(steps(sizes, Place(layout), 0, layout, seed))
    for done in range(1, len(whole)):
        assert list(steps(sizes, whole[done - 1][0], 3 * done, layout, seed)) == whole[done:]


def test_a_local_shuffle_mixes_at_least_a_buffer_of_rows():
    layout = Layout(1, 4, 200)
    rows = [rows[0] for _, rows in islice(steps([10] * 100, Place(layout), 0, layout, 1), 200)]
    assert sorted(rows) == list(range(200))
    assert abs(np.corrcoef(rows, range(200))[0, 1]) < 0.25


def test_blocks_of_other_sizes_are_noticed():
    layout = Layout(2, 4, None)
    place = list(steps([10] * 12, Place(layout), 0, layout, None))[25][0]
    for sizes in ([10] * 5 + [9] + [10] * 6, [10] * 3):
        with pytest.raises(OtherBlocks):
            next(steps(sizes, place, 52, layout, None))


def test_a_place_does_not_grow_with_the_rows():
    chance = random.Random(0)
    sizes = [chance.randrange(10_000, 40_000) for _ in range(4200)]
    dealer = Dealer(Place(Layout(8, 256, 10_000)), stream(sizes), 1)
    while not (dealt := dealer.deal()).final:
        assert sum(map(len, dealt.place.queues)) <= 4 * 8 and dealt.place.pulled - dealt.place.first <= 4 * 8
    assert dealt.place.samples > 100_000_000
