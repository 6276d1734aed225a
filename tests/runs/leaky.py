"""A user's script whose config and error hold a secret, and whose webhook is down at first."""

import json
import sys
import urllib.request
from argparse import Namespace
from pathlib import Path

import ray.train
import torch

import raywatch
from tests.integrations.chat import webhook


def train(config):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=config["args"].lr)
    state = raywatch.track(model=model, optimizer=optimizer)
    for epoch in state.epochs(2):
        for batch in state.batches([torch.ones(2)] * 3):
            if epoch:
                raise ValueError(f"cannot parse {config['urls'][0]}")
            model(batch).sum().backward()
            optimizer.step()


def main(storage, inbox):
    secret, taken = sys.stdin.read(), []
    with webhook(taken.append, refuse_first=2) as url:
        trainer = raywatch.FaultTolerantTrainer(
            train,
            train_loop_config={
                "args": Namespace(hf=secret, lr=0.1),
                "urls": [f"https://me:{secret}@data.example/a?sig={secret}"],
            },
            run_config=ray.train.RunConfig(name="leaky", storage_path=storage),
            watch_config=raywatch.WatchConfig(
                on_incident=lambda incident: urllib.request.urlopen(url, json.dumps(incident.to_dict()).encode(), 60)
            ),
        )
        try:
            trainer.fit()
        finally:
            Path(inbox).write_text(json.dumps(taken))


if __name__ == "__main__":
    main(*sys.argv[1:])
