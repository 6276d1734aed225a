"""Counts the epochs and batches of the loops that have no position, such as an evaluation."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from raywatch.checkpoint.snapshot import Position

T = TypeVar("T")


@dataclass(eq=False)
class _Count:
    """Where a loop without the position stands. It shows only while the main loop stays at `within`."""

    field: str
    within: Position
    index: int = 0


class Counters:
    def __init__(self) -> None:
        self._counts: list[_Count] = []

    def innermost(self, field: str, at: Position) -> int:
        """The epoch or batch of the innermost loop, given where the main one stands."""
        for each in reversed(self._counts):
            if each.field == field and each.within is at:
                return each.index
        return getattr(at, field)

    def counted(self, field: str, items: Iterable[T], within: Position) -> Iterator[T]:
        self._counts.append(count := _Count(field, within))
        try:
            for count.index, item in enumerate(items):
                yield item
        finally:
            self._counts.remove(count)
