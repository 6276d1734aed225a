"""Splits an incident's downtime into its parts."""

import itertools
from typing import NamedTuple

from raywatch.journal.incident import DOWNTIME_PARTS


class Startup(NamedTuple):
    """How far an attempt got before its first step, by its slowest rank, in Unix times."""

    function_at: float | None = None
    loop_at: float | None = None
    restore_s: float = 0.0


def split_downtime(began: float, downtime_s: float, detection_s: float, rescued_at: float, startup: Startup) -> dict:
    """The parts add up to `downtime_s`. Those that a further fault has cut off are 0."""
    function_s, loop_s = (downtime_s if at is None else at - began for at in startup[:2])
    ends = (detection_s, rescued_at - began, function_s, loop_s - startup.restore_s, loop_s, downtime_s)
    edges = list(itertools.accumulate((round(min(end, downtime_s), 3) for end in ends), max, initial=0.0))
    return {name: round(b - a, 3) for name, (a, b) in zip(DOWNTIME_PARTS, itertools.pairwise(edges), strict=True)}
