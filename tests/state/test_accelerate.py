"""A loop over Accelerate's prepared model, optimizer, scheduler and loader."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from tests.state.harness import Fault, ProcessCrew
from tests.state.test_other_data import through

SIZE = 43


class Rows(IterableDataset):
    def __iter__(self):
        return iter(range(SIZE))


def train(me, data, tracks=True, seedable=False):
    from accelerate import Accelerator, DataLoaderConfiguration

    size = str(me.world_size)
    os.environ.update(RANK=str(me.rank), LOCAL_RANK=str(me.rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    torch.manual_seed(0)
    settings = DataLoaderConfiguration(use_seedable_sampler=seedable)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3, dataloader_config=settings)
    model = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout(0.0 if seedable else 0.5))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    torch.manual_seed(1 + me.rank * (not seedable))
    loader = DataLoader(data, 2, shuffle=not isinstance(data, IterableDataset))
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    log = {"seen": []}
    state = tracks and me.track(model=model, optimizer=optimizer, scheduler=scheduler, log=log)
    for epoch in state.epochs(2) if tracks else range(2):
        for batch in state.batches(loader) if tracks else loader:
            me.point("top", epoch, tracks and state.batch)
            rows = [None] * me.world_size
            dist.all_gather_object(rows, batch.tolist())
            with accelerator.accumulate(model):
                accelerator.backward(model(batch.float().unsqueeze(1) / SIZE).square().mean())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            log["seen"].append((epoch, [each for row in rows for each in row], accelerator.sync_gradients))
    return log["seen"], [parameter.tolist() for parameter in model.parameters()]


def plain_then_tracked(me, data):
    return train(me, data, tracks=False, seedable=True), train(me, data, seedable=True)


pytestmark = pytest.mark.slow
run = partial(through, crew=ProcessCrew)


@pytest.mark.parametrize("data", [range(SIZE), Rows()], ids=["map-style", "iterable"])
def test_it_trains_as_it_would_with_no_fault_and_with_no_tracking(tmp_path, data):
    function = partial(plain_then_tracked, data=data)
    plain, tracked = run(tmp_path / "whole", function, 2)[0]
    assert tracked == plain
    faults = Fault("kill", 1, "top", 0, 7), Fault("move", 0, "top", 1, 9)
    resumed, faulted = run(
        tmp_path / "faults", partial(train, data=data, seedable=True), *((2, each) for each in faults), 2
    )
    assert resumed == plain
    assert [rescue.step for rescue in faulted.rescues] == [2, 7]


def test_a_resize_skips_and_repeats_no_sample(tmp_path):
    attempts = (2, Fault("kill_node", 1, "top", 0, 4)), (1, Fault("move", 0, "top", 0, 6)), 2
    (seen, _), _ = run(tmp_path, partial(train, data=range(SIZE)), *attempts)
    for epoch in range(2):
        samples = [sample for at, batch, _ in seen if at == epoch for sample in batch]
        assert sorted(samples[:SIZE]) == list(range(SIZE))
        assert len(samples) - SIZE < 4  # Accelerate's own padding
        assert [updates for at, _, updates in seen if at == epoch][-1]
