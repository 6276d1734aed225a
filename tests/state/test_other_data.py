"""Iterables, streams, any sampler, Accelerate's loaders and the user's generators go on from the very next batch."""

import itertools
import random
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import raywatch
from raywatch.worker.data import catch_up
from tests.state.harness import Fault, ProcessCrew, folder
from tests.state.run import PATIENT, Run

SIZE = 41


class Job:
    """What all ranks train on goes into one list, which is rolled back with the model."""

    def __init__(self, me, seed=0, **tracked):
        if seed is not None:
            torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
        model = torch.nn.Linear(1, 1)
        model.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.ones(1)})
        self.me, self.optimizer, self.log = me, torch.optim.SGD(model.parameters(), lr=0.1), {"seen": []}
        self.state = me.track(model=model, optimizer=self.optimizer, log=self.log, **tracked)

    def train(self, batch):
        me, state = self.me, self.state
        me.point("top", state.epoch, state.batch)
        values = torch.as_tensor(batch, dtype=torch.float64).reshape(-1)
        table = torch.full((me.world_size, 64), 0.0, dtype=torch.float64)
        table[me.rank, : len(values)] = values + 1
        table = (me.mean(table) * me.world_size).round().long().tolist()
        torch.rand(3)  # as dropout would
        with me.aside():
            self.optimizer.step()
        me.point("updated", state.epoch, state.batch)
        me.mean(torch.zeros(1))
        self.log["seen"].append([[value - 1 for value in row if value] for row in table])


def by_epochs(me, make, epochs=2, limit=None, above=False, seed=0):
    job = Job(me, seed)
    loader = make(me) if above else None
    for epoch in job.state.epochs(epochs):
        for batch in job.state.batches(loader if above else make(me), limit=limit):
            job.train(batch)
        assert batch is not None  # A resumed loop is never empty.
        me.point("after", epoch)
    return job.log["seen"]


def by_steps(me, make, steps=14, peeks=False, ahead=False):
    job = Job(me)
    batches = job.state.stream(make(me))
    held = next(batches) if peeks or ahead else None
    for _ in job.state.steps(steps):
        batch, held = (held, next(batches)) if ahead else (next(batches), None)
        job.train(batch)
    return job.log["seen"]


def samples(seen):
    return [sample for step in seen for row in step for sample in row]


def through(path, function, *attempts, crew=None, step_s=None):
    """Each attempt but the last is a worker count and a fault."""
    run = Run(folder(path), crew=crew, deadlines=replace(PATIENT, exact_s=-1), step_s=step_s)
    for world_size, fault in attempts[:-1]:
        run.fail(function, world_size, fault)
    return run.finish(function, attempts[-1])[0], run


def noisy(me, count=6):
    """It remembers what it has drawn, and draws from the generator that the step draws from too."""
    pool = np.random.permutation(50).tolist()
    for _ in range(count) if count else itertools.count():
        pool.append(pool.pop(random.randrange(40)))
        yield [pool[-1], int(torch.randint(1000, ())), me.rank]


class Strided(IterableDataset):
    def __init__(self, me, size=48):
        self.samples = range(me.rank, size, me.world_size)

    def __iter__(self):
        return iter(self.samples)


def streamed(me, buffer_size=8):
    from datasets import Dataset
    from datasets.distributed import split_dataset_by_node

    rows = Dataset.from_dict({"id": range(24)}).to_iterable_dataset(num_shards=4)
    rows = rows.shuffle(seed=1, buffer_size=buffer_size) if buffer_size else rows
    return split_dataset_by_node(rows, me.rank, me.world_size)


def ids(rows):
    return [row["id"] for row in rows]


def prepared(me):
    from accelerate import PartialState
    from accelerate.data_loader import prepare_data_loader

    PartialState(cpu=True)
    try:
        return prepare_data_loader(DataLoader(range(24), 2, True), None, 2, me.rank, use_stateful_dataloader=True)
    finally:
        PartialState._reset_state()


ITERABLES = {
    "accelerate with state": partial(by_epochs, make=prepared, above=True, epochs=3),
    "generator": partial(by_epochs, make=noisy),
    "list": partial(by_epochs, make=lambda me: list(noisy(me))),
    "loader": partial(by_epochs, make=lambda me: DataLoader(Strided(me), 4), above=True),
    "limit": partial(by_epochs, make=partial(noisy, count=None), limit=5),
    "one iterator": partial(by_epochs, make=partial(noisy, count=None), limit=5, above=True, epochs=3),
    "indexed limit": partial(by_epochs, make=lambda me: DataLoader(range(SIZE), 2, True), limit=5),
    "hugging face": partial(by_epochs, make=lambda me: DataLoader(streamed(me), 2, collate_fn=ids), above=True),
    "shuffle buffer": partial(by_epochs, make=lambda me: StatefulDataLoader(streamed(me), 2, collate_fn=ids)),
    "no buffer": partial(by_epochs, make=lambda me: StatefulDataLoader(streamed(me, 0), 2, collate_fn=ids)),
}


