"""One epoch of the user's data, from any position in it."""

import pickle
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import (
    DataLoader,
)

from raywatch.state import order
from raywatch.state.seeds import Use, offset, reseed
from raywatch.state.snapshot import LoaderState, Position

T = TypeVar("T")


class Item(NamedTuple):
    batch: Any
    last: bool
    """False also where that cannot be known."""
    samples: int = 0
    """How far this batch moves all ranks together."""
    loader: LoaderState | None = None
    """The loader's state after this batch."""


class Pass(NamedTuple):
    start: Position
    items: Iterator[Item]
    loader: LoaderState | None = None
    global_batch_size: int | None = None
    note: str | None = None


class Data:
    """Opens passes over loaders. `seeds` gains an entry for each `torch.Generator` that it meets."""

    def __init__(self, seeds: dict[str, int], world_size: int) -> None:
        self._seeds, self._world_size = seeds, world_size
        self._plan = _Plan()
        self._left: bytes | None = None
        self._twin: tuple[DataLoader, DataLoader] | None = None

    def carried_into(self, epoch: int) -> LoaderState | None:
        """A stateful loader as its last pass left it. After a `break`, a stream may go on from there."""
        return None if self._left is None else LoaderState(epoch, 0, self._left)

    def open(self, data: Iterable, at: Position, saved: LoaderState | None) -> Pass:
        if isinstance(data, range):
            items = (Item(index, index == data[-1]) for index in data[at.batch :])
            return Pass(at._replace(world_size=self._world_size), items)
        # Ray's wrapper reads one batch ahead, which would blur positions and seeds. So go to the loader inside.
        wrapped = hasattr(data, "_dataloader") and hasattr(data, "_move_to_device")
        loader: Any = data._dataloader if wrapped else data  # type: ignore[attr-defined]
        self._begin_epoch(loader, at.epoch)
        if order.is_indexed(loader):
            opened = self._open_indexed(loader, at)
        elif hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
            opened = self._open_stateful(loader, at, saved)
        else:
            note = (
                f"this data ({type(getattr(loader, 'dataset', loader)).__name__}) restarts its epoch after a fault, "
                f"while the model keeps its step. A map-style DataLoader, or a loader with state_dict, would go on "
                f"from the very next batch"
            )
            opened = Pass(_rewound(at), (Item(batch, False) for batch in loader), note=note)
        batcher = getattr(loader, "batch_sampler", None)
        batch_size = getattr(loader if batcher is None else batcher, "batch_size", None)
        return opened._replace(
            start=opened.start._replace(world_size=self._world_size),
            items=_on_device(opened.items, data) if wrapped else opened.items,
            global_batch_size=batch_size * self._world_size if isinstance(batch_size, int) else None,
        )

    def _begin_epoch(self, loader: Any, epoch: int) -> None:
        parts = {"loader": loader, "dataset": getattr(loader, "dataset", None), "sampler": order.sampler_of(loader)}
        parts["batch_sampler"] = getattr(loader, "batch_sampler", None)
        for part in {id(part): part for part in parts.values()}.values():
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch)
        for name, part in parts.items():
            generator = getattr(part, "generator", None)
            if isinstance(generator, torch.Generator):
                self._seeds.setdefault(name, generator.initial_seed())
        for name, part in parts.items():
            if isinstance(getattr(part, "generator", None), torch.Generator):
                part.generator.manual_seed(self._seeds[name] ^ offset(Use.ITERATOR, epoch))
        reseed(self._seeds, Use.ITERATOR, epoch)

    def _open_stateful(self, loader: Any, at: Position, saved: LoaderState | None) -> Pass:
        note, resized = None, at.world_size != self._world_size
        if at.batch and resized:
            note = "the number of workers has changed, so this loader's saved states do not fit: its epoch starts again"
            at = _rewound(at)
        if saved is not None and (saved.epoch != at.epoch or saved.batch > at.batch or resized):
            saved = None

        def items() -> Iterator[tuple[Any, LoaderState]]:
            if saved is not None:
                loader.load_state_dict(pickle.loads(saved.pickled))
            if saved is not None and not saved.batch:
                iter(loader)  # stands for the last epoch's pass: a loader takes up its state only when iterated
                self._begin_epoch(loader, at.epoch)
            batches = iter(loader)
            for number in count(saved.batch if saved else 0):
                reseed(self._seeds, Use.LOAD, at.epoch, number)
                try:
                    batch = next(batches)
                except StopIteration:
                    self._left = pickle.dumps(loader.state_dict())
                    return
                if number >= at.batch:
                    self._left = pickle.dumps(loader.state_dict())
                    yield batch, LoaderState(at.epoch, number + 1, self._left)

        marked = (Item(batch, last, 0, state) for (batch, state), last in _with_last(items()))
        return Pass(at, marked, saved or self.carried_into(at.epoch), note=note)

    def _open_indexed(self, loader: DataLoader, at: Position) -> Pass:
        note = None
        sampler, size = order.sampler_of(loader), order.shared_size(loader, self._world_size)
        if at.batch and at.dataset_size != size:
            note = "the dataset's size or its sampler has changed, so its epoch starts again"
            at = _rewound(at)
        elif at.batch and size is None and at.world_size != self._world_size:
            note = (
                f"the number of workers has changed, and the ranks do not share one order ({type(sampler).__name__}): "
                f"the rest of this epoch may skip or repeat samples. A DistributedSampler would not"
            )
        if size is None:
            plan = order.own_order(loader, at, self._seeds, self._world_size)
        else:
            if not at.batch:
                at = at._replace(dataset_size=size, shuffle_seed=order.shuffle_seed(sampler, self._seeds, at.epoch))
            plan = order.shared_order(loader, at, size)
        return Pass(at, self._load(loader, plan, at), note=note)

    def _load(self, loader: DataLoader, plan: order.Order, at: Position) -> Iterator[Item]:
        notes: deque[tuple[bool, int]] = deque()
        seeded = _Seeded if loader.num_workers else _seed_and_return

        def indices() -> Iterator[Any]:
            for number, ((index, samples), last) in enumerate(_with_last(plan), at.batch):
                notes.append((last, samples))
                yield seeded(index, self._seeds, at.epoch, number)

        self._plan.indices = indices()
        if self._twin is None or self._twin[0] is not loader:  # kept, so that persistent workers persist
            self._twin = loader, _twin_of(loader, self._plan)
        for batch in self._twin[1]:
            yield Item(batch, *notes.popleft())


