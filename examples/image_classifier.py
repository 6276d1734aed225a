"""Trains a small CNN to tell which way the stripes in a noisy image run.

    python examples/image_classifier.py --cpu
    ray submit cluster.yaml examples/image_classifier.py -- --workers 4 --spares 1 --epochs 200

The images are generated, so nothing is downloaded. While it runs, try `raywatch drill stripes crash`.
"""

import argparse
import math
import os
import time
from pathlib import Path

import ray
import ray.train
import ray.train.torch
import torch
import yaml
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import raywatch

CLASSES, SIDE = 8, 16


def stripes(count, seed):
    """Every rank draws the same images, and its loader takes its share of them."""
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (count,), generator=random)
    angles = (labels * math.pi / CLASSES).view(-1, 1, 1, 1)
    shifts = 2 * math.pi * torch.rand(count, 1, 1, 1, generator=random)
    rows, columns = torch.meshgrid(torch.arange(SIDE), torch.arange(SIDE), indexing="ij")
    images = torch.sin(rows * angles.sin() + columns * angles.cos() + shifts)
    return TensorDataset(images + torch.randn(images.shape, generator=random), labels)


def network():
    return nn.Sequential(
        nn.Conv2d(1, 16, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, CLASSES),
    )


@torch.no_grad()
def accuracy(model, data):
    images, labels = (tensor.to(ray.train.torch.get_device()) for tensor in data.tensors)
    model.eval()
    return (model(images).argmax(1) == labels).float().mean().item()


def train(config):
    model = ray.train.torch.prepare_model(network())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    loader = DataLoader(stripes(config["images"], seed=0), batch_size=32, shuffle=True)
    loader = ray.train.torch.prepare_data_loader(loader)
    held_out = stripes(512, seed=1)

    state = raywatch.track(model=model, optimizer=optimizer)
    for epoch in state.epochs(config["epochs"]):
        model.train()
        for images, labels in state.batches(loader):
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            time.sleep(config["step_s"])
        ray.train.report({"epoch": epoch, "loss": loss.item(), "accuracy": accuracy(model, held_out)})


def cluster_offers_gpus():
    """A cluster that autoscales may have no GPU yet. `ray up` leaves the node types that it can start on the head."""
    launched = Path.home() / "ray_bootstrap_config.yaml"
    node_types = yaml.safe_load(launched.read_text()).get("available_node_types", {}) if launched.exists() else {}
    offers = [ray.cluster_resources(), *(each.get("resources", {}) for each in node_types.values())]
    return any(resources.get("GPU") for resources in offers)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--spares", type=int, default=0, help="seats to hold ready for a lost worker")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--images", type=int, default=4096, help="images in an epoch")
    parser.add_argument("--step-s", type=float, default=0.0, help="a pause in each step, to leave time for a drill")
    parser.add_argument("--name", default="stripes", help="the same name again goes on from the last checkpoint")
    parser.add_argument("--storage", default=os.environ.get("RAYWATCH_STORAGE"), help="a folder or bucket for runs")
    parser.add_argument("--cpu", action="store_true", help="do not use GPUs, even if the cluster has some")
    args = parser.parse_args()

    ray.init()
    use_gpu = not args.cpu and cluster_offers_gpus()
    print(f"Training {args.name} with {args.workers} {'GPU' if use_gpu else 'CPU'} workers", flush=True)
    storage = args.storage and (args.storage if "://" in args.storage else os.path.abspath(args.storage))
    result = raywatch.FaultTolerantTrainer(
        train,
        train_loop_config={"epochs": args.epochs, "images": args.images, "step_s": args.step_s},
        scaling_config=ray.train.ScalingConfig(num_workers=args.workers, use_gpu=use_gpu),
        run_config=ray.train.RunConfig(name=args.name, storage_path=storage),
        watch_config=raywatch.WatchConfig(spares=args.spares),
    ).fit()

    model = network()
    with result.checkpoint.as_directory() as folder:
        model.load_state_dict(torch.load(Path(folder, "model.pt"), map_location="cpu", weights_only=True))
    print(f"Finished with accuracy {result.metrics['accuracy']:.1%}. The model is in {result.checkpoint.path}")


if __name__ == "__main__":
    main()
