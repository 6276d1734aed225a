"""The order in which a rank meets an epoch's samples, from any position in it."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, islice
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from raywatch.checkpoint.snapshot import Position
from raywatch.worker.data.seeding import GET_STATE, SET_STATE, SeedWatch
from raywatch.worker.data.seeds import Use, offset, reseed

Order = Iterator[tuple[Any, int]]
"""Each batch's indices, and how many samples it moves all ranks together."""


def shared_size(loader: DataLoader, world_size: int) -> int | None:
    """The number of samples, if all ranks take theirs from one order."""
    sampler = sampler_of(loader)
    if not is_regular(loader.batch_sampler) or not _shares_order(sampler, world_size):
        return None
    return len(sampler.dataset if isinstance(sampler, DistributedSampler) else sampler.data_source)  # type: ignore[arg-type]


def _shares_order(sampler: Any, world_size: int) -> bool:
    if isinstance(sampler, DistributedSampler):
        return type(sampler).__iter__ is DistributedSampler.__iter__ or _is_torchdata(sampler)
    # Ray adds no DistributedSampler for a lone worker, yet the run may grow within this epoch.
    if world_size > 1:
        return False
    if type(sampler) is RandomSampler or (_is_torchdata(sampler) and type(sampler).__name__ == "RandomSampler"):
        return not sampler.replacement and sampler.num_samples == len(sampler.data_source)
    return type(sampler) is SequentialSampler


def shuffle_seed(sampler: Any, seeds: dict[str, int], epoch: int) -> int | None:
    if isinstance(sampler, DistributedSampler):
        return int(sampler.seed + sampler.epoch) if sampler.shuffle else None
    if isinstance(sampler, SequentialSampler):
        return None
    return seeds["torch" if sampler.generator is None else "sampler"] ^ offset(Use.SAMPLER, epoch)


def own_order(
    loader: DataLoader, at: Position, seeds: dict[str, int], world_size: int, moved: Callable[[], None] | None = None
) -> Order:
    """Replays the user's sampler. A batch sampler of their own counts each of its batches as one sample."""
    batcher: Any = loader.batch_sampler
    regular = is_regular(batcher)
    width = batcher.batch_size if regular and batcher is not None else 1

    def draws() -> Iterator[list]:
        watch = SeedWatch()
        source = iter(sampler_of(loader) if regular else batcher)
        own_streams = _states(watch.new_bases())  # of the libraries that the sampler has seeded
        for number in count():
            watch.start_from(reseed(seeds, Use.SAMPLER, at.epoch, number))  # a sampler may draw as it goes
            if own_streams:
                for name, state in own_streams.items():
                    SET_STATE[name](state)
                watch.start_here()
            if not (drawn := list(islice(source, width))):
                return
            if (seeded := watch.new_bases(thorough=number == 0)) or own_streams:
                own_streams = _states({*own_streams, *seeded})
            if moved is not None and number < at.batch:
                moved()
            yield drawn

    rest = islice(chain.from_iterable(draws()), at.samples // world_size, None)
    if not regular:
        return ((indices, world_size) for indices in rest)
    return _batched(rest, batcher, world_size)


def _states(libraries: Iterable[str]) -> dict[str, Any]:
    return {name: GET_STATE[name]() for name in libraries if name in GET_STATE}


def share_of(loader: DataLoader) -> tuple[int, int]:
    """Into how many shares its sampler cuts the order, and which it gives. Several ranks may read the same one."""
    sampler = sampler_of(loader)
    return getattr(sampler, "num_replicas", 1), getattr(sampler, "rank", 0)


def shared_order(loader: DataLoader, at: Position, size: int, mine_of: tuple[int, int]) -> Order:
    """Deals what is left of the epoch to the ranks, as DistributedSampler deals a whole epoch."""
    sampler = sampler_of(loader)
    batcher: Any = loader.batch_sampler
    ranks, rank = mine_of
    if at.shuffle_seed is None:
        order = torch.arange(size, device="cpu")
    else:
        order = torch.randperm(size, generator=torch.Generator().manual_seed(at.shuffle_seed), device="cpu")
    left = max(0, size - at.samples)
    share = left // ranks if getattr(sampler, "drop_last", False) else -(-left // ranks)
    if at.batch:  # with more ranks or larger batches, drop_last could leave the resumed loop empty
        share = max(share, batcher.batch_size if batcher is not None and batcher.drop_last else 1)
    mine = order[(at.samples + rank + ranks * torch.arange(share, device="cpu")) % max(size, 1)]
    return _batched(chain.from_iterable(part.tolist() for part in mine.split(4096)), batcher, ranks)


def _batched(indices: Iterator[Any], batcher: Any, ranks: int) -> Order:
    if batcher is None:
        yield from ((index, ranks) for index in indices)
        return
    while batch := list(islice(indices, batcher.batch_size)):
        if len(batch) == batcher.batch_size or not batcher.drop_last:
            yield batch, len(batch) * ranks


def sampler_of(loader: Any) -> Any:
    return getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))


def _is_torchdata(value: Any) -> bool:
    return type(value).__module__.startswith("torchdata.")


def is_regular(batcher: Any) -> bool:
    return batcher is None or type(batcher) is BatchSampler or _is_torchdata(batcher)


def is_indexed(loader: Any) -> bool:
    """The batches follow from their indices alone."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    if _is_torchdata(loader):
        own_parts = [
            part for part in (loader.dataset, sampler_of(loader), loader.batch_sampler) if not _is_torchdata(part)
        ]
        return not any(hasattr(part, "state_dict") for part in own_parts)
    return type(loader).__iter__ is DataLoader.__iter__
