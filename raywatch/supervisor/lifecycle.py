"""The state machine that owns a run. `raywatch.messages.lifecycle` shows how Ray Train's loop talks to it.

All of it runs in one event loop, which nothing blocks. Only this file changes the state.
"""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any

from raywatch.diagnose.causes import Cause
from raywatch.diagnose.moves import Prospects
from raywatch.diagnose.verdict import Remedy, Verdict
from raywatch.messages import lifecycle as messages
from raywatch.messages.errors import describe
from raywatch.messages.heartbeat import Heartbeat
from raywatch.messages.lifecycle import Ended, Event, Outcome, Prepared, Refused
from raywatch.supervisor import states
from raywatch.supervisor.announcer import Announcer
from raywatch.supervisor.attempt import Attempt, Stage
from raywatch.supervisor.cluster import Cluster
from raywatch.supervisor.commands import obey
from raywatch.supervisor.ending import Endings
from raywatch.supervisor.groups import Seat
from raywatch.supervisor.incidents import Incidents
from raywatch.supervisor.judge import AttemptJudge
from raywatch.supervisor.losses import Losses
from raywatch.supervisor.moves import MovePlanner
from raywatch.supervisor.nodes import Node, Nodes
from raywatch.supervisor.overview import Overview
from raywatch.supervisor.plan import Plan
from raywatch.supervisor.retry_policy import RetryPolicy
from raywatch.supervisor.saves import Saves
from raywatch.supervisor.seats import Seats
from raywatch.supervisor.snapshots.coordinator import Places, RankLink, Snapshots
from raywatch.supervisor.states import ENDS, TRANSITIONS, State
from raywatch.supervisor.timing import TICK_S, Clock, Wakeup, spawn, within
from raywatch.supervisor.understudies import Understudies

_SAY_WAITING_AFTER_S, _ROOM_KNOWN_WITHIN_S, _REFILL_AFTER_S, _QUICK_TICK_S = 2.0, 15.0, 5.0, 0.05
_RELEASED_WITHIN_S, _CLEARED_WITHIN_S = 60.0, 90.0
_UNSURE = "raywatch could not make sure that the run's last state is in storage. The warning before this says why."


