"""What every kind of data is opened into: one epoch's batches, each with the position that it leads to."""

import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from raywatch.checkpoint.snapshot import LoaderState, Position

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
    reopen: Callable[[Position], Iterator[Item]] | None = None
    """Set where a repeated iteration gets other samples than it had. Goes on from the position after it."""
    after_step: Callable[[], LoaderState | None] | None = None
    """Replaces `Item.loader` where the state is known only once the batch has been trained on."""


def _nothing(*_: object) -> None:
    pass


@dataclass
class Reader:
    """The rank that reads the data."""

    rank: int
    world_size: int
    saved: Mapping[int, LoaderState] = field(default_factory=dict)
    """Every rank's state in the snapshot that the attempt started from, whatever their number was."""
    in_run: bool = False
    say: Callable[[str], None] = _nothing
    """Any rank may call it."""
    moved: Callable[[], None] = _nothing
    """A sign of life, for work between two batches that may take long."""
    replay: Callable[[], Callable[[], None]] | None = None
    """Takes the user's generators back for a sampler that is read again, and returns what undoes that."""


def pack(tag: bytes, at: Position, fields: tuple) -> LoaderState:
    """raywatch's own notes on a pass. The tag tells them from a loader's state, which is a bare pickle."""
    return LoaderState(at.epoch, at.batch, tag + pickle.dumps(fields))


def unpack(tag: bytes, state: LoaderState | None, at: Position) -> tuple | None:
    if state is None or state.epoch != at.epoch or not state.pickled.startswith(tag):
        return None
    fields: tuple = pickle.loads(state.pickled[len(tag) :])
    return fields


def with_last(items: Iterator[T]) -> Iterator[tuple[T, bool]]:
    """Reads one ahead."""
    for held in items:
        for following in items:
            yield held, False
            held = following
        yield held, True
        return


def at_most(items: Iterator[Item], count: int) -> Iterator[Item]:
    for left, item in zip(range(count, 0, -1), items, strict=False):
        yield item._replace(last=True) if left == 1 else item


def rewound(at: Position) -> Position:
    return at._replace(batch=0, samples=0, dataset_size=None, shuffle_seed=None)
