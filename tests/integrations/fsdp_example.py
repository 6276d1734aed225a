"""Runs examples/fsdp_language_model.py, with faults that strike before an update."""

import itertools
import sys
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_pre_hook

import raywatch
from examples import fsdp_language_model as example
from testbed import wait_until
from tests.integrations.launch import read_config
from tests.runs.faults import Injector


def train(ours, config):
    fault, updates = Injector(ours), itertools.count()
    run = Path(ours["storage"], ours["name"])

    def before_update(*_):
        step = next(updates)
        if any(each.step == step for each in fault.faults):
            # With nothing saved yet, the run would start again and restore nothing.
            with raywatch.phase("waiting for a checkpoint", timeout_s=300):
                wait_until(lambda: any(run.rglob("manifest.json")), 240, "a checkpoint")
        fault("step", step)

    register_optimizer_step_pre_hook(before_update)
    example.train(config)


if __name__ == "__main__":
    ours = read_config()
    example.train = lambda config: train(ours, config)  # Only here: the workers import the example afresh.
    sys.argv[1:] = [*ours["arguments"], "--name", ours["name"], "--storage", ours["storage"]]
    example.main()