class Lifecycle:
    """`tell` passes an event to Ray Train's loop."""

    def __init__(
        self,
        plan: Plan,
        cluster: Cluster,
        announcer: Announcer,
        make_snapshots: Callable[[Callable[[], Places]], Snapshots],
        tell: Callable[[Event], object],
    ) -> None:
        self._plan, self._cluster, self._announcer, self._tell = plan, cluster, announcer, tell
        self._loop = asyncio.get_running_loop()
        self._clock, self._wakeup = Clock(self._loop.time, cluster.time), Wakeup()
        clock, config = self._clock, plan.config
        self._overview = Overview(cluster, announcer, clock)
        self._nodes = nodes = Nodes(cluster, clock, self._hear, self._holds_state, announcer.warn_once)
        self._understudies = Understudies(cluster, nodes, self._overview.take_output)
        self._seats = Seats(plan.demand, cluster, nodes, self._understudies.dismiss, self._secure)
        self._snapshots = snapshots = make_snapshots(self._places)
        snapshots.writer.on_commit = lambda path, metrics: tell(
            messages.Committed(path, metrics, tuple(snapshots.kept()))
        )
        self._retry_policy, self._saves = (
            RetryPolicy(plan.allowance),
            Saves(announcer, clock, config.checkpoint_every_s),
        )
        self._incidents = Incidents(plan.name, announcer, clock, config.alert_after_s)
        self._endings = Endings(snapshots, nodes, announcer, self._incidents, self._retry_policy, self._saves)
        self._losses = Losses(nodes, self._incidents, announcer)
        self._planner = MovePlanner(plan.resize_interval_s, plan.grace_s, self._heed_notice)
        self._numbers = itertools.count(announcer.journal.next_attempt)

        self.state, self._since = State.WAITING, clock.now()
        self.deadline_s: float | None = None
        """How long the present state may last."""
        self.on_change: Callable[[State], object] = lambda state: None
        self._work: asyncio.Task | None = None
        """What the present state does besides the ticks."""
        self._judge: AttemptJudge | None = None
        """Of the latest attempt."""
        self._next: asyncio.Future[Prepared | Ended | Refused] | None = None
        """Set while Ray Train's loop waits for an attempt."""
        self._end: State | None = None
        """Set once the run is to end."""
        self._outcome, self._over = Outcome(), asyncio.Event()
        self._safe_step = 0
        self._said_waiting = self._was_quiet = False
        self._seats.want(True)
        self._ticking = spawn(self._repeat(self._tick, self._wakeup))
        self._tending = spawn(self._repeat(self._tend, self._seats.wakeup))

    @property
    def attempt(self) -> Attempt | None:
        """The latest, which may be over."""
        return self._judge.attempt if self._judge else None

    # Messages.

    def post(self, message: messages.Post) -> None:
        attempt = self.attempt
        if attempt is None or attempt.number != message.attempt or self.state in ENDS:
            return
        match message:
            case messages.FromWorker(_, rank, content):
                self._snapshots.receive(attempt.number, rank, content)
            case messages.Reported(_, step, metrics, has_checkpoint, knew_of_notice):
                self._announcer.journal.report(step, metrics)
                attempt.note_report()
                if has_checkpoint:
                    self._saves.note_checkpoint(knew_of_notice)
                    self._wakeup.set()
            case messages.Failed(_, rank, trouble):
                attempt.note_trouble(rank, trouble)
                self._wakeup.set()
            case messages.Launched() if self.state is State.STARTING:
                self._launch(attempt, message)
            case messages.Restart(_, summary) if attempt.stage is not Stage.OVER:
                self._end_attempt(attempt, Verdict(Cause.UNKNOWN, Remedy.MOVE, (), summary))
            case messages.Returned() if self.state is State.TRAINING:
                attempt.returned, self._end = message, State.FINISHED
                self._end_attempt(attempt, None)

    async def ask(self, request: messages.Request) -> Any:
        attempt = self.attempt
        match request:
            case messages.NextAttempt(evicted):
                return await self._await_attempt(evicted)
            case messages.Release(number):
                if attempt is None or attempt.number != number:
                    return None
                attempt.released.set()
                await attempt.concluded.wait()
                return attempt.ended
            case messages.Stop(failed):
                self._stop(State.FAILED if failed else State.STOPPED)
                await self._over.wait()
                return self._outcome
            case messages.Close(state, message):
                return await self._close(state, message)
            case _:
                return await obey(request, attempt, self._announcer)

    async def _await_attempt(self, evicted: tuple[str, ...]) -> Prepared | Ended | Refused:
        if self._end:
            return Refused("the run has ended")
        for seat in self._seats.all():
            if seat.node.id in evicted:
                seat.retired = True
                self._nodes.retire(seat.node)
        if self._next is None:
            self._next = self._loop.create_future()
            self._wakeup.set()
        return await asyncio.shield(self._next)

    def _answer_next(self, answer: Prepared | Ended | Refused) -> None:
        if self._next is not None:
            self._next.set_result(answer)
            self._next = None

    def _stop(self, end: State) -> None:
        self._end = self._end or end
        self._answer_next(Refused("the run has ended"))
        if attempt := self.attempt:
            attempt.released.set()
        if attempt and attempt.stage is not Stage.OVER:
            self._end_attempt(attempt, None)
        elif self.state is State.WAITING:
            self._enter(State.CLEARING, self._leave(), self._after_clearing)

    async def _close(self, state: str, message: str) -> None:
        self._ticking.cancel()
        if state == "finished" and self.attempt:
            self._incidents.expect_checkpoints(None, self.attempt)
        for incident in self._incidents.open:
            self._announcer.announce(incident)
        self._overview.refresh(self.attempt, 0, now_or_never=True)
        self._announcer.journal.emit("run_ended", state=state, message=message)
        self._overview.refresh(None, 0, now_or_never=True)
        await self._nodes.close()

    # Transitions.

    def _enter(
        self, state: State, work: Coroutine[Any, Any, None] | None = None, then: Callable[[], None] | None = None
    ) -> None:
        """`work` is given up when the state ends or its deadline passes. Unless the state has ended, `then` follows."""
        assert state in TRANSITIONS[self.state], f"{self.state} cannot lead to {state}"
        if self._work is not None and self._work is not asyncio.current_task():
            self._work.cancel()
        saving_s = self._snapshots.leave_s + (self._snapshots.writer.last_write_s or 0.0)
        self.state, self._since, self._said_waiting = state, self._clock.now(), False
        self.deadline_s = states.deadline_s(state, self._plan.config, saving_s)
        self._work = spawn(self._do(work, then)) if work else None
        if work and self._work:
            self._work.add_done_callback(lambda _: work.close())  # It may be cancelled before it has begun.
        if state is not State.STARTING and state is not State.RESCUING:
            self._seats.want(state is State.WAITING)
        self._wakeup.set()
        self.on_change(state)

    async def _do(self, work: Coroutine[Any, Any, None], then: Callable[[], None] | None) -> None:
        deadline = asyncio.timeout(self.deadline_s if then else None)  # That of a start is met with a verdict.
        try:
            async with deadline:
                await work
        except Exception as error:
            late = f"{self.state.value} took more than {self.deadline_s or 0:.0f} s, and was cut short"
            self._announcer.warn_of_error(TimeoutError(late) if deadline.expired() else error)
        if then:
            then()

    def _start(self, seats: list[Seat]) -> None:
        for seat in self._seats.all():
            seat.rank = None
        start_step = self.attempt.step if self.attempt else 0
        workers = [self._understudies.promote(seat) for seat in seats]
        attempt = Attempt(next(self._numbers), seats, workers, self._clock, start_step=start_step)
        self._judge = AttemptJudge(
            attempt, self._plan.config, self._cluster, self._retry_policy, self._announcer, self._incidents, self._saves
        )
        self._overview.begin_attempt()
        self._seats.want(False)
        self._announcer.journal.emit("state", state="recovering" if self._incidents.open else "starting")
        self._enter(State.STARTING, self._prepare(attempt))

    async def _prepare(self, attempt: Attempt) -> None:
        """A failure waits for its verdict."""
        try:
            if not await attempt.gather(self._cluster.rank_order):
                return self._wakeup.set()
            links = [RankLink(worker.node.id, worker.pid or 0, worker.actor.ask) for worker in attempt.workers]
            resume = await self._snapshots.begin_attempt(attempt.number, links)
        except Exception as error:
            return attempt.note_trouble(None, describe(error))
        attempt.handed_over, tracked, stepped = True, self._snapshots.tracked, self._retry_policy.stepped
        handles = tuple(worker.actor.handle for worker in attempt.workers)
        self._answer_next(Prepared(attempt.number, handles, attempt.node_ids, resume, tracked, stepped))

    def _launch(self, attempt: Attempt, launched: messages.Launched) -> None:
        self._saves.begin_attempt(launched.has_checkpoint)
        attempt.launch(self._snapshots.start_step if self._snapshots.tracked else launched.reported_step)
        ranks = [{"rank": rank, "node": w.node.address, "pid": w.pid} for rank, w in enumerate(attempt.workers)]
        self._announcer.journal.emit("attempt_started", attempt=attempt.number, step=attempt.start_step, ranks=ranks)
        self._enter(State.TRAINING)

    def _end_attempt(self, attempt: Attempt, verdict: Verdict | None) -> None:
        """With no verdict, the function has returned or the run was stopped."""
        attempt.end(verdict)
        if attempt.handed_over:
            self._tell(messages.Judged(attempt.number, verdict))
        if verdict:
            self._announcer.journal.emit("state", state="recovering")
            self._endings.avoid_nodes(attempt, verdict)
            self._seats.wakeup.set()

        def clear() -> None:
            self._enter(State.CLEARING, self._clear(attempt), self._after_clearing)

        if self.state is State.TRAINING:
            self._enter(State.RESCUING, self._rescue(attempt), clear)
        else:
            clear()

    async def _rescue(self, attempt: Attempt) -> None:
        if attempt.returned is None:
            await self._endings.rescue(attempt, self._overview.step_s or 0.0)
            self._safe_step = attempt.safe_step
        elif not attempt.returned.had_finished:
            self._outcome = Outcome(_UNSURE)
            self._outcome = Outcome(
                await self._snapshots.finish(attempt.returned.metrics, attempt.returned.return_value)
            )
        attempt.rescued_at = self._clock.wall()
        await within(attempt.released.wait(), _RELEASED_WITHIN_S)

    async def _clear(self, attempt: Attempt) -> None:
        assert self._judge is not None
        await within(self._understudies.clear(attempt.seats), _CLEARED_WITHIN_S)
        attempt.ended = Ended(attempt.number, attempt.verdict, attempt.node_ids)
        try:
            attempt.ended = self._endings.conclude(self._judge, self._overview.step_s or 0.0)
        except Exception as error:
            self._announcer.warn_of_error(error)
        attempt.concluded.set()
        if attempt.ended.gave_up:
            self._end = self._end or State.FAILED
            self._answer_next(attempt.ended)
        if self._outcome.unsaved:
            self._end = State.FAILED
            self._incidents.give_up_saving(self._outcome.unsaved, attempt)
        if self._end:
            await self._leave()

    async def _leave(self) -> None:
        """The seats go only when the state that their nodes hold is safe."""
        self._tending.cancel()
        snapshots, unsaved = self._snapshots, self._outcome.unsaved
        self._outcome = Outcome(unsaved or (_UNSURE if snapshots.tracked and self._end is not State.FINISHED else None))
        if not unsaved:
            await snapshots.secure()
        left_over = await snapshots.close()
        self._outcome = Outcome(unsaved or left_over, result=snapshots.finished_result())
        await self._seats.release_all()
        try:
            newest = await snapshots.newest_checkpoint() if snapshots.tracked else None
            self._outcome = replace(self._outcome, checkpoint=newest, kept=tuple(snapshots.kept()))
        except Exception as error:
            self._announcer.warn("closing", f"the run's newest checkpoint could not be looked up ({error!r})")

    def _after_clearing(self) -> None:
        self._enter(self._end or State.WAITING)
        if self._end:
            self._tending.cancel()
            spawn(self._seats.release_all())  # In case the clearing was cut short.
            self._over.set()

    # Ticks.

    async def _repeat(self, work: Callable[[], Coroutine[Any, Any, float]], wakeup: Wakeup) -> None:
        while True:
            pause_s = TICK_S
            try:
                pause_s = await work()
            except Exception as error:
                self._announcer.warn_of_error(error)
            await wakeup.wait(pause_s)

    async def _tend(self) -> float:
        pause_s = await self._seats.tend()
        if self.state is State.WAITING:
            self._try_to_start()
        return pause_s

    async def _tick(self) -> float:
        """Returns the time until the next tick, which is short while a verdict may be near."""
        seated = dict.fromkeys(seat.node for seat in self._seats.all())
        self._nodes.refresh(set(seated))
        if self.state in ENDS:
            self._overview.refresh(self.attempt, 0)
            return TICK_S
        self._losses.judge(seated, self.attempt, self.state is State.WAITING)
        pause_s, judge = TICK_S, self._judge
        if judge and self.state in (State.STARTING, State.TRAINING):
            pause_s = self._watch(judge)
        else:
            self._overview.refresh(self.attempt, 0)
        if self.state is State.WAITING and self._next and not self._try_to_start():
            self._wait_for_machines()
        else:
            self._expect_progress()
        attempt = self.attempt
        live = attempt is not None and self.state in (State.TRAINING, State.RESCUING)
        self._snapshots.tick(attempt.step if attempt and live else self._safe_step, self._overview.step_s)
        if attempt and not self._end:
            self._incidents.expect_checkpoints(self._snapshots.overdue(), attempt)
        return pause_s

    def _expect_progress(self) -> None:
        attempt = self.attempt
        self._incidents.expect_progress((attempt.step, attempt.reports) if attempt and attempt.settled else None)

    def _try_to_start(self) -> bool:
        """Returns whether there are enough seats."""
        if self._next is None or (seats := self._seats.for_start()) is None:
            return False
        if self._clock.now() - self._since >= self._retry_policy.pause_s:
            self._losses.judge(dict.fromkeys(seat.node for seat in self._seats.all()), self.attempt, waiting=True)
            self._start(seats)
        return True

    def _wait_for_machines(self) -> None:
        """It uses up no retry."""
        config, waited_s = self._plan.config, self._clock.now() - self._since
        self._understudies.refill([seat for seat in self._seats.choose() if seat.worker is None], gently=False)
        if self._seats.room is None and waited_s < _ROOM_KNOWN_WITHIN_S:
            return
        limit_s = config.capacity_timeout_s
        if waited_s >= min(_SAY_WAITING_AFTER_S, config.alert_after_s, limit_s or _SAY_WAITING_AFTER_S):
            self._announcer.journal.emit("state", state="waiting", detail=self._seats.shortage())
            if not self._said_waiting:
                self._said_waiting = True
                self._incidents.say_waiting(self._seats.shortage())
        self._expect_progress()
        if limit_s is not None and waited_s >= limit_s:
            self._answer_next(Refused(self._incidents.give_up_waiting(self._seats.shortage(), limit_s)))
            self._stop(State.FAILED)

    def _watch(self, judge: AttemptJudge) -> float:
        attempt, staying = judge.attempt, self._seats.staying()
        spares = [seat for seat in staying if seat.worker is None]
        if verdict := self._decide(judge, staying, _covers_any_node(spares, attempt.seats)):
            self._end_attempt(attempt, verdict)
            return TICK_S
        quiet = any(self._nodes.is_quiet(node) for node in {seat.node for seat in attempt.seats})
        if quiet and not self._was_quiet:
            self._seats.wakeup.set()
        self._was_quiet = quiet
        if quiet or self._may_refill(attempt):
            self._understudies.refill(staying, gently=not quiet and not attempt.troubled)
        self._overview.refresh(attempt, sum(seat.warm for seat in spares))
        if self.state is State.TRAINING:  # after the ranks' rows, so that a reader never sees it ahead of them
            shown = judge.state or ("recovering" if self._incidents.open else "running")
            self._announcer.journal.emit("state", state=shown)
            self._saves.advise(attempt, self._retry_policy.restarted)
            self._tell(messages.Progressed(attempt.step, self._snapshots.writer.last_write_s))
        return _QUICK_TICK_S if quiet or attempt.troubled else TICK_S

    def _may_refill(self, attempt: Attempt) -> bool:
        """Whether to start new understudies now."""
        # Importing torch takes CPU from a start that is under way. But one lost node is often followed by another.
        if attempt.settled or attempt.running_s > _REFILL_AFTER_S:
            return True
        after_a_loss = any(incident.cause is Cause.NODE_LOST for incident in self._incidents.open)
        return after_a_loss and all(worker.warm for worker in attempt.workers)

    def _decide(self, judge: AttemptJudge, staying: list[Seat], has_spare: bool) -> Verdict | None:
        attempt, saves, policy = judge.attempt, self._saves, self._retry_policy
        tracked = self._snapshots.tracked or attempt.tracked
        verdict = judge.judge(tracked, has_spare)
        self._nodes.silence_s = judge.limits.silence_s
        self._nodes.stalled = judge.stall.noticed or attempt.stage is Stage.WARMING
        if not attempt.settled and attempt.under_way_at and self.state is State.TRAINING:
            self._endings.settle(attempt)
        if verdict is not None or attempt.troubled:
            return verdict
        prospects = Prospects(
            tracked,
            warm_seats=min(sum(map(self._understudies.is_ready, staying)), len(self._plan.demand.selectors)),
            just_saved=saves.just_now,
            never_saves=not saves.count,
            step_s=self._overview.step_s or 0.0,
            saved_under_notice=saves.under_notice,
            leave_s=self._snapshots.leave_s,
            restart_s=policy.restart_s + (self._snapshots.leave_s if tracked else saves.unsaved_s(attempt)),
        )
        return self._planner.judge(attempt, judge.snapshot, prospects, policy.shrunk_by(len(attempt.seats)))

    # For the parts.

    def _hear(self, node: Node, heartbeat: Heartbeat) -> None:
        for problem in heartbeat.problems:
            self._announcer.warn_once(f"node {problem}", f"{node.address}: {problem}")
        for process in self._understudies.on(node):
            if vitals := heartbeat.vitals.get(process.pid or 0):
                process.hear(vitals, node.heard_at)
                self._overview.take_output(process, vitals.output)
                if vitals.exit and process.label:
                    self._wakeup.set()

    def _heed_notice(self, attempt: Attempt, notice: messages.Noticed) -> None:
        self._snapshots.save_now()
        self._seats.wakeup.set()
        for worker in attempt.workers:
            worker.actor.notify(notice)
        self._tell(notice)

    def _places(self) -> Places:
        nodes = self._nodes
        return Places(
            live=frozenset(node.id for node in nodes if not node.gone and not nodes.is_quiet(node)),
            leaving=frozenset(node.id for node in nodes if node.leaves_at or node.retired),
            seated=frozenset(seat.node.id for seat in self._seats.staying()),
            home=self._cluster.home,
        )

    def _holds_state(self, node_id: str) -> bool:
        return self.state not in ENDS and self._snapshots.needs(node_id)

    async def _secure(self) -> None:
        await self._snapshots.secure()


def _covers_any_node(spares: list[Seat], seats: list[Seat]) -> bool:
    """Whichever node is lost, the spares on the others can take its workers."""
    beside = Counter(seat.node for seat in spares)
    used = Counter(seat.node for seat in seats) if spares else {}
    return bool(spares) and all(len(spares) - beside[node] >= count for node, count in used.items())
