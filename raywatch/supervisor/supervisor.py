"""Watches a run, and takes it from one attempt to the next.

All of it runs in one event loop, in a thread of its own, so that a slow callback in Ray Train's loop delays no
heartbeat.
"""

import asyncio
import gc
import itertools
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from raywatch.config import WatchConfig
from raywatch.diagnose.causes import Cause
from raywatch.diagnose.moves import Prospects
from raywatch.diagnose.retries import Allowance
from raywatch.diagnose.verdict import Remedy, Verdict
from raywatch.messages.heartbeat import Heartbeat
from raywatch.supervisor.announcer import Announcer
from raywatch.supervisor.attempt import Attempt, Stage
from raywatch.supervisor.incidents import Incidents
from raywatch.supervisor.judge import AttemptJudge
from raywatch.supervisor.moves import MovePlanner, Notice
from raywatch.supervisor.nodes import Node, Nodes
from raywatch.supervisor.overview import Overview
from raywatch.supervisor.restart import Restart
from raywatch.supervisor.retry_policy import RetryPolicy
from raywatch.supervisor.saves import Saves
from raywatch.supervisor.seats import Demand, Seat, Seats
from raywatch.supervisor.snapshots.keeper import Keeper
from raywatch.supervisor.timing import TICK_S, Clock, Wakeup, spawn
from raywatch.supervisor.understudies import Launcher, Understudies

_SAY_WAITING_AFTER_S, _REFILL_AFTER_S, _QUICK_TICK_S = 2.0, 5.0, 0.05


class NoCapacity(Exception):
    pass


@dataclass(frozen=True)
class Plan:
    run_id: str
    name: str
    config: WatchConfig
    demand: Demand
    allowance: Allowance
    resize_interval_s: float
    grace_s: float


