"""The training function of `benchmarks.restarts`.

Its config has `kind`, the model's shape, `watched`, `saves` (the steps after which Ray Train saves) and `sleep_s`.
"""

import itertools
import time
from pathlib import Path

import ray.train
import ray.train.torch
import torch
import torch.distributed as dist
from torch import nn

import raywatch
from benchmarks.jobs import common
from benchmarks.jobs.model import Transformer, compile_blocks
from benchmarks.jobs.sharded import ShardedJob
from benchmarks.jobs.transformer import Config, Job


class Leaving(Exception):
    """Ray Train restarts the job on it at once, and would otherwise wait for the notice's deadline."""


class CompiledJob(Job):
    def distribute(self, model: Transformer) -> nn.Module:
        compile_blocks(model, self.probe)
        return super().distribute(model)


class SmallJob(Job):
    """The 1 MB model, whose step is mostly a sleep."""

    def __init__(self, config: Config) -> None:
        self.probe = common.Probe(config["folder"], ray.train.get_context().get_world_rank())
        self.model = ray.train.torch.prepare_model(common.build_model())
        self.optimizer = common.build_optimizer(self.model)

    def iterate(self, step: int) -> None:
        self.probe.obey("step", step)
        common.compute_gradients(self.model)
        self.optimizer.step()
        self.probe.log("step", step + 1)


class WholeCheckpoints:
    """Rank 0 writes straight to shared storage, since `report` would copy the file once more."""

    def __init__(self, job: Job) -> None:
        self._job, self._path = job, Path(job.probe.folder, "state.pt")

    def load(self) -> int:
        if not self._path.exists():
            return 0
        return common.load_state(self._job.model, self._job.optimizer, torch.load(self._path, mmap=True))

    def save(self, step: int, in_background: bool) -> None:
        if self._job.probe.rank == 0:
            common.save_atomically(common.gather_state(self._job.model, self._job.optimizer, step), self._path)
        dist.barrier()
        self._job.probe.log("saved", step)


def train(config: Config) -> None:
    if config["kind"] == "huggingface":
        with common.Probe(config["folder"], ray.train.get_context().get_world_rank()).timing("imports"):
            from benchmarks.jobs import gpt2
        gpt2.train(config)
        return
    job = {"ddp": Job, "compiled": CompiledJob, "fsdp": ShardedJob, "small": SmallJob}[config["kind"]](config)
    (tracked if config["watched"] else untracked)(job, config)


def tracked(job: Job, config: Config) -> None:
    state = raywatch.track(model=job.model, optimizer=job.optimizer)
    for step in state.steps(common.FOREVER):
        time.sleep(config["sleep_s"])
        job.iterate(step)
        if isinstance(job, ShardedJob):
            job.probe.log("stride", step + 1, str(snapshot_stride(step + 1)))


def snapshot_stride(step: int) -> int:
    """If a routine snapshot follows this step, the steps to the next, which a short run could not show. Or else 0."""
    from raywatch.worker.attachment import current_attachment

    schedule = current_attachment().rank.snapshots._schedule
    return schedule.stride if schedule.is_due(step) and not schedule.urgent else 0


def untracked(job: Job, config: Config) -> None:
    if isinstance(job, ShardedJob):
        from benchmarks.jobs.dcp import ShardedCheckpoints

        checkpoints = ShardedCheckpoints(job)
    else:
        checkpoints = WholeCheckpoints(job)
    first = checkpoints.load()
    for step in itertools.count(first):
        time.sleep(config["sleep_s"])
        job.iterate(step)
        if ray.train.get_preemption_info():
            checkpoints.save(step + 1, in_background=False)
            raise Leaving
        if step + 1 in config["saves"]:
            checkpoints.save(step + 1, in_background=True)
