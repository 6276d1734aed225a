"""Finds a rank that keeps the others waiting, from when each rank entered the same collectives."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from raywatch.diagnose.evidence import Collective

LEAST_SHARE, LEAST_DELAY_S, LEAST_TIMES = 0.2, 0.02, 4


@dataclass(frozen=True)
class Straggler:
    rank: int
    share: float
    """The part of the time that the others spend waiting for it."""


def find_straggler(
    entered: Mapping[int, Sequence[Collective]], clock_offsets_s: Mapping[int, float]
) -> Straggler | None:
    """A straggler is late again and again. One long delay, such as an evaluation on rank 0, does not count."""
    arrivals: dict[tuple[str, int], list[tuple[float, int]]] = defaultdict(list)
    for rank, collectives in entered.items():
        for collective in (entry for entry in collectives if not entry.point_to_point):
            arrivals[collective.group, collective.sequence].append((collective.created_s - clock_offsets_s[rank], rank))
    rounds = sorted(sorted(times, reverse=True) for times in arrivals.values() if len(times) == len(entered) > 1)

    delays: dict[int, list[float]] = defaultdict(list)
    for before, ((last_s, rank), *others) in pairwise(rounds):
        # Several collectives of one step overlap. Count only the part of a wait after the previous one's end.
        delay_s = last_s - max(others[len(others) // 2][0], before[0][0])
        if delay_s >= LEAST_DELAY_S:
            delays[rank].append(delay_s)
    if not delays:
        return None
    costs = {rank: sum(times) - max(times) for rank, times in delays.items()}
    rank = max(costs, key=costs.__getitem__)
    span_s = rounds[-1][0][0] - rounds[0][0][0] - max(delays[rank])
    # On a busy machine the ranks take turns at being late, and none is to blame.
    stands_out = costs[rank] >= 0.8 * sum(costs.values())
    if len(delays[rank]) < LEAST_TIMES or not stands_out or costs[rank] < LEAST_SHARE * span_s:
        return None
    return Straggler(rank, min(costs[rank] / span_s, 1.0))
