"""Checkpoints that a release wrote open, whole, and the run ends as it did under that release.

`format_1_varied` is `varied` after a kill of rank 1 at step 6, as commit 82f81f7 wrote it. Its limit for large tensors
was lowered to 100 bytes, so that the files are small. That commit also gave `WEIGHT`, with no fault.
"""

import shutil
from collections import deque
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.state.run import Run

WEIGHT = 0.519068


def varied(me):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 2, 2), nn.Dropout(0.2)).to(memory_format=torch.channels_last)
    model.register_buffer("large", torch.zeros(40))
    model.register_buffer("small", torch.zeros(()))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    sums = {"large": [torch.zeros(40)], "recent": deque(maxlen=3)}
    state = me.track(model=model, optimizer=optimizer, schedule=schedule, sums=sums)
    for epoch in state.epochs(3):
        for batch in state.batches(range(4)):
            me.point("top", epoch, batch)
            optimizer.zero_grad()
            me.backward(model(torch.randn(3, 2, 4, 4)).square().mean(), model)
            with me.aside():
                optimizer.step()
            schedule.step()
            for tensor in (model.large, model.small, sums["large"][0]):
                tensor += 1
            sums["recent"].append(state.step)
    counts = [tensor.mean().item() for tensor in (model.large, model.small, sums["large"][0])]
    return model[0].weight.abs().sum().item(), counts, sums["recent"]


def test_format_1_with_large_tensors_a_lost_rank_and_no_strides(storage):
    shutil.copytree(Path(__file__).parent / "format_1_varied", storage.path)
    run = Run(storage)
    assert run.finish(varied, 2) == [(pytest.approx(WEIGHT, rel=1e-5), [12, 12, 12], deque([9, 10, 11]))] * 2
    assert (run.snapshots.start_step, run.said("warning")) == (6, [])
