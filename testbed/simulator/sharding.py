"""Which rank holds which piece of the state. A piece is a span of the line from 0 to 1, which stands for all of it."""

import functools
import math
from collections.abc import Iterable

from raywatch.checkpoint.snapshot import Team
from testbed.simulator.scenario import Job

Span = tuple[float, float]
WHOLE: Span = 0.0, 1.0


def count_pieces(job: Job, world_size: int) -> int:
    return math.gcd(job.shard_group, world_size) if job.sharding == "hsdp" else world_size


@functools.cache
def team_of(piece: int, pieces: int, world_size: int) -> Team:
    return tuple(range(piece, world_size, pieces))


def span_of(piece: int, pieces: int, portion: int = 0, portions: int = 1) -> Span:
    first, count = piece * portions + portion, pieces * portions
    return first / count, (first + 1) / count


def overlap(one: Span, other: Span) -> bool:
    return one[0] < other[1] and other[0] < one[1]


def covers(spans: Iterable[Span], wanted: Span) -> bool:
    reached = wanted[0]
    for start, end in sorted(spans):
        reached = max(reached, end) if start <= reached else reached
    return reached >= wanted[1]
