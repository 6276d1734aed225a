"""All of a rank's tracked objects together."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from raywatch.checkpoint.side_stream import SideStream
from raywatch.checkpoint.snapshot import Position
from raywatch.checkpoint.tensors import (
    Path,
    bare,
    is_dense,
    is_finite,
    leaves,
    walk,
)
from raywatch.worker.objects import leftovers
from raywatch.worker.objects.basic import TrackedObject
from raywatch.worker.objects.kinds import adapt_all, kept_apart
from raywatch.worker.objects.large import LargeTensors
from raywatch.worker.objects.optimizers import TrackedOptimizer
from raywatch.worker.objects.pickles import Dump, QuickDump, is_plain
from raywatch.worker.objects.sharded import Chunk, Sharded
from raywatch.worker.write_watch import Reading, WriteWatch

SMALL_BYTES = 4 << 20
"""So much of one object's tensors is pickled at every step. Past that, all but tiny tensors count as large."""
TINY_BYTES = 16 << 10

Chunks = dict[str, list[Chunk]]
"""By the names of the sharded objects. Valid only until the next update."""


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
        self.objects: dict[str, TrackedObject] = adapt_all(objects)
        self.names = tuple(self.objects)
        self.apart: frozenset[str] = frozenset()
        """The objects that were found to differ between the ranks."""
        self._sort()
        self.classes = {name: type(each.target).__name__ for name, each in self.optimizers.items()}
        self.leftovers = leftovers.Leftovers(self.objects)
        self.objects[leftovers.NAME] = self.leftovers
        self.steppers = [stepper for each in self.optimizers.values() for stepper in each.steppers()]
        states = {name: each.current() for name, each in self.objects.items()}
        self.devices = {leaf.device for leaf in leaves(states) if isinstance(leaf, Tensor) and leaf.is_cuda}
        self.side: SideStream | None = None
        self.watch, self.large = WriteWatch(), LargeTensors()
        self._watched = [tensor for each in self.objects.values() for tensor in each.watched()]
        self._quick = QuickDump(SMALL_BYTES)
        self.infinite_by_design = set(self._non_finite(states))
        for name, each in self.objects.items():
            try:
                Dump([each.own(), each.shared()])
            except Exception as error:
                raise TypeError(
                    f"raywatch.track: the state of {name} cannot be pickled ({error}). "
                    f"Keep to tensors, numbers, text and containers of them"
                ) from error

    def keep_apart(self, names: frozenset[str]) -> None:
        for name in (names - self.apart) & self.objects.keys():
            self.objects[name] = kept_apart(self.objects[name])
        self.apart |= names
        self._sort()
        self.refresh()

    def _sort(self) -> None:
        self.optimizers = {name: each for name, each in self.objects.items() if isinstance(each, TrackedOptimizer)}
        self.sharded = {name: each for name, each in self.objects.items() if isinstance(each, Sharded)}

    def chunks(self) -> Chunks:
        return {name: each.chunks() for name, each in self.sharded.items()}

    def size(self) -> int:
        tensors = {id(leaf): leaf for each in self.objects.values() for leaf in leaves(each.current())}
        return sum(leaf.nbytes for leaf in tensors.values() if isinstance(leaf, Tensor) and is_dense(leaf))

    def refresh(self) -> None:
        for each in self.objects.values():
            each.refresh()
        self._watched = [tensor for each in self.objects.values() for tensor in each.watched()]
        self._quick = QuickDump(SMALL_BYTES)

    def capture(self, position: Position) -> Capture:
        own = {name: each.own() for name, each in self.objects.items()}
        quick = self._quick(own)
        pickled, large = _dump(own) if quick is None else (quick, {})
        watched = self._watched
        for path, tensor in large.items():
            changes = self.objects[path[0]].changes_in_step and not self.large.is_still(path, tensor, position.step)
            if changes or tensor.is_inference():
                large[path] = bare(tensor).clone()
            else:
                watched = [*watched, tensor]
        return Capture(position, pickled, large, self.watch.read(watched), self.side.record() if self.side else [])

    def require_finite(self, states: dict[str, Any]) -> None:
        for name, key in self._non_finite(states):
            if (name, key) not in self.infinite_by_design:
                raise NotFinite(f"{name} ({key}) held values that are not finite")

    def _non_finite(self, states: dict[str, Any]) -> list[tuple[str, str]]:
        return [
            (name, key)
            for name, each in self.objects.items()
            for key, value in each.weights(states.get(name, {}))
            if isinstance(value, Tensor) and not is_finite(value)
        ]


def _dump(own: dict[str, Any]) -> tuple[bytes, dict[Path, Tensor]]:
    """The pickle, and the large tensors that it leaves out."""
    dump = Dump(own)
    if sum(tensor.nbytes for tensor in dump.tensors) <= SMALL_BYTES:
        return dump.finish(), {}
    ids = {id(tensor) for _, tensor in _large(own)}
    # A tensor under two keys is large under both.
    return dump.finish(ids), {path: leaf for path, leaf in walk(own) if id(leaf) in ids}


def _large(own: dict[str, Any]) -> Iterator[tuple[Path, Tensor]]:
    for name, tree in own.items():
        room = SMALL_BYTES
        for path, leaf in walk(tree, (name,)):
            if isinstance(leaf, Tensor) and is_plain(leaf):
                if leaf.nbytes <= max(room, TINY_BYTES):
                    room -= leaf.nbytes
                else:
                    yield path, leaf
