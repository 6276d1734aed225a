"""A survivor that waits after its update gives its weights, and the run ends as if there had been no fault."""

import contextlib
import functools
import tempfile
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, DistributedSampler

from tests.state.harness import Fault, ProcessCrew, ThreadCrew, folder
from tests.state.run import PATIENT, Run
from tests.state.test_own_state import parts, update

NEWEST = replace(PATIENT, exact_s=-1)
"""An older snapshot is never preferred for being exact."""
AFTER_THE_UPDATE = ("stepped", "zeroed", "scheduled", "summed")
OPTIMIZERS = {
    "adamw": functools.partial(AdamW, weight_decay=0.1),
    "fused": functools.partial(AdamW, fused=True),
    "amsgrad": functools.partial(Adam, amsgrad=True, weight_decay=0.1, maximize=True),
    "momentum": functools.partial(SGD, momentum=0.9, weight_decay=0.1),
    "sgd": SGD,
    "rmsprop": RMSprop,
}


@dataclass(frozen=True)
class Job:
    wait: str = "summed"
    """The point after which the ranks reduce their loss."""
    kind: str = "adamw"
    accumulate: int = 1
    overflow: int = -1
    """The batch at which the GradScaler skips the step."""
    norm: bool = False
    ema: str = ""
    """The point after which an average is updated."""
    second: str = ""
    """A second optimizer steps "with" the first, "later" after a backward pass of its own, or "rarely"."""
    clamp: str = ""
    loose: bool = False
    lr_by_hand: bool = False
    sums: bool = True
    batch_size: int = 2

    def __call__(self, me):
        torch.manual_seed(0)
        norm = nn.BatchNorm1d(100) if self.norm else nn.Identity()
        net = nn.Sequential(nn.Linear(3, 100), norm, nn.Dropout(0.2), nn.Linear(100, 1))
        model, ema, scale = me.wrap(net), AveragedModel(net), nn.Parameter(torch.ones(()))
        parameters = [*net.parameters(), *[scale] * self.loose]
        optimizer = OPTIMIZERS[self.kind](parameters[:2] if self.second else parameters, lr=0.01)
        other = SGD(parameters[2:], lr=0.01, momentum=0.5)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        scaler = torch.amp.GradScaler("cpu", init_scale=8, growth_interval=3, enabled=self.overflow >= 0)
        sums, losses, seen = {"loss": 0.0, "batches": 0}, {}, []
        objects = {"ema": ema, "schedule": schedule, "scaler": scaler} | ({"other": other} if self.second else {})
        state = me.track(model=model, optimizer=optimizer, sums=sums, **objects)
        samples = range(20 * self.accumulate * 2)
        loader = DataLoader(samples, self.batch_size, sampler=DistributedSampler(samples, me.world_size, me.rank))

        def backward(indices):
            loss = (model(torch.randn(len(indices), 3) + indices[:, None] / 40) * scale).pow(2).mean()
            me.backward(scaler.scale(loss * (torch.inf if state.batch == self.overflow else 1)), net)
            scale.grad = me.mean(scale.grad) if self.loose else None
            return loss.detach()

        def step(which):
            with me.aside():
                scaler.step(which)

        def point(name):
            me.point(name, 0, state.batch)
            if self.ema == name:
                ema.update_parameters(net)
            if self.wait == name:
                me.mean(torch.zeros(1))

        for indices in state.batches(loader):
            me.point("top", 0, state.batch)
            if self.lr_by_hand:
                optimizer.param_groups[0]["lr"] = 0.1 / (1 + state.batch)
            losses[state.batch] = backward(indices).item()
            seen.append(indices.tolist())
            if (state.batch + 1) % self.accumulate:
                continue
            step(optimizer)
            if self.second == "later":
                me.point("between", 0, state.batch)
                other.zero_grad()
                backward(indices)
            if self.second and (self.second != "rarely" or state.batch % 3 == 2):
                step(other)
                other.zero_grad()
            if self.clamp == "one value":
                net[0].weight.data[17, 1] *= 0.5
            elif self.clamp:
                net[0].weight.data.mul_(0.9)
            point("stepped")
            scaler.update()
            optimizer.zero_grad()
            point("zeroed")
            schedule.step()
            point("scheduled")
            sums["loss"] += losses[state.batch] * self.sums
            sums["batches"] += 1
            point("summed")
        tensors = [
            *parameters,
            *ema.parameters(),
            *(value for each in optimizer.state.values() for value in each.values()),
        ]
        exact = [tensor.tolist() for tensor in tensors], schedule.get_last_lr(), scaler.get_scale()
        close = [sums["loss"], *(value for buffer in net.buffers() for value in buffer.flatten().tolist())]
        return {"exact": (*exact, state.step, sums["batches"]), "close": close, "losses": losses, "seen": seen}


