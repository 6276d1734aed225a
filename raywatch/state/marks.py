"""Which past boundaries a rank remembers, so that its own state fits a copy that another rank took.

Ranks do not confer about when to copy. Instead a copy is taken only at an epoch's edge or at a step that is a multiple
of a power of two, its stride. Each rank keeps its two latest marks for every power of two, so a mark is still there
four strides later, and the memory grows only with the logarithm of the steps.
"""

import math
from collections import defaultdict, deque

from raywatch.state.group import Mark
from raywatch.state.snapshot import Key


def stride_for(steps: float) -> int:
    """The least power of two that is at least `steps`."""
    return 1 << max(0, math.ceil(steps) - 1).bit_length()


class Marks:
    def __init__(self) -> None:
        self._by_stride: dict[int, deque[Mark]] = defaultdict(lambda: deque(maxlen=2))
        self._edges: deque[Mark] = deque(maxlen=8)
        self.newest: Key | None = None

    def add(self, mark: Mark) -> None:
        step = mark.position.step
        self._by_stride[step & -step].append(mark)
        self.newest = mark.position.key

    def pin(self, mark: Mark) -> None:
        self._edges.append(mark)

    def find(self, key: Key) -> Mark | None:
        step = key[0]
        candidates = (*self._edges, *self._by_stride.get(step & -step, ()))
        return next((mark for mark in reversed(candidates) if mark.position.key == key), None)
