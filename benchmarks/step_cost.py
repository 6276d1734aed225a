"""Microseconds that tracking adds to a small model's step."""

import statistics
import sys
import tempfile
import time
from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.results import Results, parser
from tests.state.harness import Run, folder

ROUNDS, STEPS = 25, 400
TRACKED = {"a model and its optimizer": False, "also BatchNorm's buffers, a scheduler and a dict": True}


def job(extras):
    norm = nn.BatchNorm1d(64) if extras else nn.LayerNorm(64)
    model = nn.Sequential(nn.Linear(32, 64), norm, nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1000)
    sums = {"loss": torch.zeros(())}

    def timed(batches):
        began = time.thread_time()
        for (inputs,) in batches:
            optimizer.zero_grad()
            loss = model(inputs).pow(2).mean()
            loss.backward()
            optimizer.step()
            schedule.step()
            sums["loss"] += loss.detach()
        return (time.thread_time() - began) / STEPS * 1e6

    return timed, {"model": model, "optimizer": optimizer} | ({"schedule": schedule, "sums": sums} if extras else {})


def measure(me, extras):
    loader = DataLoader(TensorDataset(torch.randn(STEPS * 16, 32)), batch_size=16, shuffle=True)
    (plain, _), (tracked, objects) = job(extras), job(extras)
    state, rounds = me.track(**objects), []
    for _ in state.epochs(ROUNDS):
        me.wait_for_storage()
        rounds.append((plain(loader), tracked(state.batches(loader))))
    return {
        "plain_us": round(statistics.median(plain for plain, _ in rounds), 1),
        "tracked_us": round(statistics.median(tracked for _, tracked in rounds), 1),
        "added_us": round(statistics.median(tracked - plain for plain, tracked in rounds), 1),
    }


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
