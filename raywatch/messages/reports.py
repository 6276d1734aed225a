"""What travels with each `ray.train.report`, and how a report that a redone step repeats is known."""

from collections import OrderedDict
from typing import NamedTuple

_REMEMBERED_REPORTS = 100_000


class ReportTag(NamedTuple):
    """A redone step gives the same `step` and `number`."""

    step: int
    """-1 before the loop."""
    number: int
    """Within that step."""
    in_loop: bool
    knew_of_notice: bool = False
    """The function has heard of a preemption notice, or has had its chance to."""


class SeenReports:
    def __init__(self) -> None:
        self._seen: OrderedDict[tuple[int, int], None] = OrderedDict()

    def add(self, tag: ReportTag) -> bool:
        """Returns whether an earlier attempt has made this report."""
        key = tag.step, tag.number
        repeat, self._seen[key] = key in self._seen, None
        if len(self._seen) > _REMEMBERED_REPORTS:
            self._seen.popitem(last=False)
        return repeat