@functools.cache
def without_fault(job, crew=ThreadCrew):
    with tempfile.TemporaryDirectory() as path:
        return Run(folder(path), crew=crew).finish(job, 2)


def recover(storage, job, *faults, crew=ThreadCrew, deadlines=NEWEST, undone=True):
    """Returns the run, and the batches that rank 0 ran in the last attempt."""
    run = Run(storage, crew=crew, deadlines=deadlines)
    for fault in faults:
        run.fail(job, 2, fault)
    results = run.finish(job, 2)
    for result, expected in zip(results, without_fault(job, crew), strict=True):
        assert result["exact"] == expected["exact"], run.rescues
        assert result["seen"] == expected["seen"][-len(result["seen"]) :]
        if undone:
            assert result["close"] == pytest.approx(expected["close"], rel=1e-4, abs=1e-6)
            assert result["losses"] == pytest.approx({at: expected["losses"][at] for at in result["losses"]}, rel=1e-4)
    assert run.said("warning") == []
    return run, list(results[0]["losses"])


@pytest.mark.parametrize(
    ("dies", "wait"), [(dies, wait) for at, wait in enumerate(AFTER_THE_UPDATE) for dies in AFTER_THE_UPDATE[: at + 1]]
)
def test_only_the_interrupted_iteration_runs_again(storage, dies, wait):
    run, batches = recover(storage, Job(wait), Fault("kill", len(dies) % 2, dies, 0, 6))
    assert (run.rescues[0].source, batches) == ("rescue", [6, 7, 8, 9])
    assert ["sums['loss'] may differ by rounding" in note for note in run.notes] == [True]


@pytest.mark.parametrize(
    ("job", "batch", "first"),
    [
        (Job(kind="fused"), 6, 6),
        (Job(kind="amsgrad"), 6, 6),
        (Job(kind="momentum"), 6, 6),
        (Job(lr_by_hand=True), 6, 6),
        (Job(accumulate=2), 13, 12),
        (Job(overflow=5), 6, 5),
        (Job(overflow=6, kind="fused"), 6, 6),
        (Job(norm=True), 6, 6),
        (Job(second="with"), 6, 6),
        (Job(second="later"), 6, 6),
        (Job(second="rarely"), 5, 5),
        (Job(wait="stepped", ema="summed"), 6, 6),
    ],
    ids=str,
)
def test_any_kind_of_update_is_repeated_with_the_loss_that_it_had(storage, job, batch, first):
    run, batches = recover(storage, job, Fault("kill", 1, "stepped", 0, batch))
    assert (run.rescues[0].source, batches[0]) == ("rescue", first)
    assert ("running_mean" in run.notes[0]) == job.norm


@pytest.mark.parametrize("kind", ["sgd", "rmsprop"])
def test_an_update_that_cannot_be_undone_keeps_the_weights_exact_and_says_what_is_not(storage, kind):
    run, batches = recover(storage, Job(kind=kind), Fault("kill", 1, "stepped", 0, 6), undone=False)
    assert batches[0] == 6
    assert "that step's loss, sums['loss'], sums['batches'] may differ a little" in run.notes[0]


