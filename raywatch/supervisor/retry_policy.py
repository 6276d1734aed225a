"""What a run's earlier attempts have taught: deadlines, and how many more it deserves."""

from dataclasses import replace

from raywatch.diagnose.causes import Cause
from raywatch.diagnose.phases import Phase
from raywatch.diagnose.retries import Allowance, Tally, decide_retry, non_finite_came_back
from raywatch.diagnose.verdict import Remedy, Verdict
from raywatch.supervisor.attempt import Attempt


class RetryPolicy:
    def __init__(self, allowance: Allowance) -> None:
        self._allowance, self._tally = allowance, Tally()
        self._best = [0, 0, 0]
        self._non_finite_at: int | None = None
        self.longest_waits_s: dict[Phase, float] = {}
        self.hung_at_step: int | None = None
        self.retired_at_step: int | None = None
        """Where a node was last retired for an error that may be the code's."""
        self._disagreed_at_step: int | None = None
        self.failed_starts = 0
        self.restart_s = 0.0
        self.last_cause = Cause.UNKNOWN

    @property
    def restarted(self) -> bool:
        return self._tally != Tally()

    def learn(self, attempt: Attempt, verdict: Verdict, safe_step: int, saves: int, step_s: float) -> str | None:
        """Take in an attempt that has ended. Returns the reason to give up, if there is one."""
        started, under_way = attempt.launched_at is not None, attempt.under_way_at is not None
        if verdict.guess:
            self.hung_at_step = attempt.step
        if verdict.unsure and verdict.remedy is Remedy.RETIRE:
            self.retired_at_step = attempt.step
        elif verdict.unsure and self._disagreed_at_step == attempt.step:
            verdict = replace(verdict, remedy=Remedy.END)
        elif verdict.unsure:
            self._disagreed_at_step = attempt.step
        self.failed_starts = 0 if started else self.failed_starts + (verdict.cause is Cause.NETWORK)
        if verdict.ranks:
            self.last_cause = verdict.cause

        # Progress is a later step than any before, or later state to resume from.
        before, self._best = self._best, list(map(max, self._best, (attempt.step, safe_step, saves)))
        progressed = under_way and self._best != before
        self._tally, reason = decide_retry(verdict, started, progressed, self._tally, self._allowance)
        if verdict.cause is Cause.NON_FINITE:
            reason = non_finite_came_back(self._non_finite_at, attempt.step, step_s) or reason
            self._non_finite_at = attempt.step
        return reason
