"""All of a rank's tracked objects together."""

import operator
import time
from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raywatch.checkpoint.side_stream import SideStream, wait_for
from raywatch.checkpoint.snapshot import Position, Snapshot
from raywatch.checkpoint.tensors import (
    Array,
    HostCopy,
    Path,
    bare,
    is_dense,
    is_finite,
    leaves,
    plain,
    to_bytes,
    to_tensors,
    walk,
)
from raywatch.worker.fingerprints import Reading, WriteWatch
from raywatch.worker.objects import leftovers
from raywatch.worker.objects.basic import TrackedModule, TrackedObject
from raywatch.worker.objects.kinds import adapt
from raywatch.worker.objects.optimizers import TrackedOptimizer
from raywatch.worker.objects.pickles import Dump, Elsewhere, fill, is_plain, loads

SMALL_BYTES = 4 << 20
"""So much of one object's tensors is pickled at every step. Past that, all but tiny tensors count as large."""
TINY_BYTES = 16 << 10


class Capture(NamedTuple):
    """A rank's state at a boundary. Valid only until the next update."""

    position: Position
    own: bytes
    large: dict[Path, Tensor]
    """The tensors whose values `own` leaves out."""
    reading: Reading
    events: list[torch.cuda.Event]


class Spoilt(Exception):
    """The state cannot be had. The message is a clause that says why."""


class NotFinite(Spoilt):
    pass


WRITTEN_OUTSIDE = "the loop changes the weights outside an optimizer's step"


