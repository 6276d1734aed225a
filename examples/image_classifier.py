"""Trains a small CNN to read handwritten digits, then loads the trained model from the run's storage and tests it.

    python examples/image_classifier.py --cpu
    ray submit cluster.yaml examples/image_classifier.py -- --workers 4 --spares 1 --epochs 200

While it runs, try `raywatch drill digits crash`. The 1,797 images come with scikit-learn (`pip install scikit-learn`).
They are from "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak, UCI Machine Learning Repository.
"""

import argparse
import os
import time
from pathlib import Path

import ray
import ray.train
import ray.train.torch
import torch
import yaml
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import raywatch

TRAINING_IMAGES = 1280


def digits():
    """The images to train on, and those held out. Every rank loads them all, and its loader takes its share."""
    data = load_digits()
    order = torch.randperm(len(data.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(data.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(data.target)
    return [TensorDataset(images[part], labels[part]) for part in (order[:TRAINING_IMAGES], order[TRAINING_IMAGES:])]


def network():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


@torch.no_grad()
def accuracy(model, data):
    images, labels = (tensor.to(next(model.parameters()).device) for tensor in data.tensors)
    model.eval()
    return (model(images).argmax(1) == labels).float().mean().item()


def train(config):
    model = ray.train.torch.prepare_model(network())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    training, held_out = digits()
    loader = ray.train.torch.prepare_data_loader(DataLoader(training, batch_size=32, shuffle=True))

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
    parser.add_argument("--step-s", type=float, default=0.0, help="a pause in each step, to leave time for a drill")
    parser.add_argument("--name", default="digits", help="the same name again goes on from the last checkpoint")
    parser.add_argument("--storage", default=os.environ.get("RAYWATCH_STORAGE"), help="a folder or bucket for runs")
    parser.add_argument("--cpu", action="store_true", help="do not use GPUs, even if the cluster has some")
    args = parser.parse_args()

    ray.init()
    use_gpu = not args.cpu and cluster_offers_gpus()
    print(f"Training {args.name} with {args.workers} {'GPU' if use_gpu else 'CPU'} workers", flush=True)
    storage = args.storage and (args.storage if "://" in args.storage else os.path.abspath(args.storage))
    result = raywatch.FaultTolerantTrainer(
        train,
        train_loop_config={"epochs": args.epochs, "step_s": args.step_s},
        scaling_config=ray.train.ScalingConfig(num_workers=args.workers, use_gpu=use_gpu),
        run_config=ray.train.RunConfig(name=args.name, storage_path=storage),
        watch_config=raywatch.WatchConfig(spares=args.spares),
    ).fit()

    model = network()
    with result.checkpoint.as_directory() as folder:
        model.load_state_dict(torch.load(Path(folder, "model.pt"), map_location="cpu", weights_only=True))
    print(f"Finished with accuracy {accuracy(model, digits()[1]):.1%}. The model is in {result.checkpoint.path}")


if __name__ == "__main__":
    main()
