"""A tracked run without end. A worker whose process id names a file in the storage meets a hardware fault."""

import os
import sys
import time
from pathlib import Path

import ray.train.torch
import torch

import raywatch


def train(config):
    model = ray.train.torch.prepare_model(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    state = raywatch.track(model=model, optimizer=optimizer)
    for _ in state.steps(10**9):
        if Path(config["storage"], str(os.getpid())).exists():
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        time.sleep(0.1)


if __name__ == "__main__":
    raywatch.FaultTolerantTrainer(
        train,
        train_loop_config={"storage": sys.argv[1]},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(name="ailing", storage_path=sys.argv[1]),
    ).fit()
