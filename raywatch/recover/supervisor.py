"""Watches a run, and takes it from one attempt to the next.

All of it runs in one event loop, in a thread of its own, so that a slow callback in Ray Train's loop delays no
heartbeat.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from raywatch.config import WatchConfig
from raywatch.diagnose.causes import Cause
from raywatch.diagnose.faults import judge_exits
from raywatch.diagnose.moves import Prospects
from raywatch.diagnose.retries import MACHINE_CAUSES, Allowance, Tally, decide_retry
from raywatch.diagnose.verdict import Remedy, Verdict
from raywatch.record.words import duration
from raywatch.recover.attempt import Attempt, Stage
from raywatch.recover.cast import Cast, Launcher
from raywatch.recover.incidents import Incidents
from raywatch.recover.news import News
from raywatch.recover.nodes import Node, Nodes
from raywatch.recover.overview import Overview
from raywatch.recover.planner import Notice, Planner
from raywatch.recover.referee import Lessons, Referee
from raywatch.recover.saves import Saves
from raywatch.recover.seats import Demand, Seats
from raywatch.recover.stall import NOTICED_S
from raywatch.recover.timing import TICK_S, Bell, Clock, in_thread, spawn
from raywatch.state.keeper import Keeper
from raywatch.watch.heartbeat import Heartbeat

logger = logging.getLogger(__name__)

_SAY_WAITING_AFTER_S = 2.0
_REFILL_AFTER_S = 5.0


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
        self, plan: Plan, launcher: Launcher, news: News, keeper: Keeper, on_notice: Callable[[Attempt, Notice], None]
    ) -> None:
        self._plan, self._news, self._keeper, self._on_notice = plan, news, keeper, on_notice
        self._clock, self.bell = Clock(), Bell()
        self._overview = Overview(plan.name, news, self._clock)
        self.nodes = Nodes(plan.run_id, self._clock, self._hear, news.warn_once)
        self._cast = Cast(launcher, self.nodes, self._clock, self._overview.take_output)
        self._seats = Seats(plan.run_id, plan.demand, self.nodes, self._clock, self._cast.dismiss)
        self._incidents = Incidents(plan.name, news)
        self._planner = Planner(plan.resize_interval_s, plan.grace_s, self._heed_notice)
        self.saves = Saves(news, plan.config.checkpoint_every_s)
        self._numbers = itertools.count(news.journal.next_attempt)
        self._lessons, self._tally = Lessons(), Tally()
        self.attempt: Attempt | None = None
        self._referee: Referee | None = None
        self._settled = False
        """The present attempt has taken a step, and the incidents before it are closed."""
        self._size_before: tuple[int, int | None] | None = None
        self._best, self._stepless = (0, 0, 0), 0
        self._moved: tuple[object, float | None] = (None, time.time())
        self._loops = [
            spawn(self._repeat(self._tick, self.bell)),
            spawn(self._repeat(self._seats.tend, self._seats.bell)),
        ]

    @property
    def start_is_suspect(self) -> bool:
        """Attempts fail before their first step, so the state that they start from may be at fault."""
        return self._stepless >= 2

    async def wait_for_seats(self) -> int:
        """Returns the number of workers that can start. Waiting uses up no retry."""
        enough, began, limit_s = self._seats.when_enough(), time.monotonic(), self._plan.config.capacity_timeout_s
        said = False
        while not (await asyncio.wait([enough], timeout=min(_SAY_WAITING_AFTER_S, limit_s or 1e9)))[0]:
            shortage, waited_s = self._seats.shortage(), time.monotonic() - began
            self._news.journal.emit("state", state="waiting", detail=shortage)
            if not said:
                said = True
                why = f"{self._incidents.open[-1].summary}\n          " if self._incidents.open else ""
                self._news.say(logging.WARNING, f"{why}waiting for machines: {shortage}")
            if limit_s is not None and waited_s >= limit_s:
                enough.cancel()
                summary = f"no machines after {duration(waited_s)}: {shortage}"
                cause = self._incidents.open[-1].cause if self._incidents.open else Cause.ENVIRONMENT
                advice = "Add machines, ask for fewer workers, or raise WatchConfig.capacity_timeout_s."
                self._incidents.begin(
                    Verdict(cause, Remedy.END, (), summary, (), advice), None, "wait", "", time.time()
                )
                self._incidents.give_up(f"capacity_timeout_s is {limit_s:g}")
                raise NoCapacity(f"{summary}. {advice}")
        self._news.journal.emit("state", state="recovering" if self._incidents.open else "starting")
        return len(self._seats.choose())

    async def begin_attempt(self) -> Attempt:
        while len(seats := self._seats.choose()) < self._plan.demand.least or any(seat.worker for seat in seats):
            await self.wait_for_seats()
        for seat in self._seats.all():
            seat.rank = None
        start_step = self.attempt.step if self.attempt else 0
        workers = [self._cast.promote(seat) for seat in seats]
        attempt = Attempt(next(self._numbers), seats, workers, self._clock, start_step=start_step)
        self.attempt, self._settled = attempt, False
        self._referee = Referee(
            attempt,
            self._plan.config,
            self._lessons,
            self._news,
            self._incidents,
            lambda: self.saves.unsaved_s(attempt),
        )
        self._overview.begin_attempt()
        self.bell.ring()
        return attempt

    async def gather(
        self,
        attempt: Attempt,
        rank: Callable[[], list[int]],
        on_error: Callable[[Attempt, int, BaseException], None],
    ) -> None:
        """Wait until all are warm, and put them in the order that `rank` gives. A failure waits for its verdict."""
        warming = [worker.warming for worker in attempt.workers]
        await asyncio.wait(warming, return_when=asyncio.FIRST_EXCEPTION)
        for index, task in enumerate(warming):
            if task.done() and not task.cancelled() and (error := task.exception()):
                on_error(attempt, index, error)
        if attempt.troubled or attempt.verdict.done():
            await asyncio.Event().wait()
        attempt.arrange(rank())
        attempt.stage = Stage.JOINING

    async def launched(self, attempt: Attempt, start_step: int) -> None:
        if attempt.stage is Stage.OVER:
            return
        attempt.start_step = start_step
        attempt.launch()
        self._lessons.failed_starts = 0
        ranks = [{"rank": rank, "node": w.node.address, "pid": w.pid} for rank, w in enumerate(attempt.workers)]
        self._news.journal.emit("attempt_started", attempt=attempt.number, step=start_step, ranks=ranks)
        if not self._incidents.open:
            self._news.journal.emit("state", state="running")

    async def recover(self, verdict: Verdict) -> tuple[Verdict, str | None]:
        """The one restart path: rescue the state, kill every worker, and decide whether to go on.

        Returns the verdict, with what has been learned since, and the reason to give up if there is one.
        """
        attempt, referee, noticed_at = self.attempt, self._referee, time.time()
        assert attempt is not None and referee is not None
        started = attempt.stage is Stage.TRAINING
        self._news.journal.emit("state", state="recovering")
        for rank in verdict.ranks if verdict.remedy is Remedy.RETIRE else ():
            attempt.seats[rank].retired = attempt.seats[rank].node.retired = True
        if verdict.cut and (peer := self.nodes.get(verdict.cut[0])) and (node := self.nodes.get(verdict.cut[1])):
            self.nodes.shun_until_reachable(node, peer)
        self._seats.bell.ring()

        safe_step = await self._end(attempt, verdict)
        if verdict.cause is Cause.PROCESS_KILLED and not verdict.raised:
            # Only Ray knows if it was its own memory monitor that killed, and it says so a moment later.
            for view, now in zip(referee.snapshot.ranks, attempt.views(), strict=True):
                view.ray_says, view.step = now.ray_says, now.step
            verdict = judge_exits(referee.snapshot, referee.limits) or verdict
        if not self._settled and attempt.under_way_at:
            self._settle(attempt)
        action = "restart" if verdict.remedy is not Remedy.MOVE else "move" if verdict.ranks else "resize"
        self._incidents.begin(verdict, attempt, action, referee.stacks(), noticed_at)

        progressed = self._learn(attempt, verdict, started, safe_step)
        self._tally, reason = decide_retry(verdict, started, progressed, self._tally, self._plan.allowance)
        if reason:
            self._incidents.give_up(reason)
        return verdict, reason

    async def stand_down(self) -> None:
        """Every rank has returned, so nothing that happens to them is a fault any more."""
        self._loops[0].cancel()

    def retire(self, node_id: str) -> None:
        for seat in self._seats.all():
            if seat.node.id == node_id:
                seat.retired = seat.node.retired = True

    async def finish_attempt(self, rescue: bool) -> None:
        """End the last attempt. With `rescue`, its state is saved first."""
        attempt = self.attempt
        if attempt is not None and attempt.stage is not Stage.OVER:
            stop = Verdict(Cause.UNKNOWN, Remedy.MOVE, (), "stopped") if rescue else None
            await self._end(attempt, stop)
            if not rescue and not self._settled:
                self._settle(attempt)

    async def close(self, state: str, message: str) -> None:
        for loop in self._loops:
            loop.cancel()
        for incident in self._incidents.open:
            self._news.announce(incident)
        self._overview.refresh(self.attempt, 0, now_or_never=True)
        self._news.journal.emit("run_ended", state=state, message=message)
        self._overview.refresh(None, 0, now_or_never=True)
        await self._seats.release_all()
        await self.nodes.close()

    async def _end(self, attempt: Attempt, verdict: Verdict | None) -> int:
        """Returns the step that the next attempt can start from, if the run is tracked."""
        started, attempt.stage = attempt.stage is Stage.TRAINING, Stage.OVER
        safe_step = 0
        if verdict is not None and started:
            safe_step = await self._rescue(attempt, verdict)
        await self._cast.clear(attempt.seats)
        if started:
            self._news.journal.emit("attempt_ended", attempt=attempt.number, step=attempt.step)
        return safe_step

    async def _rescue(self, attempt: Attempt, verdict: Verdict) -> int:
        reachable = [
            rank
            for rank, worker in enumerate(attempt.workers)
            if worker.vitals.exit is None and not worker.node.gone and not self.nodes.is_quiet(worker.node)
        ]
        planned = verdict.remedy is Remedy.MOVE
        blamed = set() if planned or verdict.raised or verdict.cut else set(verdict.ranks)
        patience_s = min(1 + 2 * (self._overview.step_s or 0), 12) if planned else 0.0
        try:
            rescue = await in_thread(self._keeper.rescue, reachable, blamed, patience_s)
        except Exception as error:
            self._news.warn("rescue", f"the state could not be rescued ({error!r}), so the last checkpoint is used")
            return 0
        untracked = (
            "the function resumes from its last reported checkpoint" if self.saves.count else "nothing was saved"
        )
        if attempt.under_way_at or not self._incidents.why_redone:
            self._incidents.why_redone = rescue.why if self._keeper.tracked else untracked
        return rescue.step or 0

    def _learn(self, attempt: Attempt, verdict: Verdict, started: bool, safe_step: int) -> bool:
        """Returns whether the attempt made progress: a later step than any before, or later state to resume from."""
        lessons = self._lessons
        if started and verdict.cause is Cause.HANG:
            lessons.hung_at_step = attempt.step
        if not started and verdict.cause is Cause.NETWORK:
            lessons.failed_starts += 1
        if attempt.under_way_at:
            self._stepless = 0
        elif started and verdict.cause not in MACHINE_CAUSES:
            self._stepless += 2 if verdict.raised and verdict.cause is Cause.STORAGE else 1
        if verdict.ranks:
            self._planner.shrunk_by = verdict.cause
        reached = (attempt.step, safe_step, self.saves.count)
        best, self._best = self._best, (*map(max, self._best, reached),)  # type: ignore[assignment]
        return attempt.under_way_at is not None and self._best != best

    def _hear(self, node: Node, heartbeat: Heartbeat) -> None:
        for problem in heartbeat.problems:
            self._news.warn_once(f"node {problem}", f"{node.address}: {problem}")
        for process in self._cast.on(node):
            if vitals := heartbeat.vitals.get(process.pid or 0):
                process.vitals, process.heard_at, process.heard_wall_s = vitals, node.heard_at, time.time()
                self._overview.take_output(process, vitals.output)
                if vitals.exit and process.label:
                    self.bell.ring()

    def _heed_notice(self, attempt: Attempt, notice: Notice) -> None:
        self._keeper.save_now()
        self._seats.bell.ring()
        self._on_notice(attempt, notice)

    async def _repeat(self, work: Callable, bell: Bell) -> None:
        while True:
            pause_s = TICK_S
            try:
                pause_s = await work()
            except Exception as error:
                logger.debug("Watching failed", exc_info=True)
                self._news.warn_once(f"internal {error!r}"[:80], f"watching met an error and goes on: {error!r}")
            await bell.wait(pause_s)

    async def _tick(self) -> float:
        """Returns the time until the next tick, which is short while a verdict may be near."""
        seats, attempt, referee = self._seats.all(), self.attempt, self._referee
        self.nodes.refresh({seat.node for seat in seats})
        staying = self._seats.staying()
        spares = [seat for seat in staying if seat.worker is None]
        live = attempt is not None and attempt.stage is not Stage.OVER
        self._overview.refresh(attempt, sum(seat.warm for seat in spares) if live else 0)
        self._alert_if_stuck(attempt)
        if attempt is None or referee is None or not live or attempt.verdict.done():
            return TICK_S

        tracked = self._keeper.tracked or attempt.tracked
        verdict = referee.judge(tracked, has_spare=bool(spares))
        self.nodes.silence_s, self.nodes.stalled = referee.limits.silence_s, referee.stall.seconds >= NOTICED_S * 0.8
        if not self._settled and attempt.under_way_at:
            self._settle(attempt)
        if verdict is None and not attempt.troubled:
            ready = min(sum(map(self._cast.is_ready, staying)), len(self._plan.demand.selectors))
            step_s = self._overview.step_s or 0.0
            prospects = Prospects(tracked, ready, self.saves.just_now, not self.saves.count, step_s)
            verdict = self._planner.judge(attempt, referee.snapshot, prospects)
        if verdict is not None:
            attempt.verdict.set_result(verdict)
            return TICK_S

        quiet = any(self.nodes.is_quiet(node) for node in {seat.node for seat in attempt.seats})
        # Importing torch takes CPU from a start that is under way, so it waits for the first step or for trouble.
        if self._settled or quiet or self._clock.now() - (attempt.launched_at or 1e18) > _REFILL_AFTER_S:
            self._cast.refill(staying)
        for seat in spares:
            if seat.understudy and any(gpu.fault for gpu in seat.understudy.vitals.gpus):
                seat.retired = seat.node.retired = True
        if attempt.stage is Stage.TRAINING:
            self._keeper.tick(attempt.step, self._overview.step_s)
            self.saves.advise(attempt, restarted=self._tally != Tally())
            self._warn_of_storage(attempt)
            state = "paused" if referee.paused else "held" if referee.held_until else "running"
            self._news.journal.emit(
                "state", state="recovering" if state == "running" and self._incidents.open else state
            )
        return 0.05 if quiet or attempt.troubled else TICK_S

    def _settle(self, attempt: Attempt) -> None:
        """The attempt has taken its first step."""
        self._settled, began = True, attempt.under_way_at
        if began and attempt.launched_at is not None:
            self._lessons.restart_s = 1 + (self._clock.now() - attempt.launched_at) - (time.time() - began)
        size = len(attempt.workers), self._keeper.global_batch_size
        if self._incidents.open and self._size_before and self._size_before[0] != size[0]:
            self._incidents.amend(action="resize", note=_describe_resize(self._size_before, size))
        self._size_before = size
        self._incidents.close(began, max(worker.vitals.position.start_step for worker in attempt.workers))

    def _warn_of_storage(self, attempt: Attempt) -> None:
        """A tracked function is refused. Any other may never save, and then runs as it would under `TorchTrainer`."""
        for rank, worker in enumerate(attempt.workers):
            if worker.hello and worker.hello.storage_problem and not attempt.troubled:
                message = f"no checkpoint can be saved from {worker.node.address}: {worker.hello.storage_problem}"
                return self._news.warn_once("reach", message, [rank])

    def _alert_if_stuck(self, attempt: Attempt | None) -> None:
        mark, since = self._moved
        now = (attempt.step, attempt.reports) if attempt and attempt.under_way_at else mark
        if now != mark:
            self._moved = now, time.time()
        elif since is not None and time.time() - since >= self._plan.config.alert_after_s:
            self._moved = mark, None
            status = self._news.journal.status()
            detail = f" ({status['detail']})" if status["detail"] else ""
            summary = f"no progress for {duration(time.time() - since)}: the run is {status['state']}{detail}"
            self._incidents.alert(summary, status["step"], since, "wait" if status["state"] == "waiting" else "warn")


def _describe_resize(before: tuple[int, int | None], after: tuple[int, int | None]) -> str:
    workers = f"the run went from {before[0]} to {after[0]} workers"
    if before[1] is None or after[1] is None:
        return f"{workers}, and its global batch size with them, unless the function divides it by the world size"
    if before[1] == after[1]:
        return f"{workers}; the global batch size stays {after[1]:,}"
    return f"{workers}, and the global batch size from {before[1]:,} to {after[1]:,}"
