"""Names the tracked values that may rest on a forward pass, and so come out a little different when it is repeated."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from raywatch.checkpoint.tensors import Path, label
from raywatch.worker.objects.basic import TrackedObject
from raywatch.worker.objects.group import Group
from raywatch.worker.objects.optimizers import TrackedOptimizer
from raywatch.worker.objects.pickles import Dump, Elsewhere, loads
from raywatch.worker.step_tracker import Update
from raywatch.worker.undo import can_undo

LOSS = "that step's loss"


def find_inexact(group: Group, update: Update, before: bytes | None) -> tuple[str, ...]:
    """`before` is the rank's own state a boundary earlier: what has not changed since then is taken to be exact."""
    names = [step.name for step in update.steps]
    undone = len(set(names)) == len(names) and all(
        can_undo(group.optimizers[step.name].target, step.settings) for step in update.steps
    )
    now: dict[str, Any] = loads(update.boundary.own, on_device=False)
    then: dict[str, Any] = loads(before, on_device=False) if before else {}
    still = [path for path, tensor in update.boundary.large.items() if group.large.is_watched(path, tensor)]
    found = [
        label(path)
        for name, each in group.objects.items()
        if _may_follow_the_loss(each)
        for path, value in _changed(now.get(name), then.get(name), (name,))
        # Rounding does not move a count, such as that of the right answers, but a whole update may.
        if path not in still and not (undone and _is_count(value))
    ]
    return tuple(found if undone else [LOSS, *found])


def _may_follow_the_loss(each: TrackedObject) -> bool:
    scheduled = isinstance(each.target, LRScheduler) and not isinstance(each.target, ReduceLROnPlateau)
    return not (scheduled or isinstance(each, TrackedOptimizer) or isinstance(each.target, torch.amp.GradScaler))


def _changed(now: Any, before: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(now, dict):
        for key, value in now.items():
            yield from _changed(value, before.get(key) if isinstance(before, dict) else None, (*path, key))
    elif _holds_large(now) or _holds_large(before) or Dump(now).finish() != Dump(before).finish():
        yield path, now


def _holds_large(value: Any) -> bool:
    """A large tensor's values are not in the pickle, so it may have changed."""
    return isinstance(value, Elsewhere) or (isinstance(value, (list, tuple)) and any(map(_holds_large, value)))


def _is_count(value: Any) -> bool:
    if isinstance(value, (list, tuple, set)):
        return all(map(_is_count, value))
    if isinstance(value, Elsewhere):
        return value.kind is not None and "int" in value.kind[0]
    if isinstance(value, Tensor):
        return not (value.is_floating_point() or value.is_complex())
    return isinstance(value, (int, str, np.integer, type(None)))
