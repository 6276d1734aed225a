"""A tracked rank: what `raywatch.worker` does at each boundary, and how it answers the supervisor."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from raywatch.checkpoint.snapshot import Key, Own, Position, Shard, Snapshot
from raywatch.diagnose.causes import Cause
from raywatch.diagnose.phases import Phase
from raywatch.messages import snapshots as messages
from raywatch.messages.errors import Raised
from raywatch.messages.snapshots import Halt, Save, Schedule, Staged
from testbed.simulator.rank import Rank
from testbed.simulator.sharding import overlap
from testbed.simulator.staging import NO_STORE, Copy, Stager
from testbed.simulator.stores import Store
from testbed.simulator.weights import Weights
from testbed.simulator.worker import Script, Worker

if TYPE_CHECKING:
    from testbed.simulator.ray_train import Attempt

_STORE_S, _WRITE_S, _FLAW_S, _ANSWER_S, _REMEMBERED = 60.0, 600.0, 5.0, 5.0, 4


def own_state(rank: int, step: int) -> bytes:
    return b"rank %d at step %d" % (rank, step)


class TrackedRank(Rank):
    def __init__(self, attempt: "Attempt", number: int, worker: Worker) -> None:
        super().__init__(attempt, number, worker)
        self._resume: messages.Resume = attempt.resume
        self._start = self._resume.snapshot.position if self._resume.snapshot else Position()
        self._schedule = Schedule(-1, 0, self._resume.deal)
        self._tracking = False
        self._halt: Halt | None = None
        self._step = self._start.step
        """Counts an update that has begun."""
        self._live: Position | None = None
        self._updating: Position | None = None
        """The clean boundary from which the present update began."""
        self._updated = False
        self._repeated: Weights | None = None
        """The rescued weights that stand in for the first iteration's update."""
        self._why, self._settles_at = "the fault came before the first step", 0.0
        self._recent, self._pinned = deque[Key](maxlen=_REMEMBERED), deque[Key](maxlen=_REMEMBERED)
        self._taken: Key | None = None
        self._saved: Key | None = None
        self._held_back: list[Staged] = []
        self._sent: tuple[Staged, ...] = ()
        self._best = -math.inf
        self.stager = Stager(self)
        self._sampled: int | None = None
        self._compared: messages.Compared | None = None

    # The actor's thread.

    def ask(self, request: Any, answer: Callable[[Any], None]) -> None:
        if isinstance(request, Halt):
            self._halt = request
        elif isinstance(request, Schedule) and request.number > self._schedule.number:
            self._schedule = request
        elif isinstance(request, messages.Saved):
            self._saved = request.key
        elif isinstance(request, messages.Compared):
            self._compared = request
        self.worker.wake()
        match request if self._tracking else None:
            case Halt():
                answer(self._standing())
            case messages.Stage():
                self._rescue(request, answer, self.world.loop.now + min(request.timeout_s, _STORE_S))
            case messages.GiveOwn(key) if key in self._recent or key in self._pinned:
                answer(messages.OwnAnswer(self._own(key), behind=False))
            case messages.GiveOwn(key):
                answer(messages.OwnAnswer(Own(None, {}, None), behind=not self._recent or self._recent[-1] < key))
            case _:
                answer(None)

    def left(self, key: Key) -> tuple[Key, Own] | None:
        found = max((each for each in (*self._recent, *self._pinned) if each <= key), default=None)
        return None if found is None or len(self.attempt.ranks) == 1 else (found, self._own(found))

    def _standing(self) -> messages.Standing:
        self._release()
        for share in self._sent:
            self.world.invariants.told(self, share)
        live, updated, size = self._live and self._live.key, self._offered(True), self.stager.size
        settles_in_s = max(self._settles_at - self.world.loop.now, 0.0)
        return messages.Standing(
            self._step, live, self._why, settles_in_s, size, updated and updated.key, (), self._sent
        )

    def _offered(self, updated: bool) -> Position | None:
        if not updated:
            return self._live
        return self._updating if self._updated and len(self.attempt.ranks) > 1 else None

    def _rescue(self, request: messages.Stage, answer: Callable[[Any], None], deadline: float) -> None:
        def end(copy: Copy) -> None:
            staged = copy.end() if self._offered(request.updated) is at else None
            if staged is None or staged.flaw:
                return answer(staged.flaw if staged else "the loop went on while its state was taken")
            self.world.invariants.told(self, staged, rescued=True)
            answer(staged)

        at = self._offered(request.updated)
        if at is None or at.key != request.key:
            sent = (each for each in self._sent if each.key == request.key and not each.flaw and not request.updated)
            answer(next(sent, self._why))
        elif store := self._store():
            what = at, self._own(at.key), request.parts, request.deal
            copy = self.stager.copy(store, *what, needed=True, survivors=request.ranks, updated=request.updated)
            self.worker.later(copy.seconds, end, copy)
        elif self.world.loop.now < deadline:
            self.worker.later(0.1, self._rescue, request, answer, deadline)
        else:
            answer(NO_STORE)

    # The training thread.

    def restore(self) -> Script:
        if snapshot := self._resume.snapshot:
            held = yield from self._open(snapshot, [snapshot.layout, *snapshot.parts])
            if snapshot.sharded:
                held += yield from self._open_portions(snapshot)
            yield self.stager.size / self.world.scenario.copy_bytes_per_s
            self.weights = self.world.invariants.read_shards(snapshot, held)
            self.world.invariants.read_own(self.number, snapshot)
            self.position, self.metrics = snapshot.position, dict(snapshot.metrics or {}) or None
            self._repeated = self.weights if snapshot.updated else None
        self._tracking = True
        self.progress.begin(self._start.step, self._start.epoch, tracked=True)
        self._send(messages.Hello(self._start.key, {}, teams=self.stager.teams))

    def boundary(self, last: bool) -> Script:
        if self._repeated:
            return
        yield from self._compare()
        step = self._capture(self.position).step
        if step > self._start.step and (step == self._start.step + 1 or self._schedule.is_due(step)):
            yield from self._take(self._schedule.urgent)
        if step > self._start.step and last:
            yield from self._take(needed=True)

    def update(self, seconds: float) -> Script:
        self._release()
        while (halt := self._halt) and (halt.even_if_dirty or (self._live and self._step >= halt.step)):
            yield None
        self._updating, self._step = self._live, self._step + 1
        self._dirty("the fault came in the middle of an update", 5.0)
        if self._repeated:
            yield self.worker.work("update", seconds)
            self._repeated = None
        else:
            yield from super().update(seconds)
        self._dirty("the fault came between an update and the next batch", 0.03)
        self._updated = True

    def leave_loop(self) -> None:
        self._dirty("the fault came during evaluation, or elsewhere after the epoch's last step")

    def between_epochs(self) -> Script:
        self._capture(self.position)
        if self.job.scored and self.number == 0 and self.metrics and self.metrics["score"] > self._best:
            self._best = self.metrics["score"]
            if not (staged := (yield from self._stage_alone(Save.BEST))).flaw:
                yield from self._deliver(staged)
        elif self.job.scored and self.number and self.metrics and self.stager.teams:
            self._send((yield from self._stage_alone(Save.BEST)))
        yield from self._take(needed=True, save=Save.EPOCH)
        self._dirty("the fault came between two epochs")

    def finish(self) -> Script:
        if self.number == 0:
            self._send(messages.LoopEnded())
        yield from super().finish()
        if self._start.final:
            return
        self._capture(self.position._replace(final=True))
        staged = (yield from self._stage_alone(Save.FINAL)) if self.number == 0 or self.stager.teams else None
        self._dirty("the fault came after the last step")
        if staged:
            yield from self._deliver(staged)

    def fail(self, raised: Raised) -> None:
        self._release()
        self._settles_at = 0.0
        super().fail(raised)

    def _compare(self) -> Script:
        """Sends the fingerprints of presumed replicas as often as a large model's are: twice, as the attempt begins."""
        step, key, first = self.position.step, self.position.key, self._sampled is None
        if self.stager.presumes and (first or self._sampled < step == self._start.step + 1):
            self._sampled, waits = step, step == 0 or (step == 1 and not first)
            found = {}, {}, waits, self.stager.apart, self.stager.presumed(thorough=True)
            self._send(messages.Sample(key, self._own(key), ("model",), *found))
            before = self.progress.enter(Phase.REPORT)
            answered = lambda: not waits or self._halt or (self._compared and self._compared.key >= key)  # noqa: E731
            yield from self.worker.until(answered, _ANSWER_S)
            self.progress.enter(before)

    def _capture(self, at: Position) -> Position:
        self.stager.apart |= self._schedule.apart | (self._compared.apart if self._compared else frozenset())
        self._live, self._updating, self._updated, self._settles_at = at, None, False, 0.0
        self._recent.append(at.key)
        return at

    def _dirty(self, why: str, settles_in_s: float = 0.0) -> None:
        self._release()
        self._live, self._updated, self._why = None, False, why
        self._settles_at = self.world.loop.now + settles_in_s

    def _release(self) -> None:
        """A share is reported only once it is plain that the loop goes on from its boundary."""
        while self._held_back:
            self._sent = (*self._sent, self._held_back.pop(0))[-2:]
            self._send(self._sent[-1])

    def _send(self, message: Any) -> None:
        self.attempt.pass_on(self, message)

    def _own(self, key: Key) -> Own:
        return Own(own_state(self.number, key[0]), {}, None)

    def _store(self) -> Store | None:
        store = self.worker.machine.store
        return store if store and store.alive and self.world.loop.now >= store.up_at else None

    def _open_portions(self, snapshot: Snapshot) -> Script:
        """Those of its team. After a resize, it finds in the layouts of all which have its piece now."""
        world_size, span = len(self.attempt.ranks), self.stager.span
        resized = world_size != snapshot.position.world_size
        portions = [each for each in snapshot.portions if resized or self.number in each.team]
        self._send(messages.Need(asked := tuple(each.layout for each in portions)))
        layouts = yield from self._open(snapshot, asked)
        mine = (each for each, layout in zip(portions, layouts, strict=True) if overlap(layout.span, span))
        self._send(messages.Need(asked := tuple(shard for each in mine for shard in each.shards)))
        held = yield from self._open(snapshot, asked)
        self.world.invariants.shards.read(str(self), held, span, world_size)
        return held

    def _open(self, snapshot: Snapshot, shards: Sequence[Shard]) -> Script:
        """Waits for the shards. It never returns if they do not come."""
        names, why = [shard.name for shard in shards], f"nothing has arrived for {_STORE_S:.0f} s"
        deadline = self.world.loop.now + _STORE_S
        while self.world.loop.now < deadline and not self._store():
            yield from self.worker.until(self._store, 0.1)
        if store := self._store():
            lacking = lambda: [name for name in names if name not in store.shards]  # noqa: E731
            over = lambda: not store.alive or not lacking() or not store.failed.isdisjoint(lacking())  # noqa: E731
            yield from self.worker.until(over, _STORE_S)
            while not over() and store.fetching:
                yield from self.worker.until(over, _STORE_S)
            if store.alive and not lacking():
                return [store.shards[name] for name in names]
            why = "the store has gone" if not store.alive else "no node gave it" if store.failed else why
        text = f"the state of step {snapshot.position.step:,} did not reach rank {self.number}'s node: {why}"
        self.worker.fail(Raised(text, text, Cause.NETWORK))
        yield None

    def _take(self, needed: bool, save: Save | None = None) -> Script:
        if self.position.key != self._taken or save:
            deal = self._schedule.deal
            staged = yield from self._stage(deal.hands[self.number], needed, alone=False)
            if not staged.flaw and (staged.pause_s or needed):
                self._taken = staged.key
            self._held_back = [each for each in self._held_back if each.held or each.key != staged.key]
            self._held_back.append(replace(staged, save=save))

    def _stage_alone(self, save: Save | None) -> Script:
        self._release()
        parts = () if self.number else tuple(range(self._schedule.deal.count))
        staged = yield from self._stage(parts, needed=True, alone=True)
        return replace(staged, save=save)

    def _stage(self, parts: tuple[int, ...], needed: bool, alone: bool) -> Script:
        at, before = self._live, self.progress.enter(Phase.SAVING)
        self._pinned.append(at.key)
        self.worker.place = "copy"
        deadline = self.world.loop.now + _STORE_S
        while needed and (parts or self.stager.teams) and not self._store() and self.world.loop.now < deadline:
            self._settles_at = self.world.loop.now + 1
            yield from self.worker.until(self._store, 0.1)
        copy = self.stager.copy(self._store(), at, self._own(at.key), parts, self._schedule.deal, needed, alone)
        self._settles_at = self.world.loop.now + copy.seconds + 1
        yield self.worker.work("copy", copy.seconds)
        self._settles_at = 0.0
        self.progress.enter(before)
        return copy.end()

    def _deliver(self, staged: Staged) -> Script:
        before, self._saved = self.progress.enter(Phase.SAVING), None
        deadline = self.world.loop.now + (_FLAW_S if staged.flaw else _WRITE_S)
        while self._saved != staged.key and self.world.loop.now < deadline:
            self._send(staged)
            yield from self.worker.until(lambda: self._saved == staged.key, 1.0)
        self.progress.enter(before)