class Group:
    def __init__(self, objects: dict[str, Any]) -> None:
        if not objects:
            raise TypeError("raywatch.track needs something to track, as in track(model=model, optimizer=optimizer)")
        self.objects: dict[str, TrackedObject] = {name: adapt(name, target) for name, target in objects.items()}
        self.names = tuple(self.objects)
        self.optimizers = {name: each for name, each in self.objects.items() if isinstance(each, TrackedOptimizer)}
        self._classes = {name: type(each.target).__name__ for name, each in self.optimizers.items()}
        self.leftovers = leftovers.Leftovers(self.objects)
        self.objects[leftovers.NAME] = self.leftovers
        self.steppers = [stepper for each in self.optimizers.values() for stepper in each.steppers()]
        states = {name: each.current() for name, each in self.objects.items()}
        self.devices = {leaf.device for leaf in leaves(states) if isinstance(leaf, Tensor) and leaf.is_cuda}
        self.side: SideStream | None = None
        self._watch = WriteWatch()
        self._infinite_by_design = set(self._non_finite(states))
        for name, each in self.objects.items():
            try:
                Dump([each.own(), each.shared()])
            except Exception as error:
                raise TypeError(
                    f"raywatch.track: the state of {name} cannot be pickled ({error}). "
                    f"Keep to tensors, numbers, text and containers of them"
                ) from error

    def size(self) -> int:
        tensors = {id(leaf): leaf for each in self.objects.values() for leaf in leaves(each.current())}
        return sum(leaf.nbytes for leaf in tensors.values() if isinstance(leaf, Tensor) and is_dense(leaf))

    def refresh(self) -> None:
        for each in self.objects.values():
            each.refresh()

    def capture(self, position: Position) -> Capture:
        own = {name: each.own() for name, each in self.objects.items()}
        dump = Dump(own)
        large = dict(_large(own)) if sum(tensor.nbytes for tensor in dump.tensors) > SMALL_BYTES else {}
        if large:  # A tensor under two keys is large under both.
            ids = {id(tensor) for tensor in large.values()}
            large = {path: leaf for path, leaf in walk(own) if id(leaf) in ids}
        pickled = dump.finish({id(tensor) for tensor in large.values()})
        watched = [tensor for each in self.objects.values() for tensor in each.watched()]
        for path, tensor in large.items():
            if self.objects[path[0]].changes_in_step or tensor.is_inference():
                large[path] = bare(tensor).clone()
            else:
                watched.append(tensor)
        return Capture(position, pickled, large, self._watch.read(watched), self.side.record() if self.side else [])

    def copy(self, capture: Capture, timeout_s: float, reuse: Any = None) -> Snapshot:
        """The whole state in host memory. The caller sees to it that no update runs meanwhile."""
        deadline = time.monotonic() + timeout_s
        for event in capture.events:
            wait_for(event, deadline)
        to_host = HostCopy(self.side, deadline, reuse)
        own = fill(loads(capture.own, on_device=False), lambda path, _: capture.large[path])
        shared = {name: each.shared() for name, each in self.objects.items()}
        states = {name: plain(each.complete(own[name], shared[name]), to_host) for name, each in self.objects.items()}
        if not states[leftovers.NAME]:
            del states[leftovers.NAME]
        if capture.reading.written() or capture.reading.differs_from(to_host):
            raise Spoilt(WRITTEN_OUTSIDE)
        # A module takes its parameters' values into the tensors that it has, so only odd ones need more than those.
        for name, each in self.objects.items():
            if isinstance(each, TrackedModule):
                shared[name] = {key: value for key, value in shared[name].items() if not is_dense(value)}
        in_files = {id(leaf) for _, leaf in walk(shared) if isinstance(leaf, Tensor)}
        exact = Dump(shared).finish(in_files, lambda tensors: to_bytes([to_host.once(each) for each in tensors]))
        return Snapshot(capture.position, states, self._classes, capture.own, {}, exact)

    def require_finite(self, states: dict[str, Any]) -> None:
        for name, key in self._non_finite(states):
            if (name, key) not in self._infinite_by_design:
                raise NotFinite(f"{name} ({key}) held values that are not finite")

    def require_alike(self, snapshot: Snapshot) -> None:
        saved = [name for name in snapshot.states if name != leftovers.NAME]
        found = [f"{name} was not tracked before" for name in self.names if name not in saved]
        found += [f"{name} is no longer tracked" for name in saved if name not in self.names]
        for name in (name for name in self.names if name in saved):
            before, now = snapshot.optimizers.get(name), self._classes.get(name)
            if before != now:
                found.append(f"{name} was {before or 'no optimizer'} and is now {now or 'no optimizer'}")
            else:
                differences = self.objects[name].differences(to_tensors(snapshot.states[name]))
                found += [f"{name}: {what}" for what in differences]
        if found:
            more = f"; and {len(found) - 10} more" if len(found) > 10 else ""
            raise ValueError(
                f"This run's checkpoint (step {snapshot.position.step:,}) is of another model: {'; '.join(found[:10])}"
                f"{more}. Nothing was overwritten. Give the run another name with RunConfig(name=...)"
            )

    def restore(self, snapshot: Snapshot, own: dict[str, Any]) -> None:
        """`own` is this rank's part, in which the large tensors that all ranks share are still to be filled in."""
        states = to_tensors(snapshot.states)

        def from_files(path: Path, tensor: Elsewhere) -> Tensor:
            return tensor.place(reduce(operator.getitem, path, states))

        exact = fill(loads(snapshot.exact), from_files) if snapshot.exact else {}
        modules = {name: each for name, each in self.objects.items() if isinstance(each, TrackedModule)}
        recast = any(each.has_other_dtypes(states[name]) for name, each in modules.items())
        for name, each in self.objects.items():
            if name in own:
                shared = states.get(name)
                if isinstance(each, TrackedModule):
                    shared = {**shared, **exact.get(name, {})}
                elif isinstance(each, TrackedOptimizer):
                    shared = exact.get(name) or each.own_copy(shared)
                (each.restore_recast if recast else each.restore)(fill(own[name], from_files, (name,)), shared)
        self.refresh()

    def _non_finite(self, states: dict[str, Any]) -> list[tuple[str, str]]:
        return [
            (name, key)
            for name, each in self.objects.items()
            for key, value in each.weights(states.get(name, {}))
            if isinstance(value, (Array, Tensor))
            and not is_finite(value.tensor() if isinstance(value, Array) else value)
        ]


def _large(own: dict[str, Any]) -> Iterator[tuple[Path, Tensor]]:
    for name, tree in own.items():
        room = SMALL_BYTES
        for path, leaf in walk(tree, (name,)):
            if isinstance(leaf, Tensor) and is_plain(leaf):
                if leaf.nbytes <= max(room, TINY_BYTES):
                    room -= leaf.nbytes
                else:
                    yield path, leaf
