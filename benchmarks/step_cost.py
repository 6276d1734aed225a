"""Microseconds that tracking adds to a small model's step."""

import statistics
import sys
import tempfile
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.results import Results, parser
from tests.state.harness import Run, folder

ROUNDS, STEPS = 15, 400


def job():
    model = nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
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

    return timed, {"model": model, "optimizer": optimizer, "schedule": schedule, "sums": sums}


def measure(me):
    loader = DataLoader(TensorDataset(torch.randn(STEPS * 16, 32)), batch_size=16, shuffle=True)
    (plain, _), (tracked, objects) = job(), job()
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
    with tempfile.TemporaryDirectory() as path:
        sample = Run(folder(path)).finish(measure, 1)[0]
    Results(options.results, "step_cost").record({"steps": ROUNDS * STEPS, **sample}, "steps")
    return 0


if __name__ == "__main__":
    sys.exit(main())
