"""The one restart path, for crash, hang, lost node, notice and resize: rescue the state, and kill every worker."""

import time
from dataclasses import dataclass

from raywatch.diagnose.causes import Cause
from raywatch.diagnose.faults import judge_exits
from raywatch.diagnose.verdict import Remedy, Verdict
from raywatch.supervisor.announcer import Announcer
from raywatch.supervisor.attempt import Attempt, Stage
from raywatch.supervisor.incidents import Incidents
from raywatch.supervisor.judge import AttemptJudge
from raywatch.supervisor.nodes import Nodes
from raywatch.supervisor.retry_policy import RetryPolicy
from raywatch.supervisor.saves import Saves
from raywatch.supervisor.snapshots.keeper import Keeper
from raywatch.supervisor.timing import in_thread
from raywatch.supervisor.understudies import Understudies

_MOST_PATIENCE_S = 12.0


@dataclass
class Restart:
    keeper: Keeper
    understudies: Understudies
    nodes: Nodes
    announcer: Announcer
    incidents: Incidents
    retry_policy: RetryPolicy
    saves: Saves

    async def after(self, verdict: Verdict, judge: AttemptJudge, step_s: float) -> tuple[Verdict, str | None]:
        """Returns the verdict, with what has been learned since, and the reason to give up if there is one."""
        attempt, noticed_at = judge.attempt, time.time()
        self.announcer.journal.emit("state", state="recovering")
        for rank in verdict.ranks if verdict.remedy is Remedy.RETIRE else ():
            attempt.seats[rank].retire()
        if verdict.cut and (peer := self.nodes.get(verdict.cut[0])) and (node := self.nodes.get(verdict.cut[1])):
            self.nodes.shun_until_reachable(node, peer)

        safe_step = await self.end(attempt, verdict, step_s)
        if verdict.cause is Cause.PROCESS_KILLED and not verdict.raised:
            # Only Ray knows if it was its own memory monitor that killed, and it says so a moment later.
            for view, now in zip(judge.snapshot.ranks, attempt.views(), strict=True):
                view.ray_says, view.step = now.ray_says, now.step
            verdict = judge_exits(judge.snapshot, judge.limits) or verdict
        action = "restart" if verdict.remedy is not Remedy.MOVE else "move" if verdict.ranks else "resize"
        self.incidents.begin(verdict, attempt, action, judge.stacks(), noticed_at)
        reason = self.retry_policy.learn(attempt, verdict, safe_step, self.saves.count, step_s)
        if (failure := attempt.failure(verdict.ranks[0] if verdict.ranks else None)) and failure.lasting:
            reason = reason or "another attempt would fail in the same way"  # Whatever `max_failures` allows.
        if reason:
            self.incidents.give_up(reason)
        return verdict, reason

    async def end(self, attempt: Attempt, verdict: Verdict | None, step_s: float) -> int:
        """With no verdict, the workers have finished. Returns the step to resume from."""
        started, attempt.stage = attempt.stage is Stage.TRAINING, Stage.OVER
        safe_step, why = await self._rescue(attempt, verdict, step_s) if verdict and started else (0, "")
        await self.understudies.clear(attempt.seats)
        if started:
            self.announcer.journal.emit("attempt_ended", attempt=attempt.number, step=attempt.step)
        if attempt.under_way_at or verdict is None:
            self.settle(attempt)
        self.incidents.why_redone = self.incidents.why_redone or why
        return safe_step

    def settle(self, attempt: Attempt) -> None:
        """The attempt has taken its first step, which closes the incidents before it."""
        if attempt.settled:
            return
        attempt.settled, began = True, attempt.under_way_at
        if began:
            self.retry_policy.restart_s = 1 + attempt.running_s - (time.time() - began)
        for note in self.keeper.take_notes():
            if self.incidents.open:
                self.incidents.amend(note="\n".join(filter(None, [self.incidents.open[-1].note, note])))
            else:
                self.announcer.note(note)
        self.incidents.note_size(len(attempt.workers), self.keeper.global_batch_size)
        self.incidents.close(began, max(worker.vitals.position.start_step for worker in attempt.workers))

    async def _rescue(self, attempt: Attempt, verdict: Verdict, step_s: float) -> tuple[int, str]:
        """Returns the step, and why steps will be redone if they will."""
        reachable = [
            rank
            for rank, worker in enumerate(attempt.workers)
            if not worker.exited and not worker.node.gone and not self.nodes.is_quiet(worker.node)
        ]
        planned = verdict.remedy is Remedy.MOVE
        blamed = set() if planned or verdict.raised or verdict.cut else set(verdict.ranks)
        patience_s = min(1 + 2 * step_s, _MOST_PATIENCE_S) if planned else 0.0
        try:
            rescue = await in_thread(self.keeper.rescue, reachable, blamed, patience_s)
        except Exception as error:
            return 0, f"the state could not be rescued ({error!r})"
        if self.keeper.tracked:
            return rescue.step or 0, rescue.why
        why = "the function resumes from its last reported checkpoint" if self.saves.count else "nothing was saved"
        return 0, why
