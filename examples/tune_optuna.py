"""Searches for a learning rate with Ray Tune and Optuna, and stops poor trials early.

    pip install 'ray[tune]' optuna
    python examples/tune_optuna.py

If the script is lost, the same command goes on with the search.
"""

import argparse
import os

import ray.train
import ray.train.torch
import torch
from ray import tune
from ray.tune.integration.ray_train import TuneReportCallback
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import raywatch


def points(count, seed):
    features = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(features, features.sin().sum(1, keepdim=True))


def train(config):
    model = ray.train.torch.prepare_model(nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=config["lr"])
    loader = ray.train.torch.prepare_data_loader(DataLoader(points(2048, seed=0), batch_size=32, shuffle=True))
    held_out, answers = (each.to(ray.train.torch.get_device()) for each in points(256, seed=1).tensors)

    state = raywatch.track(model=model, optimizer=optimizer)
    for epoch in state.epochs(config["epochs"]):
        for features, targets in state.batches(loader):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(features), targets).backward()
            optimizer.step()
        with torch.no_grad():
            ray.train.report({"epochs": epoch + 1, "loss": nn.functional.mse_loss(model(held_out), answers).item()})


def trial(config):
    """With no name, the run is named after its trial and stored beside the search."""
    raywatch.FaultTolerantTrainer(
        train,
        train_loop_config=config,
        scaling_config=ray.train.ScalingConfig(num_workers=config["workers"], use_gpu=config["gpu"]),
        run_config=ray.train.RunConfig(callbacks=[TuneReportCallback()]),
    ).fit()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--at-once", type=int, default=2, help="trials that run at the same time")
    parser.add_argument("--epochs", type=int, default=9)
    parser.add_argument("--workers", type=int, default=1, help="workers in each trial")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--name", default="search")
    storage = os.environ.get("RAYWATCH_STORAGE", os.path.expanduser("~/ray_results"))
    parser.add_argument("--storage", default=storage, help="an absolute path or a bucket")
    args = parser.parse_args()

    # A trial's process holds its run's controller, so it belongs on the head and not on a spot machine.
    on_head = tune.with_resources(trial, {"node:__internal_head__": 0.001})
    if tune.Tuner.can_restore(path := f"{args.storage}/{args.name}"):
        tuner = tune.Tuner.restore(path, on_head, resume_errored=True)
    else:
        space = {"lr": tune.loguniform(1e-4, 1e-1), "epochs": args.epochs, "workers": args.workers, "gpu": args.gpu}
        tuner = tune.Tuner(
            on_head,
            param_space=space,
            tune_config=tune.TuneConfig(
                metric="loss",
                mode="min",
                num_samples=args.trials,
                max_concurrent_trials=args.at_once,
                search_alg=OptunaSearch(),
                # Tune's own count of reports starts again when a trial is restored. The run's epochs do not.
                scheduler=ASHAScheduler(time_attr="epochs"),
            ),
            run_config=tune.RunConfig(name=args.name, storage_path=args.storage),
        )
    best = tuner.fit().get_best_result()
    print(f"The best learning rate is {best.config['lr']:.2g}, with loss {best.metrics['loss']:.3f}")


if __name__ == "__main__":
    main()
