"""A training function that reads three kinds of data at once."""

import itertools
import json
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

import raywatch
from tests.runs.faults import Injector

SIZE = 48


def accelerated(config):
    """Each rank logs every batch that it meets, so a later line replaces an earlier one of the same place."""
    from accelerate import Accelerator

    fault, accelerator = Injector(config), Accelerator(cpu=True, gradient_accumulation_steps=2)
    torch.manual_seed(0)
    model, rng = torch.nn.Linear(1, 1), np.random.default_rng(0)
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(range(SIZE), 2, shuffle=True))
    state = raywatch.track(model=model, optimizer=optimizer, rng=rng)
    numbers = state.stream(itertools.count())
    for epoch in state.epochs(2):
        for batch in state.batches(loader):
            fault("step", state.step)
            line = [epoch, state.batch, batch.tolist(), next(numbers), int(rng.integers(1000))]
            with Path(config["folder"], f"seen-{fault.rank}").open("a") as file:
                file.write(json.dumps(line) + "\n")
            with accelerator.accumulate(model):
                accelerator.backward(model(batch.float().unsqueeze(1)).square().mean())
                optimizer.step()
                optimizer.zero_grad()
    return state.step
