"""Hooks round the steps of the tracked optimizers."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from raywatch.worker.objects.group import Group


def hook_steps(group: Group, before: Callable[[str], None], after: Callable[[str], None]) -> None:
    """`before` and `after` are bound methods, and get the optimizer's tracked name."""
    for name, optimizer in group.optimizers.items():
        for stepper in optimizer.steppers():
            stepper.register_step_pre_hook(_hook(before, name))
            stepper.register_step_post_hook(_hook(after, name))


def _hook(method: Any, name: str) -> Callable[..., None]:
    """The optimizer must not keep a finished state alive, and torch.compile must not trace into the lock."""
    owner, function = weakref.ref(method.__self__), method.__func__

    def call() -> None:
        if (alive := owner()) is not None:
            function(alive, name)

    untraced = torch.compiler.disable(call)  # costs microseconds, so it is used only under torch.compile
    is_compiling = torch.compiler.is_dynamo_compiling

    def hook(optimizer: object, arguments: object, keywords: object) -> None:
        if is_compiling():
            untraced()
        elif (alive := owner()) is not None:
            function(alive, name)

    return hook
