"""Training functions whose ranks do not all hold the same."""

from pathlib import Path

import ray.train
import ray.train.torch
import torch
from torch import nn

import raywatch
from tests.runs.faults import Injector
from tests.runs.jobs import build, fingerprint

LOSSES = [5, 1, 4, 3, 6, 7, 8, 9]


def update(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(4, 16)).square().mean().backward()
    optimizer.step()


def early_stopping(config):
    """Rank 0 alone keeps the best score, and saves the best model."""
    fault, (model, optimizer) = Injector(config), build()
    best = {"loss": float("inf"), "bad": 0, "bank": torch.zeros(1_500_000)}
    state = raywatch.track(model=model, optimizer=optimizer, best=best)
    for epoch in state.epochs(len(LOSSES)):
        for _ in state.batches(range(5)):
            fault("step", state.step)
            update(model, optimizer)
        if fault.rank == 0 and LOSSES[epoch] < best["loss"]:
            best.update(loss=LOSSES[epoch], bad=0)
            best["bank"] += 1
            Path(config["folder"], "best").write_text(str(epoch))
        elif fault.rank == 0:
            best["bad"] += 1
        stop = torch.tensor(int(best["bad"] >= 3))
        torch.distributed.broadcast(stop, src=0)
        if stop:
            break
    return {"stopped": epoch, "bank": best["bank"].mean().item()}


def unprepared(config):
    """It forgets `prepare_model`."""
    torch.manual_seed(0)
    model = nn.Linear(16, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(ray.train.get_context().get_world_rank())
    for _ in raywatch.track(model=model, optimizer=optimizer).steps(20):
        update(model, optimizer)


def diverging(config):
    """The weights turn NaN in step 12: in the first `config["times"]` attempts."""
    model, optimizer = build()
    attempts = Path(config["folder"], f"attempts-{ray.train.get_context().get_world_rank()}")
    with attempts.open("a") as file:
        file.write("x")
    state = raywatch.track(model=model, optimizer=optimizer)
    for _ in state.epochs(3):
        for _ in state.batches(range(10)):
            update(model, optimizer)
            if state.step == 12 and len(attempts.read_text()) <= config["times"]:
                next(model.parameters()).data.fill_(torch.nan)
    return fingerprint(model)


def waiting(config):
    """After each update the ranks reduce their loss, which fails if one is dead, and report, which then hangs."""
    fault, (model, optimizer) = Injector(config), build()
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    state = raywatch.track(model=model, optimizer=optimizer, schedule=schedule)
    for step in state.steps(20):
        update(model, optimizer)
        fault("updated", step)
        torch.distributed.all_reduce(torch.zeros(1))
        schedule.step()
        fault("reduced", step)
        ray.train.report({"step": step})
    return fingerprint(model)
