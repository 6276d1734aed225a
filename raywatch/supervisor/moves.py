"""Plans the restarts that no fault forces: ahead of a preemption, or to grow."""

import math
import time
from collections.abc import Callable

from raywatch.diagnose.causes import Cause
from raywatch.diagnose.moves import Prospects, judge_growth, judge_notice
from raywatch.diagnose.snapshot import Snapshot
from raywatch.diagnose.verdict import Verdict
from raywatch.supervisor.attempt import Attempt, Stage

Notice = dict[str, tuple[float, list[int]]]
"""The deadline, as a Unix time, and the ranks of each node that is being preempted."""


class MovePlanner:
    def __init__(self, resize_interval_s: float, grace_s: float, on_notice: Callable[[Attempt, Notice], None]) -> None:
        self._resize_interval_s, self._grace_s, self._on_notice = resize_interval_s, grace_s, on_notice
        self._told: tuple[int, set[str]] | None = None

    def judge(self, attempt: Attempt, snapshot: Snapshot, prospects: Prospects, last_cause: Cause) -> Verdict | None:
        if attempt.stage is not Stage.TRAINING:
            return judge_notice(snapshot, prospects, -math.inf, 0)  # Ray starts no process on a draining node.
        notice: Notice = {}
        for rank, seat in enumerate(attempt.seats):
            if seat.node.leaves_at:
                notice.setdefault(seat.node.id, (seat.node.leaves_at, []))[1].append(rank)
        if notice:
            if self._told != (attempt.number, set(notice)):
                self._told = attempt.number, set(notice)
                self._on_notice(attempt, notice)
            left_s = min(deadline for deadline, _ in notice.values()) - time.time()
            return judge_notice(snapshot, prospects, left_s, self._grace_s)
        if began := attempt.under_way_at:
            return judge_growth(snapshot, prospects, time.time() - began, self._resize_interval_s, last_cause)
        return None
