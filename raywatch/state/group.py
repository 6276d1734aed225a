"""All of a rank's tracked objects together."""

import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raywatch.state.cuda import SideStream, wait_for
from raywatch.state.objects import Capture, TrackedOptimizer, adapt
from raywatch.state.snapshot import LoaderState, Position, Snapshot
from raywatch.state.tensors import Array, HostCopy, dumps, is_dense, is_finite, leaves, loads, plain, to_tensors


class Mark(NamedTuple):
    """A boundary, with the small state as it was there."""

    position: Position
    own: dict[str, Any]
    loader: LoaderState | None
    events: list[torch.cuda.Event]


class Spoilt(Exception):
    """The state cannot be had. The message is a clause that says why."""


class Group:
    def __init__(self, objects: dict[str, Any]) -> None:
        if not objects:
            raise TypeError("raywatch.track needs something to track, as in track(model=model, optimizer=optimizer)")
        self._objects = {name: adapt(name, target) for name, target in objects.items()}
        optimizers = {name: each for name, each in self._objects.items() if isinstance(each, TrackedOptimizer)}
        self._classes = {name: type(each.target).__name__ for name, each in optimizers.items()}
        self.steppers = [stepper for each in optimizers.values() for stepper in each.steppers()]
        states = {name: each.current() for name, each in self._objects.items()}
        self.devices = {leaf.device for leaf in leaves(states) if isinstance(leaf, Tensor) and leaf.is_cuda}
        self.side: SideStream | None = None
        self._infinite_by_design = set(self._non_finite(states))
        for name, each in self._objects.items():
            try:
                dumps(each.capture().own, HostCopy(None, 0))
            except Exception as error:
                raise TypeError(
                    f"raywatch.track: the state of {name} cannot be pickled ({error}). "
                    f"Keep to tensors, numbers, text and containers of them"
                ) from error

    def size(self) -> int:
        tensors = {id(leaf): leaf for each in self._objects.values() for leaf in leaves(each.current())}
        return sum(leaf.nbytes for leaf in tensors.values() if isinstance(leaf, Tensor) and is_dense(leaf))

    def refresh(self) -> None:
        for each in self._objects.values():
            each.refresh()

    def capture(self, position: Position, loader: LoaderState | None) -> tuple[Mark, dict[str, Capture]]:
        captures = {name: each.capture() for name, each in self._objects.items()}
        own = {name: capture.own for name, capture in captures.items()}
        return Mark(position, own, loader, self.side.record() if self.side else []), captures

    def pickle_own(self, mark: Mark, timeout_s: float) -> bytes:
        deadline = time.monotonic() + timeout_s
        for event in mark.events:
            wait_for(event, deadline)
        return dumps(mark.own, HostCopy(self.side, deadline))

    def copy(self, mark: Mark, captures: dict[str, Capture], timeout_s: float, reuse: Any = None) -> Snapshot:
        """The whole state in host memory. The caller sees to it that no update runs meanwhile."""
        to_host = HostCopy(self.side, time.monotonic() + timeout_s, reuse)
        common = self.pickle_own(mark, timeout_s)
        states = {name: plain(each.complete(captures[name]), to_host) for name, each in self._objects.items()}
        for name, capture in captures.items():
            if capture.spoilt():
                raise Spoilt(f"{name} was changed outside an optimizer's step")
        return Snapshot(mark.position, states, self._classes, common, {})

    def require_finite(self, snapshot: Snapshot) -> None:
        for name, key in self._non_finite(snapshot.states):
            if (name, key) not in self._infinite_by_design:
                raise Spoilt(f"{name} ({key}) held values that are not finite")

    def require_alike(self, snapshot: Snapshot) -> None:
        found = [f"{name} was not tracked before" for name in self._objects if name not in snapshot.states]
        found += [f"{name} is no longer tracked" for name in snapshot.states if name not in self._objects]
        for name, each in self._objects.items():
            before, now = snapshot.optimizers.get(name), self._classes.get(name)
            if name in snapshot.states and before != now:
                found.append(f"{name} was {before or 'no optimizer'} and is now {now or 'no optimizer'}")
            elif name in snapshot.states:
                found += [f"{name}: {what}" for what in each.differences(to_tensors(snapshot.states[name]))]
        if found:
            more = f"; and {len(found) - 10} more" if len(found) > 10 else ""
            raise ValueError(
                f"This run's checkpoint (step {snapshot.position.step:,}) is of another model: {'; '.join(found[:10])}"
                f"{more}. Nothing was overwritten. Give the run another name with RunConfig(name=...)"
            )

    def restore(self, snapshot: Snapshot, own: bytes | None) -> None:
        owns = loads(own or snapshot.common)
        for name, each in self._objects.items():
            each.restore(to_tensors(snapshot.states[name]), owns[name])
        self.refresh()

    def _non_finite(self, states: dict[str, Any]) -> list[tuple[str, str]]:
        return [
            (name, key)
            for name, each in self._objects.items()
            for key, value in each.weights(states[name])
            if isinstance(value, (Array, Tensor))
            and not is_finite(value.tensor() if isinstance(value, Array) else value)
        ]
