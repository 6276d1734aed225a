"""Fits a regression to rows that Ray Data makes and streams to the workers.

    python examples/ray_data.py

Every row is trained on once an epoch, also through faults and with another number of workers.
Ray Data needs CPUs beyond the workers' own.
"""

import argparse
import os

import numpy as np
import ray.data
import ray.train
import ray.train.torch
import torch

import raywatch


def make_rows(batch):
    features = np.sin(batch["id"][:, None] * np.arange(1, 9)).astype(np.float32)
    return {"features": features, "target": features.sum(axis=1, keepdims=True)}


def train(config):
    model = ray.train.torch.prepare_model(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    shard = ray.train.get_dataset_shard("train")

    state = raywatch.track(model=model, optimizer=optimizer)
    for epoch in state.epochs(config["epochs"]):
        for batch in state.batches(shard.iter_torch_batches(batch_size=64, local_shuffle_buffer_size=512)):
            loss = torch.nn.functional.mse_loss(model(batch["features"]), batch["target"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        ray.train.report({"epoch": epoch, "loss": loss.item()})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--name", default="rows")
    parser.add_argument("--storage", default=os.environ.get("RAYWATCH_STORAGE"), help="an absolute path or a bucket")
    args = parser.parse_args()

    result = raywatch.FaultTolerantTrainer(
        train,
        train_loop_config={"epochs": args.epochs},
        datasets={"train": ray.data.range(4096, override_num_blocks=8).randomize_block_order().map_batches(make_rows)},
        scaling_config=ray.train.ScalingConfig(num_workers=args.workers, use_gpu=args.gpu),
        run_config=ray.train.RunConfig(name=args.name, storage_path=args.storage),
    ).fit()
    print(f"Finished with loss {result.metrics['loss']:.3f}. The model is in {result.checkpoint.path}")


if __name__ == "__main__":
    main()
