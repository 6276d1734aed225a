"""Every sample is trained on once, whatever becomes of the number of workers and the batch size."""

import random
import tempfile
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import raywatch
from tests.state.harness import Fault, folder
from tests.state.loops import Augmented
from tests.state.run import Run


def collect(me, make_loader, epochs=1):
    """The samples that a rank has trained on go into one list, which is therefore rolled back with the model."""
    model = torch.nn.Linear(1, 1)
    model.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.ones(1)})
    optimizer, log = torch.optim.SGD(model.parameters(), lr=0.1), {"seen": []}
    state, loader = me.track(model=model, optimizer=optimizer, log=log), make_loader(me)
    for epoch in state.epochs(epochs):
        for batch in state.batches(loader):
            me.point("top", epoch, state.batch)
            counts = torch.bincount(torch.as_tensor(batch).reshape(-1), minlength=100).double()
            counts = (me.mean(counts) * me.world_size).round().long()
            with me.aside():
                optimizer.step()
            log["seen"] += torch.arange(100).repeat_interleave(counts).tolist()
    return log["seen"]


def as_ray_prepares(me, size, batch_size, shuffle=True, drop_last=False):
    if me.world_size == 1:
        return DataLoader(range(size), batch_size, shuffle, drop_last=drop_last)
    sampler = DistributedSampler(range(size), me.world_size, me.rank, shuffle)
    return DataLoader(range(size), batch_size, sampler=sampler, drop_last=drop_last)


layouts = st.tuples(st.integers(1, 3), st.integers(1, 4))


@settings(max_examples=30, derandomize=True, database=None, deadline=None)
@given(size=st.integers(70, 90), shuffle=st.booleans(), layouts=st.tuples(layouts, layouts, layouts))
def test_two_changes_in_one_epoch_skip_and_repeat_nothing(size, shuffle, layouts):
    functions = [
        partial(collect, make_loader=partial(as_ray_prepares, size=size, batch_size=batch_size, shuffle=shuffle))
        for _, batch_size in layouts
    ]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as path:
        run = Run(folder(path))
        for attempt, batch in enumerate((1, 3)):
            rescue = run.fail(functions[attempt], layouts[attempt][0], Fault("move", 0, "top", 0, batch))
            assert rescue.step == batch
            assert run.snapshots.global_batch_size == layouts[attempt][0] * layouts[attempt][1]
        seen = run.finish(functions[2], layouts[2][0])[0]
    assert set(seen) == set(range(size))
    assert len(seen) - size < layouts[2][0]  # DistributedSampler's own padding, which evens out the ranks


def test_larger_batches_with_drop_last_never_resume_into_an_empty_loop(storage):
    run = Run(storage)
    small, large = (partial(as_ray_prepares, size=10, batch_size=size, drop_last=True) for size in (2, 8))
    run.fail(partial(collect, make_loader=small), 1, Fault("move", 0, "top", 0, 4))
    seen = run.finish(partial(collect, make_loader=large), 1)[0]
    assert (len(seen), set(seen)) == (16, set(range(10)))


@pytest.mark.parametrize("drop_last", [False, True])
def test_the_order_is_that_of_the_users_distributed_sampler(drop_last):
    sampler = DistributedSampler(range(23), 3, 1, seed=5, drop_last=drop_last)
    loader, state = DataLoader(range(23), 3, sampler=sampler, drop_last=drop_last), raywatch.track(sums={})
    for epoch in state.epochs(2):
        tracked = [batch.tolist() for batch in state.batches(loader)]
        assert sampler.epoch == epoch
        assert tracked == [batch.tolist() for batch in loader]


class Uneven:
    def __iter__(self):
        order = torch.randperm(21).tolist()
        for size in range(1, 7):
            yield [order.pop() for _ in range(size)]


LOADERS = {
    "own batch sampler": lambda me: DataLoader(range(21), batch_sampler=Uneven()),
    "no batching": lambda me: DataLoader(range(8), batch_size=None, shuffle=True),
    "own generator": lambda me: DataLoader(range(20), 3, True, generator=torch.Generator().manual_seed(4)),
    "replacement": lambda me: DataLoader(
        range(20), batch_sampler=BatchSampler(RandomSampler(range(20), True), 3, False)
    ),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_other_samplers_go_on_from_the_next_batch(tmp_path, kind):
    def seeded(me):
        torch.manual_seed(0)
        return collect(me, LOADERS[kind], epochs=2)

    run = Run(folder(tmp_path / "moved"))
    run.fail(seeded, 1, Fault("move", 0, "top", 1, 3))
    seen = run.finish(seeded, 1)[0]
    assert seen == Run(folder(tmp_path / "whole")).finish(seeded, 1)[0]
    assert seen[: len(seen) // 2] != seen[len(seen) // 2 :]


def test_an_unseeded_run_keeps_its_order(storage):
    def unseeded(me):
        torch.seed()
        return collect(me, partial(as_ray_prepares, size=40, batch_size=4))

    run = Run(storage)
    run.fail(unseeded, 1, Fault("move", 0, "top", 0, 5))
    assert sorted(run.finish(unseeded, 1)[0]) == list(range(40))


def test_skipped_batches_are_not_loaded(storage):
    loaded = []

    class Counted:
        def __len__(self):
            return 10

        def __getitem__(self, index):
            loaded.append(index)
            return index

    function, run = partial(collect, make_loader=lambda me: DataLoader(Counted())), Run(storage)
    run.fail(function, 1, Fault("move", 0, "top", 0, 7))
    loaded.clear()
    run.finish(function, 1)
    assert loaded == [7, 8, 9]


class Endless(IterableDataset):
    next = 0

    def __iter__(self):
        while True:
            self.next += 1
            yield self.next

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


@pytest.mark.parametrize("batch", [0, 1])
def test_a_stream_that_runs_on_across_epochs_keeps_its_place(tmp_path, batch):
    def function(me):
        model = torch.nn.Linear(1, 1)
        optimizer, log = torch.optim.SGD(model.parameters(), lr=0.1), {"seen": []}
        state, loader = me.track(model=model, optimizer=optimizer, log=log), StatefulDataLoader(Endless())
        for epoch in state.epochs(3):
            me.wait_for_storage()
            for sample in state.batches(loader):
                me.point("top", epoch, state.batch)
                optimizer.step()
                log["seen"].append(sample.item())
                if state.batch == 2:
                    break
        return log["seen"]

    run = Run(folder(tmp_path / "killed"))
    assert run.fail(function, 1, Fault("kill_all", 0, "top", 2, batch)).step == 6
    seen = run.finish(function, 1)[0]
    assert seen == Run(folder(tmp_path / "whole")).finish(function, 1)[0] == sorted(set(seen))


def test_loader_workers_draw_the_same_numbers_as_the_main_process():
    def batches(**options):
        torch.manual_seed(3), np.random.seed(3), random.seed(3)
        state, loader = raywatch.track(sums={}), DataLoader(Augmented(6), 2, **options)
        return [batch.tolist() for _ in state.epochs(2) for batch in state.batches(loader)]

    alone = batches()
    assert alone == batches(num_workers=2, persistent_workers=True)
    assert len({sample[1] for batch in alone for sample in batch}) == 12
