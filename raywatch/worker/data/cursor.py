"""One epoch of the user's data, from any position in it."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from raywatch.checkpoint.snapshot import LoaderState, Position
from raywatch.worker.data import order, prepared
from raywatch.worker.data.indexed import Indexed
from raywatch.worker.data.iterables import Iterables, Reading, has_exact_state
from raywatch.worker.data.passes import Item, Pass, Reader, at_most
from raywatch.worker.data.seeds import PARTS, Seeds
from raywatch.worker.data.set_epoch import EpochSetter


class Data:
    """Opens passes over loaders. `endless`: for a stream, where no loop waits for a pass to end."""

    def __init__(self, seeds: Seeds, reader: Reader, endless: bool = False) -> None:
        self._seeds, self._reader, self._endless = seeds, reader, endless
        self._epochs = EpochSetter()
        self.look_ahead = False
        """Every kind of data is read one batch ahead, so that `Item.last` is always right."""
        self.begin_loop()

    def begin_loop(self) -> None:
        self._indexed, self._iterables = Indexed(self._seeds, self._reader), Iterables(self._seeds, self._reader)
        self._shared = prepared.SharedGenerator()

    def resume_before(self, epoch: int) -> None:
        self._epochs.resume_before(epoch, self._seeds.values)
        self._iterables.resume_before()

    def end_epoch(self) -> None:
        self._seeds.end_epoch()
        self._epochs.end_epoch(self._seeds.values)
        self._iterables.end_epoch()
        self._shared.store(self._seeds.values)

    def carried_into(self, epoch: int) -> LoaderState | None:
        return self._iterables.carried_into(epoch)

    def open(self, data: Iterable, at: Position, saved: LoaderState | None, limit: int | None = None) -> Pass:
        # Ray's wrapper reads one batch ahead, which would blur positions and seeds. So go to the loader inside.
        wrapped = hasattr(data, "_dataloader") and hasattr(data, "_move_to_device")
        loader: Any = data._dataloader if wrapped else data  # type: ignore[attr-defined]
        opened = self._open(loader, at, saved, limit)

        def finished(items: Iterator[Item], first: int) -> Iterator[Item]:
            items = items if limit is None else at_most(items, limit - first)
            if prepared.is_prepared(loader):
                return prepared.as_accelerate_would(items, loader, moves=prepared.deals_by_index(loader))
            return _on_device(items, data) if wrapped else items

        reopen = opened.reopen
        return opened._replace(
            start=opened.start._replace(world_size=self._reader.world_size),
            items=finished(opened.items, opened.start.batch),
            global_batch_size=opened.global_batch_size or self._global_batch_size(loader),
            reopen=reopen and (lambda now: finished(reopen(now), now.batch)),
        )

    def _open(self, loader: Any, at: Position, saved: LoaderState | None, limit: int | None) -> Pass:
        if isinstance(loader, range):
            self._seeds.begin_pass(at.epoch, {})
            return Pass(at, (Item(index, index == loader[-1]) for index in loader[at.batch :]))
        is_prepared = prepared.is_prepared(loader)
        by_index = is_prepared and prepared.deals_by_index(loader)
        parts = {"loader": loader, "dataset": loader.dataset} if by_index else _parts_of(loader)
        bases = self._begin_pass(parts, at)
        if hasattr(loader, "open_pass"):  # Ray Data, which keeps its own position
            opened: Pass | str = loader.open_pass(at, saved, bases)
            if not isinstance(opened, str):
                return opened
            self._reader.say(opened)  # why it cannot; it then counts as any other iterable
        if by_index:
            opened, plan = prepared.plan_pass(loader, at, bases, self._reader)
            return opened._replace(items=self._indexed.load(loader.base_dataloader, opened.start, bases, plan))
        if not is_prepared and order.is_indexed(loader):
            return self._indexed.open(loader, at, bases, saved)
        has_state = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        if has_state and has_exact_state(loader) and (not is_prepared or prepared.has_exact_state(loader)):

            def begin_again() -> None:
                self._epochs.begin_pass(parts, at.epoch, self._seeds.values)
                self._seeds.reseed_iterator(bases, at.epoch)

            return self._iterables.open_stateful(loader, at, bases, saved, limit, begin_again)
        if is_prepared:
            self._shared.begin_pass(loader, self._seeds.values)
        ahead = has_state or self.look_ahead
        how = Reading(limit, ahead, ahead or self._endless or limit is not None, self._endless)
        return self._iterables.open(loader, at, bases, saved, how)

    def _begin_pass(self, parts: dict[str, Any], at: Position) -> dict[str, int]:
        self._epochs.begin_pass(parts, at.epoch, self._seeds.values)
        generators = {name: getattr(part, "generator", None) for name, part in parts.items()}
        return self._seeds.begin_pass(
            at.epoch, {name: each for name, each in generators.items() if isinstance(each, torch.Generator)}
        )

    def _global_batch_size(self, loader: Any) -> int | None:
        batcher = getattr(loader, "batch_sampler", None)
        batch_size = getattr(loader if batcher is None else batcher, "batch_size", None)
        shares = getattr(order.sampler_of(loader), "num_replicas", None)
        shares = shares if isinstance(shares, int) else self._reader.world_size
        return batch_size * shares if isinstance(batch_size, int) else None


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
