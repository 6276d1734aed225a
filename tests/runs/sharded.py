"""The sharded jobs as training functions."""

import hashlib

import raywatch
from tests.runs.faults import Injector
from tests.runs.jobs import pace
from tests.state.sharded_jobs import build, loader_for, weights_of


def train(config):
    """Four steps an epoch."""
    fault, built = Injector(config), build(config["kind"])
    loader = loader_for(built)
    state = raywatch.track(**built.tracked)
    fault("restored")
    for _ in state.epochs(config.get("epochs", 6)):
        for batch in state.batches(loader):
            fault("step", state.step)
            built.step(batch, lambda point: fault(point, state.step))
            pace(config)
    return fingerprint(weights_of(built))


def fingerprint(weights):
    return hashlib.sha256(repr(weights).encode()).hexdigest()