@pytest.mark.parametrize("kind", ITERABLES)
def test_iterables_go_on_from_the_very_next_batch(tmp_path, kind):
    faults = [Fault("kill", 1, "top", 0, 3), Fault("kill_all", 0, "top", 1, 0), Fault("raise", 0, "updated", 1, 2)]
    faults += [Fault("move", 0, "top", 1, 4), Fault("kill", 0, "after", 1)]
    seen, run = through(tmp_path / "faults", ITERABLES[kind], *((2, fault) for fault in faults), 2)
    assert seen == through(tmp_path / "whole", ITERABLES[kind], 2)[0]
    assert run.rescues[0].step == 3
    assert not [note for note in run.said("note") if "data" in note]


def test_data_that_ends_unforeseen_never_resumes_into_an_empty_loop(tmp_path):
    function = partial(by_epochs, make=noisy, epochs=1)
    seen, _ = through(tmp_path / "fault", function, (1, Fault("kill", 0, "after", 0)), 1, step_s=1000.0)
    assert seen == through(tmp_path / "whole", function, 1)[0]


def unseeded(me):
    yield from np.random.default_rng().permutation(24).reshape(6, 4)


@pytest.mark.parametrize(
    ("make", "limit", "steps"), [(unseeded, None, 8), (unseeded, 5, 5), (lambda me: list(unseeded(me)), None, 6)]
)
def test_data_in_another_order_starts_again_and_its_epoch_still_ends(tmp_path, make, limit, steps):
    function, faults = (
        partial(by_epochs, make=make, epochs=1, limit=limit),
        [Fault("move", 0, "top", 0, n) for n in (2, 3, 4)],
    )
    seen, run = through(tmp_path, function, *((1, fault) for fault in faults), 1)
    assert len(seen) == steps
    assert "the epoch's data starts again" in run.said("note")[0]


def test_data_that_parts_from_its_order_later_is_named(tmp_path):
    def make(me):
        yield [0]
        yield from unseeded(me)

    _, run = through(tmp_path, partial(by_epochs, make=make, epochs=1), (1, Fault("move", 0, "top", 0, 5)), 1)
    assert ["its batch 4 differs" in note for note in run.said("note")] == [True]