class _Plan:
    """The sampler of a twin loader. Each pass gives it new indices."""

    indices: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.indices


class _Seeded(NamedTuple):
    """Unpickling this in a loader's worker, just before it loads the batch, seeds that worker."""

    indices: Any
    seeds: dict[str, int]
    epoch: int
    batch: int

    def __reduce__(self) -> tuple:
        return _seed_and_return, tuple(self)


def _seed_and_return(indices: Any, seeds: dict[str, int], epoch: int, batch: int) -> Any:
    reseed(seeds, Use.LOAD, epoch, batch)
    return indices


def _twin_of(loader: DataLoader, plan: _Plan) -> DataLoader:
    names = "num_workers collate_fn pin_memory timeout worker_init_fn multiprocessing_context generator"
    settings = {name: getattr(loader, name) for name in [*names.split(), "prefetch_factor", "persistent_workers"]}
    if loader.batch_sampler is None:
        return DataLoader(loader.dataset, sampler=plan, batch_size=None, **settings)
    return DataLoader(loader.dataset, batch_sampler=plan, **settings)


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


def _with_last(items: Iterator[T]) -> Iterator[tuple[T, bool]]:
    for held in items:
        for following in items:
            yield held, False
            held = following
        yield held, True
        return


def _rewound(at: Position) -> Position:
    return at._replace(batch=0, samples=0, dataset_size=None, shuffle_seed=None)
