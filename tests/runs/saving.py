"""Training functions whose reports and checkpoints must not be lost."""

import math
import tempfile
import time
from pathlib import Path

import ray.train
import torch

import raywatch
from tests.runs.faults import Injector
from tests.runs.jobs import BATCH, build, fingerprint, pace

VAL_LOSSES = (5.0, 1.0, 4.0, 2.0, 6.0, 7.0)


def train_step(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(BATCH, 16)).square().mean().backward()
    optimizer.step()


def by_hand(config):
    """Saves and resumes by itself. Returns the epoch that it began with."""
    fault, start = Injector(config), 0
    model, optimizer = build()
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            start = torch.load(Path(folder, "state.pt"))["epoch"] + 1
            fault("data")
    for epoch in range(start, config.get("epochs", 4)):
        fault("epoch", epoch)
        train_step(model, optimizer)
        with tempfile.TemporaryDirectory() as folder:
            torch.save({"epoch": epoch}, Path(folder, "state.pt"))
            checkpoint = ray.train.Checkpoint.from_directory(folder) if fault.rank == 0 else None
            loss = math.nan if epoch >= config.get("nan_from", 99) else VAL_LOSSES[epoch]
            ray.train.report({"epoch": epoch, "val_loss": loss}, checkpoint, f"epoch-{epoch}")
            fault("reported", epoch)
    return start


def uploading(config):
    """Only rank 0 uploads, in the background, and its upload ends only when rank 1 has got past its own report."""
    past = Path(config["folder"], "past")

    def upload(checkpoint, name):
        while not past.exists():
            time.sleep(0.01)
        return ray.train.get_context().get_storage().persist_current_checkpoint(checkpoint, name)

    if ray.train.get_context().get_world_rank() == 0:
        folder = tempfile.mkdtemp()
        Path(folder, "state").touch()
        checkpoint, mode = ray.train.Checkpoint.from_directory(folder), ray.train.CheckpointUploadMode.ASYNC
        ray.train.report({}, checkpoint, "uploaded", checkpoint_upload_mode=mode, checkpoint_upload_fn=upload)
    else:
        ray.train.report({})
        past.touch()


def scored(config):
    """10 steps an epoch. Each report has the fingerprint of the weights that it scores."""
    fault = Injector(config)
    model, optimizer = build()
    state = raywatch.track(model=model, optimizer=optimizer)
    for epoch in state.epochs(config.get("epochs", len(VAL_LOSSES))):
        for batch in state.batches(range(10)):
            fault("step", state.step)
            train_step(model, optimizer)
            fault("updated", 10 * epoch + batch + 1)
            pace(config)
            if config.get("report_steps"):
                ray.train.report({"step": state.step})
        ray.train.report({"epoch": epoch, "val_loss": VAL_LOSSES[epoch], "weights": fingerprint(model)})
        fault("reported", epoch)
    return fingerprint(model)


def deserted(config):
    """Rank 1 gets a notice and never reports again. Rank 0 saves without it."""
    fault = Injector(config)
    if ray.train.get_checkpoint():
        return "resumed"
    fault("ready")
    while not ray.train.get_preemption_info():
        time.sleep(0.1)
    if fault.rank == 0:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "state").touch()
            ray.train.report({}, ray.train.Checkpoint.from_directory(folder))
        fault("reported")
    return time.sleep(600)