@pytest.mark.parametrize("loader", [DataLoader, StatefulDataLoader])
def test_ranks_that_take_turns_through_a_stream_skip_and_repeat_nothing_in_a_resize(tmp_path, loader):
    function = partial(by_epochs, make=lambda me: loader(Strided(me), 6 // me.world_size), epochs=1)
    seen, _ = through(
        tmp_path, function, (3, Fault("kill_node", 2, "top", 0, 3)), (1, Fault("move", 0, "top", 0, 5)), 2
    )
    assert sorted(samples(seen)) == list(range(48))


def test_catching_up_shows_progress(storage, monkeypatch):
    monkeypatch.setattr(catch_up, "SAY_AFTER_S", 0.0)
    function, run = partial(by_epochs, make=partial(noisy, count=9), epochs=1), Run(storage)
    run.fail(function, 1, Fault("move", 0, "top", 0, 7))
    run.finish(function, 1)
    assert run.crew.attachments[0].link.progress.calls.count(("advance", 7, 0)) >= 6
    assert "read past 1 of the 6 batches" in run.said("note")[0]


class Blocks:
    """Gives each rank one stretch of a shuffled order."""

    def __init__(self, me, seeded=True):
        self.rank, self.count, self.seeded, self.epoch = me.rank, -(-SIZE // me.world_size), seeded, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = np.random.default_rng(self.epoch).permutation(SIZE).tolist() * 2
        mine = order[self.rank * self.count :][: self.count]
        yield from mine if self.seeded else np.random.default_rng().permutation(mine)


class Buckets(Blocks):
    def __iter__(self):
        return (part.tolist() for part in np.array_split(list(super().__iter__()), 11))


def shared(me, replicas=1):
    sampler = DistributedSampler(range(SIZE), me.world_size // replicas, me.rank // replicas)
    return DataLoader(range(SIZE), 2, sampler=sampler)


def blocks(me, seeded=True):
    return DataLoader(range(SIZE), 2, sampler=Blocks(me, seeded))


SAMPLERS = {
    "own sampler": blocks,
    "unseeded": partial(blocks, seeded=False),
    "batch sampler": lambda me: DataLoader(range(SIZE), batch_sampler=Buckets(me)),
    "subset": lambda me: DataLoader(Subset(range(SIZE), list(Blocks(me))), 2, True),
    "replaced by Ray": lambda me: blocks(me) if me.world_size == 1 else shared(me),
}


@pytest.mark.parametrize("sizes", [(3, 2, 2, 1), (1, 3, 3, 2)], ids=str)
@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_resize_skips_and_repeats_nothing_whatever_the_sampler(tmp_path, kind, sizes):
    first = Fault("kill_node", 2, "top", 1, 1) if sizes[0] > 1 else Fault("move", 0, "top", 1, 1)
    faults = first, Fault("move", 0, "top", 1, 2), Fault("kill", 1, "top", 1, 3)
    function = partial(by_epochs, make=SAMPLERS[kind], above=True)
    seen, run = through(tmp_path, function, *zip(sizes, faults, strict=False), sizes[-1])
    counts = Counter(samples(seen[run.rescues[0].step - 1 :]))
    assert set(counts) == set(range(SIZE))
    assert counts.total() - SIZE < 4  # the padding that evens out the ranks
    assert not [note for note in run.said("note") if "epoch" in note]


@pytest.mark.parametrize("kind", ["own sampler", "batch sampler", "replaced by Ray"])
def test_a_resize_after_a_rescued_update_goes_on_from_what_the_weights_have_seen(tmp_path, kind):
    function = partial(by_epochs, make=SAMPLERS[kind], epochs=1)
    seen, run = through(tmp_path / "resized", function, (3, Fault("kill", 1, "updated", 0, 3)), 1)
    assert (run.rescues[0].step, run.rescues[0].source) == (3, "rescue")
    # The log has the repeated iteration's batch in the place of the one that the weights have seen.
    trained = samples(through(tmp_path / "whole", function, 3)[0][:4] + seen[4:])
    assert set(trained) == set(range(SIZE))
    assert len(trained) - SIZE < 3


def test_a_sampler_with_replacement_keeps_its_draws_through_a_resize(tmp_path):
    def make(me):
        generator = torch.Generator().manual_seed(me.rank)
        return DataLoader(range(SIZE), 2, sampler=WeightedRandomSampler(range(SIZE), 12, generator=generator))

    function = partial(by_epochs, make=make, epochs=1)
    seen, _ = through(tmp_path / "resized", function, (2, Fault("move", 0, "top", 0, 2)), 1)
    assert sorted(samples(seen)) == sorted(samples(through(tmp_path / "whole", function, 2)[0]))


def test_a_sampler_that_follows_the_training_is_not_read_early(storage):
    class Follows:
        wanted = 0

        def __iter__(self):
            return (self.wanted for _ in range(6))

    def function(me):
        job, sampler = Job(me), Follows()
        for batch in job.state.batches(DataLoader(range(9), sampler=sampler)):
            job.train(batch)
            sampler.wanted += 1
        return samples(job.log["seen"])

    assert Run(storage).finish(function, 1)[0] == [0, 0, 1, 2, 3, 4]


def test_recording_an_order_changes_no_random_number(storage):
    def function(me):
        outside = random.Random(1)

        class Shuffles:
            def __init__(self):
                self.indices, self.generator = np.arange(9), np.random.default_rng(2)

            def __iter__(self):
                self.generator.shuffle(self.indices)
                return ((index + outside.randrange(9) + random.randrange(9)) % 9 for index in self.indices)

        torch.manual_seed(0), random.seed(0)
        state, loader = (me or raywatch).track(sums={}), DataLoader(range(9), 3, sampler=Shuffles())
        return [(batch.tolist(), random.random()) for _ in state.epochs(2) for batch in state.batches(loader)]

    assert Run(storage).finish(function, 1)[0] == function(None)


def test_a_long_order_is_left_on_the_node_once(tmp_path):
    def make(me):
        return DataLoader(range(80_000), 50, sampler=range(me.rank, 80_000, me.world_size))

    seen, _ = through(tmp_path, partial(by_epochs, make=make, epochs=1, limit=8), (2, Fault("kill", 1, "top", 0, 6)), 1)
    assert sorted(samples(seen[:6])) == list(range(600))
    assert sorted(samples(seen[6:])) == list(range(600, 700))


def pairs(me):
    return DataLoader(
        range(SIZE), 2, sampler=Blocks(type("Pair", (), {"rank": me.rank // 2, "world_size": me.world_size // 2}))
    )


@pytest.mark.parametrize(
    ("make", "crew"), [(partial(shared, replicas=2), None), pytest.param(pairs, ProcessCrew, marks=pytest.mark.slow)]
)
def test_ranks_that_hold_parts_of_one_model_go_on_reading_alike(tmp_path, make, crew):
    function = partial(by_epochs, make=make, epochs=1)
    seen, _ = through(
        tmp_path, function, (2, Fault("move", 0, "top", 0, 3)), (4, Fault("move", 0, "top", 0, 6)), 2, crew=crew
    )
    assert all(step[::2] == step[1::2] for step in seen)
    assert sorted(samples(step[::2] for step in seen)) == list(range(SIZE))


STREAMS = {
    "map-style": partial(by_steps, make=shared, steps=25),
    "own sampler": partial(by_steps, make=blocks, steps=25),
    "generator": partial(by_steps, make=partial(noisy, count=None)),
    "iterable": partial(by_steps, make=lambda me: DataLoader(Strided(me), 4), peeks=True),
    "stateful": partial(by_steps, make=lambda me: StatefulDataLoader(Strided(me), 4)),
    "fetches ahead": partial(by_steps, make=shared, ahead=True),
}


@pytest.mark.parametrize("kind", STREAMS)
def test_a_stream_goes_on_from_the_very_next_batch(tmp_path, kind):
    faults = [Fault("kill", 1, "top", 0, 3), Fault("move", 0, "top", 0, 6), Fault("raise", 0, "updated", 0, 8)]
    faults += [Fault("move", 0, "top", 0, 11), Fault("kill_node", 0, "top", 0, 13)]
    seen, run = through(tmp_path / "faults", STREAMS[kind], *((2, fault) for fault in faults), 2)
    assert seen == through(tmp_path / "whole", STREAMS[kind], 2)[0]
    assert [rescue.step for rescue in run.rescues] == [3, 6, 8, 11, 13]


@pytest.mark.parametrize("make", [shared, blocks])
def test_a_stream_goes_round_through_a_resize(tmp_path, make):
    function = partial(by_steps, make=make, steps=40, peeks=True)
    seen, _ = through(
        tmp_path, function, (2, Fault("move", 0, "top", 0, 3)), (3, Fault("kill_node", 2, "top", 0, 5)), 1
    )
    first, second = samples(seen)[: SIZE - 4], samples(seen)[SIZE - 4 :][:SIZE]
    assert len(set(first)) == SIZE - 4  # all but those that were peeked at
    assert sorted(second) == list(range(SIZE))


def test_bad_uses_are_named():
    state = raywatch.track(sums={})
    with pytest.raises(ValueError, match="limit must be"):
        state.batches([1], limit=0)
    with pytest.raises(ValueError, match="can be read only once"):
        list(state.stream(iter([1])))
    assert (len(state.batches([1, 2], limit=5)), len(state.batches(iter([1]), limit=5))) == (2, 5)
    for _ in state.steps(1):
        with pytest.raises(ValueError, match="above the loop"):
            state.stream([1])


def with_generators(me):
    order, noise, pick = np.random.default_rng(me.rank), torch.Generator().manual_seed(1), random.Random(2)
    old = np.random.RandomState(3)
    job = Job(me, order=order, noise=noise, pick=pick, old=old)
    start = int(order.integers(100))
    loader = DataLoader(range(12), 2, True, generator=noise)
    for epoch in job.state.epochs(3):
        top = int(order.integers(100))
        drawn = ([int(order.integers(100))] for _ in range(6))
        for batch in job.state.batches(drawn if epoch == 1 else loader):
            steps = int(torch.randint(100, (), generator=noise)), pick.randrange(100), old.randint(100)
            job.train([start, top, *batch, *steps, order.integers(100)])
    return job.log["seen"]


def test_tracked_generators_draw_what_they_would_with_no_fault(tmp_path):
    faults = [Fault("kill", 1, "top", 0, 3), Fault("move", 0, "top", 1, 0), Fault("raise", 0, "top", 1, 3)]
    faults += [Fault("kill_all", 0, "top", 2, 0), Fault("move", 0, "top", 2, 2)]
    seen, _ = through(tmp_path / "faults", with_generators, *((2, fault) for fault in faults), 2)
    assert seen == through(tmp_path / "whole", with_generators, 2)[0]
