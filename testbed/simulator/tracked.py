"""A tracked rank: what `raywatch.worker` does at each boundary, and how it answers the supervisor."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from raywatch.checkpoint.snapshot import Key, Own, Position, Shard, Snapshot
from raywatch.diagnose.causes import Cause
from raywatch.diagnose.phases import Phase
from raywatch.messages import snapshots as messages
from raywatch.messages.errors import Raised
from raywatch.messages.snapshots import Halt, Save, Schedule, Staged
from raywatch.node.pages import SMALL_BYTES
from testbed.simulator.rank import Rank
from testbed.simulator.stores import COPY_S_PER_BYTE, TOUCH_S_PER_BYTE, Held, Store
from testbed.simulator.weights import Weights
from testbed.simulator.worker import Script, Worker

if TYPE_CHECKING:
    from testbed.simulator.ray_train import Attempt

_STORE_S, _WRITE_S, _FLAW_S, _REMEMBERED = 60.0, 600.0, 5.0, 4
_NO_STORE = "its node's store did not answer"


def own_state(rank: int, step: int) -> bytes:
    return b"rank %d at step %d" % (rank, step)


class _Copy(NamedTuple):
    """A copy into the store that has been begun."""

    seconds: float
    end: Callable[[], Staged]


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

    # The actor's thread.

    def ask(self, request: Any, answer: Callable[[Any], None]) -> None:
        if isinstance(request, Halt):
            self._halt = request
        elif isinstance(request, Schedule) and request.number > self._schedule.number:
            self._schedule = request
        elif isinstance(request, messages.Saved):
            self._saved = request.key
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
        live, updated, size = self._live and self._live.key, self._offered(True), self.job.state_bytes
        settles_in_s = max(self._settles_at - self.world.loop.now, 0.0)
        return messages.Standing(
            self._step, live, self._why, settles_in_s, size, updated and updated.key, (), self._sent
        )

    def _offered(self, updated: bool) -> Position | None:
        if not updated:
            return self._live
        return self._updating if self._updated and len(self.attempt.ranks) > 1 else None

    def _rescue(self, request: messages.Stage, answer: Callable[[Any], None], deadline: float) -> None:
        def end(copy: _Copy) -> None:
            staged = copy.end() if self._offered(request.updated) is at else None
            if staged is None or staged.flaw:
                return answer(staged.flaw if staged else "the loop went on while its state was taken")
            self.world.invariants.told(self, staged, rescued=True)
            answer(staged)

        at = self._offered(request.updated)
        if at is None or at.key != request.key:
            sent = (each for each in self._sent if each.key == request.key and not each.flaw and not request.updated)
            answer(next(sent, self._why))
        elif self._store():
            copy = self._copy(at, request.parts, request.deal.count, needed=True, updated=request.updated)
            self.worker.later(copy.seconds, end, copy)
        elif self.world.loop.now < deadline:
            self.worker.later(0.1, self._rescue, request, answer, deadline)
        else:
            answer(_NO_STORE)

    # The training thread.

    def restore(self) -> Script:
        if snapshot := self._resume.snapshot:
            held = yield from self._open(snapshot)
            yield self.job.state_bytes * COPY_S_PER_BYTE
            self.weights = self.world.invariants.read_shards(snapshot, [each.weights for each in held])
            self.world.invariants.read_own(self.number, snapshot)
            self.position, self.metrics = snapshot.position, dict(snapshot.metrics or {}) or None
            self._repeated = self.weights if snapshot.updated else None
        self._tracking = True
        self.progress.begin(self._start.step, self._start.epoch, tracked=True)
        self._send(messages.Hello(self._start.key, {}))

    def boundary(self, last: bool) -> Script:
        if self._repeated:
            return
        step, stride = self._capture(self.position).step, self._schedule.stride
        if step > self._start.step and (step == self._start.step + 1 or (stride and step % stride == 0)):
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
            yield from self._deliver((yield from self._stage_alone(Save.BEST)))
        yield from self._take(needed=True, save=Save.EPOCH)
        self._dirty("the fault came between two epochs")

    def finish(self) -> Script:
        if self.number == 0:
            self._send(messages.LoopEnded())
        yield from super().finish()
        if self._start.final:
            return
        self._capture(self.position._replace(final=True))
        staged = (yield from self._stage_alone(Save.FINAL)) if self.number == 0 else None
        self._dirty("the fault came after the last step")
        if staged:
            yield from self._deliver(staged)

    def fail(self, raised: Raised) -> None:
        self._release()
        self._settles_at = 0.0
        super().fail(raised)

    def _capture(self, at: Position) -> Position:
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

    def _open(self, snapshot: Snapshot) -> Script:
        """Waits for the shards. It never returns if they do not come."""
        names, why = [shard.name for shard in snapshot.shards], f"nothing has arrived for {_STORE_S:.0f} s"
        deadline = self.world.loop.now + _STORE_S
        while self.world.loop.now < deadline and not self._store():
            yield from self.worker.until(self._store, 0.1)
        if store := self._store():
            lacking = lambda: [name for name in names if name not in store.shards]  # noqa: E731
            yield from self.worker.until(
                lambda: not store.alive or not lacking() or not store.failed.isdisjoint(lacking()), _STORE_S
            )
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

    def _stage_alone(self, save: Save) -> Script:
        self._release()
        staged = yield from self._stage(tuple(range(self._schedule.deal.count)), needed=True, alone=True)
        return replace(staged, save=save)

    def _stage(self, parts: tuple[int, ...], needed: bool, alone: bool) -> Script:
        at, before = self._live, self.progress.enter(Phase.SAVING)
        self._pinned.append(at.key)
        self.worker.place = "copy"
        deadline = self.world.loop.now + _STORE_S
        while needed and parts and not self._store() and self.world.loop.now < deadline:
            self._settles_at = self.world.loop.now + 1
            yield from self.worker.until(self._store, 0.1)
        copy = self._copy(at, parts, self._schedule.deal.count, needed, alone=alone)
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

    def _copy(
        self, at: Position, parts: tuple[int, ...], count: int, needed: bool, alone: bool = False, updated: bool = False
    ) -> _Copy:
        job, weights, store, own = self.job, self.weights, self._store(), self._own(at.key)
        sizes = (job.state_bytes // count,) * count
        empty = Staged(at.key, own, (), None, sizes, 0.0, None, updated)
        failed = replace(empty, flaw=_NO_STORE) if needed and parts else empty
        if store is None or not parts:
            return _Copy(0.0001, lambda: failed)
        moment = f"{self.attempt.number}-{at.step}.{at.epoch}.{at.inside:d}{at.final:d}{updated:d}" + "-alone" * alone
        shards = [Shard(f"{moment}-part{part}of{count}", size) for part, size in enumerate(sizes)]
        mine = {shards[part]: Held(sizes[part], weights, (self.attempt.number, part)) for part in parts}
        lacking = [held for shard, held in mine.items() if shard.name not in store.shards and shard.size > SMALL_BYTES]
        touched = [store.has_touched_buffer(held.buffer, held.size) for held in lacking]
        if not all(touched) and not needed:
            return _Copy(0.0001, lambda: empty)
        speeds = (COPY_S_PER_BYTE if ready else TOUCH_S_PER_BYTE for ready in touched)
        seconds = 0.0005 + sum(held.size * speed for held, speed in zip(lacking, speeds, strict=True))
        snapshot, frozen = None, [Shard("frozen", job.frozen_bytes)] if job.frozen_bytes else []
        if 0 in parts:
            layout = Shard(f"{moment}-layout-of{self.number}", 1000)
            mine |= {layout: Held(layout.size, weights), **{shard: Held(shard.size, None) for shard in frozen}}
            objects = {"model": job.state_bytes // 3 + job.frozen_bytes, "optimizer": job.state_bytes * 2 // 3}
            metrics = None if updated else self.metrics
            snapshot = Snapshot(at, layout, (*shards, *frozen), objects, {}, own.state, {}, metrics, updated)

        def end() -> Staged:
            if not store.alive:
                return failed
            for shard, held in mine.items():
                store.put(shard.name, held)
            return Staged(at.key, own, tuple(mine), snapshot, sizes, seconds if all(touched) else 0.0, None, updated)

        return _Copy(seconds, end)
