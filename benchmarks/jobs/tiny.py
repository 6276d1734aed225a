"""Tiny steps, plain and tracked by turns in one process, since the machine's speed drifts by more than they differ."""

import json
import statistics
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import ray.train
import ray.train.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import raywatch
from benchmarks.jobs import common

STEPS_IN_TURN, BATCH = 50, 16


def build(extras: bool) -> tuple[Callable[[Iterator], float], dict[str, Any]]:
    """Returns what to track, and a function that takes a turn and gives the thread's CPU microseconds a step."""
    norm = nn.BatchNorm1d(64) if extras else nn.LayerNorm(64)
    layers = nn.Sequential(nn.Linear(32, 64), norm, nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))
    model = ray.train.torch.prepare_model(layers)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1000)
    sums = {"loss": torch.zeros(())}

    def turn(batches: Iterator) -> float:
        began = time.thread_time()
        for (inputs,) in islice(batches, STEPS_IN_TURN):
            optimizer.zero_grad()
            loss = model(inputs).pow(2).mean()
            loss.backward()
            optimizer.step()
            schedule.step()
            sums["loss"] += loss.detach()
        return (time.thread_time() - began) / STEPS_IN_TURN * 1e6

    return turn, {"model": model, "optimizer": optimizer} | ({"schedule": schedule, "sums": sums} if extras else {})


def by_turns(config: dict[str, Any]) -> None:
    rank, turns = ray.train.get_context().get_world_rank(), config["turns"]
    data = TensorDataset(torch.randn((turns + 2) * STEPS_IN_TURN * BATCH, 32))
    loader = DataLoader(data, batch_size=BATCH, shuffle=True)
    (plain, _), (tracked, objects) = build(config["extras"]), build(config["extras"])
    plain_batches, tracked_batches = iter(loader), iter(raywatch.track(**objects).batches(loader))
    _, *pairs = [(plain(plain_batches), tracked(tracked_batches)) for _ in range(turns + 1)]
    plain_us, tracked_us = map(statistics.fmean, zip(*pairs, strict=True))
    figures = {"plain_us": plain_us, "added_us": tracked_us - plain_us, "steps": turns * STEPS_IN_TURN}
    common.Probe(config["folder"], rank).log("figures", 0, json.dumps(figures))
