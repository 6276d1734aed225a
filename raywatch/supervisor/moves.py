"""Plans the restarts that no fault forces: ahead of a preemption, or to grow."""

import math
from collections.abc import Callable

from raywatch.diagnose.causes import Cause
from raywatch.diagnose.moves import Prospects, judge_growth, judge_notice
from raywatch.diagnose.verdict import Verdict
from raywatch.diagnose.view import View
from raywatch.messages.lifecycle import Noticed
from raywatch.supervisor.attempt import Attempt, AttemptStage


class MovePlanner:
    def __init__(self, resize_interval_s: float, grace_s: float, on_notice: Callable[[Attempt, Noticed], None]) -> None:
        self._resize_interval_s, self._grace_s, self._on_notice = resize_interval_s, grace_s, on_notice
        self._told: tuple[int, set[str]] | None = None
        self._room_since: float | None = None

    def judge(self, attempt: Attempt, view: View, prospects: Prospects, shrunk_by: Cause) -> Verdict | None:
        if attempt.stage is not AttemptStage.TRAINING:
            self._room_since = None
            return judge_notice(view, prospects, -math.inf, 0)  # Ray starts no process on a draining node.
        leaving: dict[str, tuple[int, ...]] = {}
        deadline, wall = math.inf, attempt.clock.wall()
        for rank, seat in enumerate(attempt.seats):
            if seat.node.leaves_at:
                leaving[seat.node.id] = (*leaving.get(seat.node.id, ()), rank)
                deadline = min(deadline, seat.node.leaves_at)
        if leaving:
            if self._told != (attempt.number, set(leaving)):
                self._told = attempt.number, set(leaving)
                self._on_notice(attempt, Noticed(attempt.number, deadline, leaving))
            return judge_notice(view, prospects, deadline - wall, self._grace_s)
        began = attempt.under_way_at
        if prospects.warm_seats <= len(attempt.seats) or began is None:
            self._room_since = None
            return None
        self._room_since = self._room_since or wall
        return judge_growth(view, prospects, wall - began, self._resize_interval_s, shrunk_by, wall - self._room_since)