@pytest.mark.parametrize(
    ("job", "point"),
    [
        (Job(ema="stepped"), "stepped"),
        (Job(clamp="all"), "stepped"),
        (Job(clamp="one value"), "stepped"),
        (Job(loose=True), "stepped"),
        (Job(second="later"), "between"),
        (Job(second="rarely"), "stepped"),
    ],
    ids=str,
)
def test_an_update_that_is_not_whole_or_not_alone_goes_back_to_the_last_snapshot(storage, job, point):
    run, batches = recover(storage, job, Fault("kill", 1, point, 0, 6))
    assert (run.rescues[0].source, batches[0], run.notes) == ("snapshot", 1, [])
    assert "after an update" in run.rescues[0].why or "between an update" in run.rescues[0].why


@pytest.mark.parametrize(("sums", "first"), [(True, 1), (False, 6)])
def test_an_exact_snapshot_is_preferred_only_where_something_would_differ(storage, sums, first):
    run, batches = recover(storage, Job(sums=sums), Fault("kill", 1, "stepped", 0, 6), deadlines=PATIENT)
    assert (batches[0], run.notes) == (first, [])


@pytest.mark.parametrize("second", [Fault("kill", 0, "top", 0, 6), Fault("kill", 0, "zeroed", 0, 6)], ids=str)
def test_a_second_fault_in_the_repeated_iteration_goes_back_to_the_same_snapshot(storage, second):
    run, batches = recover(storage, Job(), Fault("kill", 1, "stepped", 0, 6), second)
    assert batches[0] == 6 and 6 not in run.saved_steps()


def test_a_move_in_the_repeated_iteration_ends_it_first(storage):
    _, batches = recover(storage, Job(), Fault("kill", 1, "stepped", 0, 6), Fault("move", 0, "top", 0, 6))
    assert batches[0] == 7


@pytest.mark.parametrize(("ranks", "batch_size"), [(1, 2), (1, 4), (3, 2), (2, 12)])
def test_after_a_resize_the_data_goes_on_from_what_the_rescued_weights_have_seen(storage, ranks, batch_size):
    run, order = Run(storage, deadlines=NEWEST), [each["seen"] for each in without_fault(Job())]
    run.fail(Job(), 2, Fault("kill", 1, "stepped", 0, 6))
    results = run.finish(Job(batch_size=batch_size), ranks)
    trained = [index for result in results for batch in result["seen"][1:] for index in batch]
    unseen = {index for batches in order for batch in batches[7:] for index in batch}
    assert unseen <= set(trained) and len(trained) == len(unseen)
    assert ranks == 2 or any("sums of that step are of the new ranks' batches" in note for note in run.notes)


@pytest.mark.slow
def test_real_processes_with_ddp(storage):
    run, batches = recover(storage, Job(norm=True), Fault("kill", 0, "zeroed", 0, 6), crew=ProcessCrew)
    assert (run.rescues[0].source, batches[0]) == ("rescue", 6)


class Device:
    """Plays a `SideStream`. What is queued after it has got stuck never ends."""

    stuck = False
    drain = adopt_thread = staticmethod(lambda: None)
    current = staticmethod(contextlib.nullcontext)

    def record(self):
        return [SimpleNamespace(query=lambda done=not self.stuck: done)]


def test_a_host_that_has_run_ahead_of_a_stuck_gpu_gives_the_update_before(tmp_path, storage):
    def function(me, stuck_at=None):
        model, optimizer = parts()
        state = me.track(model=model, optimizer=optimizer)
        me.attachment().rank.group.side = device = Device()
        for step in state.steps(9):
            update(me, model, optimizer)
            me.point("updated", 0, step)
            device.stuck = step == stuck_at  # in a collective, for which the host does not wait
        return model.weight.tolist()

    run = Run(storage)
    rescue = run.fail(functools.partial(function, stuck_at=5), 2, Fault("kill", 1, "updated", 0, 5))
    assert (rescue.step, rescue.source) == (5, "rescue") and "the GPU was stuck" in rescue.why
    assert run.finish(function, 2) == Run(folder(tmp_path / "whole")).finish(function, 2)
