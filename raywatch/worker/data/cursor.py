"""One epoch of the user's data, from any position in it."""

import pickle
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

import torch
from torch.utils.data import DataLoader

from raywatch.checkpoint.snapshot import LoaderState, Position
from raywatch.worker.data import order
from raywatch.worker.data.passes import Item, Pass, Reader, at_most, rewound, with_last
from raywatch.worker.data.seeds import PARTS, Seeds, Use, reseed
from raywatch.worker.data.set_epoch import EpochSetter
from raywatch.worker.data.twin import TwinLoader

__all__ = ["Data", "Pass"]


class Data:
    """Opens passes over loaders."""

    def __init__(self, seeds: Seeds, reader: Reader) -> None:
        self._seeds, self._reader, self._world_size = seeds, reader, reader.world_size
        self.look_ahead = False
        """Every kind of data is read one batch ahead, so that `Item.last` is always right."""
        self._twin, self._epochs = TwinLoader(), EpochSetter()
        self._left: bytes | None = None

    def begin_loop(self) -> None:
        self._twin, self._left = TwinLoader(), None

    def resume_before(self, epoch: int) -> None:
        self._epochs.resume_before(epoch, self._seeds.values)

    def end_epoch(self) -> None:
        self._seeds.end_epoch()
        self._epochs.end_epoch(self._seeds.values)

    def carried_into(self, epoch: int) -> LoaderState | None:
        """A stateful loader as its last pass left it. After a `break`, a stream may go on from there."""
        return None if self._left is None else LoaderState(epoch, 0, self._left)

    def open(self, data: Iterable, at: Position, saved: LoaderState | None, limit: int | None = None) -> Pass:
        opened = self._open(data, at, saved)
        return opened if limit is None else opened._replace(items=at_most(opened.items, limit - opened.start.batch))

    def _open(self, data: Iterable, at: Position, saved: LoaderState | None) -> Pass:
        if isinstance(data, range):
            self._seeds.begin_pass(at.epoch, {})
            items = (Item(index, index == data[-1]) for index in data[at.batch :])
            return Pass(at._replace(world_size=self._world_size), items)
        # Ray's wrapper reads one batch ahead, which would blur positions and seeds. So go to the loader inside.
        wrapped = hasattr(data, "_dataloader") and hasattr(data, "_move_to_device")
        loader: Any = data._dataloader if wrapped else data  # type: ignore[attr-defined]
        bases = self._begin_pass(loader, at)
        if hasattr(loader, "open_pass"):  # Ray Data, which keeps its own position
            opened = loader.open_pass(at, saved, bases)
        elif order.is_indexed(loader):
            opened = self._open_indexed(loader, at, bases)
        elif hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
            opened = self._open_stateful(loader, at, bases, saved)
        else:
            note = (
                f"this data ({type(getattr(loader, 'dataset', loader)).__name__}) restarts its epoch after a fault, "
                f"while the model keeps its step. A map-style DataLoader, or a loader with state_dict, would go on "
                f"from the very next batch"
            )
            marked = with_last(iter(loader)) if self.look_ahead else ((batch, False) for batch in loader)
            opened = Pass(rewound(at), (Item(*each) for each in marked), note=note)
        batcher = getattr(loader, "batch_sampler", None)
        batch_size = getattr(loader if batcher is None else batcher, "batch_size", None)
        return opened._replace(
            start=opened.start._replace(world_size=self._world_size),
            items=_on_device(opened.items, data) if wrapped else opened.items,
            global_batch_size=batch_size * self._world_size if isinstance(batch_size, int) else None,
        )

    def _begin_pass(self, loader: Any, at: Position) -> dict[str, int]:
        parts = _parts_of(loader)
        self._epochs.begin_pass(parts, at.epoch, self._seeds.values)
        generators = {name: getattr(part, "generator", None) for name, part in parts.items()}
        return self._seeds.begin_pass(
            at.epoch, {name: each for name, each in generators.items() if isinstance(each, torch.Generator)}
        )

    def _open_stateful(self, loader: Any, at: Position, bases: dict[str, int], saved: LoaderState | None) -> Pass:
        note, resized = None, at.world_size != self._world_size
        if at.batch and resized:
            note = "the number of workers has changed, so this loader's saved states do not fit: its epoch starts again"
            at = rewound(at)
        if saved is not None and (saved.epoch != at.epoch or saved.batch > at.batch or resized):
            saved = None

        def items() -> Iterator[tuple[Any, LoaderState]]:
            if saved is not None:
                loader.load_state_dict(pickle.loads(saved.pickled))
            if saved is not None and not saved.batch:
                iter(loader)  # stands for the last epoch's pass: a loader takes up its state only when iterated
                self._epochs.begin_pass(_parts_of(loader), at.epoch, self._seeds.values)
                self._seeds.reseed_iterator(bases, at.epoch)
            batches = iter(loader)
            for number in count(saved.batch if saved else 0):
                reseed(bases, Use.LOAD, at.epoch, number)
                try:
                    batch = next(batches)
                except StopIteration:
                    self._left = pickle.dumps(loader.state_dict())
                    return
                if number >= at.batch:
                    self._left = pickle.dumps(loader.state_dict())
                    yield batch, LoaderState(at.epoch, number + 1, self._left)

        marked = (Item(batch, last, 0, state) for (batch, state), last in with_last(items()))
        return Pass(at, marked, saved or self.carried_into(at.epoch), note=note)

    def _open_indexed(self, loader: DataLoader, at: Position, bases: dict[str, int]) -> Pass:
        note = None
        sampler, size = order.sampler_of(loader), order.shared_size(loader, self._world_size)
        if at.batch and at.dataset_size != size:
            note = "the dataset's size or its sampler has changed, so its epoch starts again"
            at = rewound(at)
        elif at.batch and size is None and at.world_size != self._world_size:
            note = (
                f"the number of workers has changed, and the ranks do not share one order ({type(sampler).__name__}): "
                f"the rest of this epoch may skip or repeat samples. A DistributedSampler would not"
            )
        if size is None:
            plan = order.own_order(loader, at, bases, self._world_size)
        else:
            if not at.inside or at.dataset_size != size:  # a resumed pass keeps its order
                at = at._replace(dataset_size=size, shuffle_seed=order.shuffle_seed(sampler, bases, at.epoch))
            plan = order.shared_order(loader, at, size)
        load = self._twin.open(loader, bases, at.epoch, self._seeds.values)
        noted = ((indices, (last, samples)) for (indices, samples), last in with_last(plan))
        return Pass(at, (Item(batch, *notes) for batch, notes in load(noted, at.batch)), note=note)


def _parts_of(loader: Any) -> dict[str, Any]:
    parts = loader, getattr(loader, "dataset", None), order.sampler_of(loader), getattr(loader, "batch_sampler", None)
    return dict(zip(PARTS, parts, strict=True))


def _on_device(items: Iterator[Item], wrapper: Any) -> Iterator[Item]:
    moved = (item._replace(batch=wrapper._move_to_device(item.batch)) for item in items)
    if getattr(wrapper, "_memcpy_stream", None) is None:
        yield from moved
        return
    item = next(moved, None)
    while item is not None:  # auto_transfer: the next batch travels while this one is used
        wrapper._wait_for_batch(item.batch)
        ready, item = item, next(moved, None)
        yield ready
