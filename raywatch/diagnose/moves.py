"""When to restart a healthy attempt: ahead of a preemption, or to use more machines."""

from dataclasses import dataclass

from raywatch.diagnose.advice import PLANNED
from raywatch.diagnose.causes import Cause
from raywatch.diagnose.phases import Phase
from raywatch.diagnose.verdict import Remedy, Verdict
from raywatch.diagnose.view import View, name, numbers
from raywatch.diagnose.words import counted

RAY_RESIZE_INTERVAL_S = 60.0
TRACKED_RESIZE_INTERVAL_S = 2.0
GROWTH_PAYS_WITHIN_S = 600.0


@dataclass(frozen=True)
class Prospects:
    tracked: bool
    warm_seats: int
    """Seats that will stay and whose understudy is ready, up to the run's largest size."""
    just_saved: bool
    """An untracked function reported a checkpoint a moment ago, so a restart now would lose little."""
    never_saves: bool
    step_s: float = 0.0
    saved_under_notice: bool = False
    """It knew of the notice by then. If not, it may still want to act on it."""
    leave_s: float = 0.0
    """How long it takes to rescue tracked state and get it off a node."""
    restart_s: float = 0.0
    """The training time that a restart would cost now."""


def judge_notice(view: View, prospects: Prospects, left_s: float, grace_s: float) -> Verdict | None:
    """Train on while a replacement warms up, and leave in time if none comes."""
    leaving = [rank for rank in view.ranks if rank.node.draining]
    if not leaving:
        return None
    # An untracked function may use the whole notice to save, as under Ray Train.
    last_call = left_s <= (3 + 2 * prospects.step_s + 1.5 * prospects.leave_s if prospects.tracked else -grace_s)
    replaced = prospects.warm_seats >= len(view.ranks)
    ready = _good_moment(view, prospects) and (prospects.tracked or prospects.saved_under_notice)
    if not last_call and not (replaced and ready):
        return None
    summary = f"{name(leaving)} had to leave after a preemption notice"
    evidence = f"{max(left_s, 0):.0f} s of the notice were left, and {'a' if replaced else 'no'} replacement was ready"
    return Verdict(Cause.PREEMPTION, Remedy.MOVE, numbers(leaving), summary, (evidence,), PLANNED)


def judge_growth(
    view: View, prospects: Prospects, steady_s: float, interval_s: float, cause: Cause, room_s: float = 0.0
) -> Verdict | None:
    """Grow if the steps that it gains in ten minutes exceed those that the restart costs.

    `steady_s` is the time since the attempt's first step, and `room_s` how long there has been room to grow.
    `interval_s` is `elastic_resize_monitor_interval_s`.
    """
    if prospects.tracked and interval_s == RAY_RESIZE_INTERVAL_S:
        interval_s = TRACKED_RESIZE_INTERVAL_S
    gain = prospects.warm_seats - len(view.ranks)
    if gain <= 0 or steady_s < interval_s:
        return None
    # A machine that has stood idle for longer than that is judged by the time it has stood, or it would never be used.
    if max(GROWTH_PAYS_WITHIN_S, room_s) * gain / len(view.ranks) <= prospects.restart_s:
        return None
    if not _good_moment(view, prospects) and (prospects.tracked or not prospects.never_saves):
        return None
    summary = f"the run grew: there is room for {counted(gain, 'more worker')}"
    return Verdict(cause, Remedy.MOVE, (), summary, (summary,), PLANNED)


def _good_moment(view: View, prospects: Prospects) -> bool:
    if prospects.tracked:
        return all(
            rank.phase is Phase.STEP or (rank.phase is Phase.REPORT and not rank.left_loop) for rank in view.ranks
        )
    return prospects.just_saved
