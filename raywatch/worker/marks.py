"""Which past boundaries a rank remembers, so that its own state fits a copy that another rank took.

Ranks do not confer about when to copy. Instead a copy is taken only at an epoch's edge or at a step that is a multiple
of a power of two, its stride. Each rank keeps its two latest marks for every power of two, so a mark is still there
four strides later, and the memory grows only with the logarithm of the steps.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from raywatch.checkpoint.snapshot import Key, Own
from raywatch.node.left import LargeValue, LeftFiles

PINNED_SAVES = 4


class Mark(NamedTuple):
    """A boundary, with the rank's own state as it was there."""

    key: Key
    own: Own
    large: dict[str, LargeValue]

    def whole(self) -> Own:
        return self.own._replace(large={label: value.path.read_bytes() for label, value in self.large.items()})


class Marks:
    """Each mark is also left in a file, if there are `files`. One thread adds, and any may find."""

    def __init__(self, files: LeftFiles | None = None, on_error: Callable[[OSError], None] | None = None) -> None:
        self._files, self._on_error = files, on_error
        self._slots: dict[str, Mark] = {}
        self._turns: Counter[object] = Counter()
        self.newest: Mark | None = None

    def add(self, mark: Mark) -> None:
        step = mark.key[0]
        self._put(step & -step, 2, mark)
        self.newest = mark

    def pin(self, for_save: bool = False) -> None:
        """Remembers the newest mark for longer: it is at an epoch's edge, or rank 0 may take a checkpoint there."""
        if self.newest is not None:
            self._put("save" if for_save else "edge", 2 * PINNED_SAVES, self.newest)

    def find(self, key: Key) -> Mark | None:
        return next((mark for mark in list(self._slots.values()) if mark.key == key), None)

    def _put(self, kind: object, places: int, mark: Mark) -> None:
        slot = f"{kind}.{self._turns[kind] % places}"
        self._turns[kind] += 1
        if self._files is not None:
            try:
                self._files.write(slot, *mark)
            except OSError as error:
                if self._on_error is not None:
                    self._on_error(error)
        self._slots[slot] = mark