class Supervisor:
    def __init__(
        self,
        plan: Plan,
        launcher: Launcher,
        announcer: Announcer,
        keeper: Keeper,
        on_notice: Callable[[Attempt, Notice], None],
    ) -> None:
        self._plan, self._announcer, self._keeper, self._on_notice = plan, announcer, keeper, on_notice
        # Each tick makes a few short-lived objects for each rank, and they must not set off a full collection.
        gc.set_threshold(max(gc.get_threshold()[0], 25 * len(plan.demand.selectors)))
        self._clock, self.wakeup = Clock(), Wakeup()
        self.retry_policy, self.saves = RetryPolicy(plan.allowance), Saves(announcer, plan.config.checkpoint_every_s)
        self._overview = Overview(plan.name, announcer, self._clock)
        self._nodes = Nodes(plan.run_id, self._clock, self._hear, announcer.warn_once)
        self._understudies = Understudies(launcher, self._nodes, self._clock, self._overview.take_output)
        self._seats = Seats(plan.run_id, plan.demand, self._nodes, self._clock, self._understudies.dismiss)
        self._incidents = Incidents(plan.name, announcer, plan.config.alert_after_s)
        self._planner = MovePlanner(plan.resize_interval_s, plan.grace_s, self._heed_notice)
        self._restart = Restart(
            keeper, self._understudies, self._nodes, announcer, self._incidents, self.retry_policy, self.saves
        )
        self._numbers = itertools.count(announcer.journal.next_attempt)
        self.attempt: Attempt | None = None
        self._judge: AttemptJudge | None = None
        self._was_quiet = False
        self._ending = asyncio.Lock()
        self._ticking = spawn(self._repeat(self._tick, self.wakeup))
        self._tending = spawn(self._repeat(self._seats.tend, self._seats.wakeup))

    async def wait_for_seats(self) -> int:
        """Returns the number of workers that can start. Waiting uses up no retry."""
        enough, began, limit_s = self._seats.when_enough(), time.monotonic(), self._plan.config.capacity_timeout_s
        first = True
        while not (await asyncio.wait([enough], timeout=min(_SAY_WAITING_AFTER_S, limit_s or 1e9)))[0]:
            shortage = self._seats.shortage()
            self._announcer.journal.emit("state", state="waiting", detail=shortage)
            if first:
                first = False
                self._incidents.say_waiting(shortage)
            if limit_s is not None and time.monotonic() - began >= limit_s:
                enough.cancel()
                raise NoCapacity(self._incidents.give_up_waiting(shortage, limit_s))
        self._announcer.journal.emit("state", state="recovering" if self._incidents.open else "starting")
        return len(self._seats.choose())

    async def begin_attempt(self) -> Attempt:
        while len(seats := self._seats.choose()) < self._plan.demand.least or any(seat.worker for seat in seats):
            await self.wait_for_seats()
        for seat in self._seats.all():
            seat.rank = None
        start_step = self.attempt.step if self.attempt else 0
        workers = [self._understudies.promote(seat) for seat in seats]
        self.attempt = Attempt(next(self._numbers), seats, workers, self._clock, start_step=start_step)
        self._judge = AttemptJudge(
            self.attempt, self._plan.config, self.retry_policy, self._announcer, self._incidents, self.saves
        )
        self._overview.begin_attempt()
        self.wakeup.set()
        return self.attempt

    async def launched(self, attempt: Attempt, start_step: int) -> None:
        if attempt.stage is Stage.OVER:
            return
        attempt.launch(start_step)
        ranks = [{"rank": rank, "node": w.node.address, "pid": w.pid} for rank, w in enumerate(attempt.workers)]
        self._announcer.journal.emit("attempt_started", attempt=attempt.number, step=start_step, ranks=ranks)
        self.wakeup.set()

    async def recover(self, verdict: Verdict) -> tuple[Verdict, str | None]:
        """See `Restart.after`."""
        assert self._judge is not None
        self._seats.wakeup.set()
        async with self._ending:
            return await self._restart.after(verdict, self._judge, self._overview.step_s or 0.0)

    async def stand_down(self) -> None:
        """Every rank has returned, so nothing that happens to them is a fault any more."""
        self._judge = None

    def give_up_saving(self, message: str) -> None:
        self._incidents.give_up_saving(message, self.attempt)

    def retire(self, node_id: str) -> None:
        for seat in self._seats.all():
            if seat.node.id == node_id:
                seat.retire()

    async def leave_seats(self, rescue: bool) -> None:
        """End the last attempt, and give all seats back. With `rescue`, its state is saved first."""
        self._tending.cancel()
        async with self._ending:  # Giving the seats back would kill the donor of a rescue that is under way.
            if self.attempt is not None and self.attempt.stage is not Stage.OVER:
                stop = Verdict(Cause.UNKNOWN, Remedy.MOVE, (), "stopped") if rescue else None
                await self._restart.end(self.attempt, stop, self._overview.step_s or 0.0)
        await self._seats.release_all()

    async def close(self, state: str, message: str) -> None:
        self._ticking.cancel()
        if state == "finished" and self.attempt:
            self._incidents.expect_checkpoints(None, self.attempt)
        for incident in self._incidents.open:
            self._announcer.announce(incident)
        self._overview.refresh(self.attempt, 0, now_or_never=True)
        self._announcer.journal.emit("run_ended", state=state, message=message)
        self._overview.refresh(None, 0, now_or_never=True)
        await self._nodes.close()

    async def _repeat(self, work: Callable[[], Awaitable[float]], wakeup: Wakeup) -> None:
        while True:
            pause_s = TICK_S
            try:
                pause_s = await work()
            except Exception as error:
                self._announcer.warn_of_error(error)
            await wakeup.wait(pause_s)

    async def _tick(self) -> float:
        """Returns the time until the next tick, which is short while a verdict may be near."""
        attempt, judge = self.attempt, self._judge
        self._nodes.refresh({seat.node for seat in self._seats.all()})
        step = attempt.step if attempt else 0
        self._incidents.expect_progress((step, attempt.reports) if attempt and attempt.settled else None)
        if attempt is None or judge is None or attempt.stage is Stage.OVER or attempt.verdict.done():
            self._overview.refresh(attempt, 0)
            return TICK_S

        staying = self._seats.staying()
        spares = [seat for seat in staying if seat.worker is None]
        if verdict := self._decide(judge, staying, has_spare=bool(spares)):
            attempt.verdict.set_result(verdict)
            return TICK_S

        quiet = any(self._nodes.is_quiet(node) for node in {seat.node for seat in attempt.seats})
        if quiet and not self._was_quiet:
            self._seats.wakeup.set()
        self._was_quiet = quiet
        if quiet or self._may_refill(attempt):
            self._understudies.refill(staying, gently=not quiet and not attempt.troubled)
        if attempt.stage is Stage.TRAINING:
            self._keeper.tick(step, self._overview.step_s)
            self._incidents.expect_checkpoints(self._keeper.overdue(), attempt)
            self.saves.advise(attempt, self.retry_policy.restarted)
        self._overview.refresh(attempt, sum(seat.warm for seat in spares))
        if attempt.stage is Stage.TRAINING:  # after the ranks' rows, so that a reader never sees it ahead of them
            self._announcer.journal.emit(
                "state", state=judge.state or ("recovering" if self._incidents.open else "running")
            )
        return _QUICK_TICK_S if quiet or attempt.troubled else TICK_S

    def _may_refill(self, attempt: Attempt) -> bool:
        """Importing torch takes CPU from a start that is under way. But one lost node is often followed by another."""
        if attempt.settled or attempt.running_s > _REFILL_AFTER_S:
            return True
        after_a_loss = any(incident.cause is Cause.NODE_LOST for incident in self._incidents.open)
        return after_a_loss and all(worker.warm for worker in attempt.workers)

    def _decide(self, judge: AttemptJudge, staying: list[Seat], has_spare: bool) -> Verdict | None:
        attempt = judge.attempt
        tracked = self._keeper.tracked or attempt.tracked
        verdict = judge.judge(tracked, has_spare)
        self._nodes.silence_s, self._nodes.stalled = judge.limits.silence_s, judge.stall.noticed
        if not attempt.settled and attempt.under_way_at:
            self._restart.settle(attempt)
        if verdict is not None or attempt.troubled:
            return verdict
        ready = min(sum(map(self._understudies.is_ready, staying)), len(self._plan.demand.selectors))
        prospects = Prospects(tracked, ready, self.saves.just_now, not self.saves.count, self._overview.step_s or 0.0)
        return self._planner.judge(attempt, judge.snapshot, prospects, self.retry_policy.last_cause)

    def _hear(self, node: Node, heartbeat: Heartbeat) -> None:
        for problem in heartbeat.problems:
            self._announcer.warn_once(f"node {problem}", f"{node.address}: {problem}")
        for process in self._understudies.on(node):
            if vitals := heartbeat.vitals.get(process.pid or 0):
                process.hear(vitals, node.heard_at)
                self._overview.take_output(process, vitals.output)
                if vitals.exit and process.label:
                    self.wakeup.set()

    def _heed_notice(self, attempt: Attempt, notice: Notice) -> None:
        self._keeper.save_now()
        self._seats.wakeup.set()
        self._on_notice(attempt, notice)
