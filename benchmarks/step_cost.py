"""Microseconds that tracking adds to a small model's step."""

import statistics
import sys
import tempfile
import time
from functools import partial
from itertools import islice

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.results import Results, parser
from tests.state.harness import folder
from tests.state.run import Run

TURNS, STEPS = 200, 50
TRACKED = {"a model and its optimizer": False, "also BatchNorm's buffers, a scheduler and a dict": True}


def job(extras):
    norm = nn.BatchNorm1d(64) if extras else nn.LayerNorm(64)
    model = nn.Sequential(nn.Linear(32, 64), norm, nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1000)
    sums = {"loss": torch.zeros(())}

    def timed(batches):
        began = time.thread_time()
        for (inputs,) in islice(batches, STEPS):
            optimizer.zero_grad()
            loss = model(inputs).pow(2).mean()
            loss.backward()
            optimizer.step()
            schedule.step()
            sums["loss"] += loss.detach()
        return (time.thread_time() - began) / STEPS * 1e6

    return timed, {"model": model, "optimizer": optimizer} | ({"schedule": schedule, "sums": sums} if extras else {})


def measure(me, extras):
    """Short turns, since the machine's speed drifts by more than what is to be measured."""
    loader = DataLoader(TensorDataset(torch.randn((TURNS + 1) * STEPS * 16, 32)), batch_size=16, shuffle=True)
    (plain, _), (tracked, objects) = job(extras), job(extras)
    plain_batches, tracked_batches = iter(loader), iter(me.track(**objects).batches(loader))
    _, *turns = [(plain(plain_batches), tracked(tracked_batches)) for _ in range(TURNS + 1)]
    plain_us, tracked_us = map(statistics.fmean, zip(*turns, strict=True))
    return {"plain_us": round(plain_us, 1), "added_us": round(tracked_us - plain_us, 1)}


def main(argv: list[str] | None = None) -> int:
    options = parser(__doc__).parse_args(argv)
    torch.set_num_threads(1)
    for tracked, extras in TRACKED.items():
        with tempfile.TemporaryDirectory() as path:
            sample = Run(folder(path)).finish(partial(measure, extras=extras), 1)[0]
        Results(options.results, "step_cost").record({"tracked": tracked, **sample}, "tracked")
    return 0


if __name__ == "__main__":
    sys.exit(main())
