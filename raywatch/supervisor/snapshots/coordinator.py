"""The supervisor's end of tracked state: which snapshots are kept, which are saved, and where an attempt starts."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from raywatch.checkpoint import settings
from raywatch.checkpoint.folders import Manifest
from raywatch.checkpoint.plan import RestorePlan, is_complete
from raywatch.checkpoint.snapshot import Snapshot
from raywatch.checkpoint.storage import Storage
from raywatch.messages.link import KnownFault
from raywatch.messages.snapshots import Hello, LoopEnded, Need, Restored, Resume, Save, SaveEvery, Say
from raywatch.messages.stores import Stores
from raywatch.supervisor.snapshots.archive import Archive
from raywatch.supervisor.snapshots.attempt import AttemptSnapshots
from raywatch.supervisor.snapshots.inventory import Places, ShardInventory
from raywatch.supervisor.snapshots.kept import KeptSnapshots
from raywatch.supervisor.snapshots.notes import Notes
from raywatch.supervisor.snapshots.replicas import Proofs
from raywatch.supervisor.snapshots.rescue import NOBODY
from raywatch.supervisor.snapshots.restore import Restorer
from raywatch.supervisor.snapshots.rounds import Round
from raywatch.supervisor.snapshots.timer import SaveTimer
from raywatch.supervisor.snapshots.unsaved import insist, set_aside
from raywatch.supervisor.snapshots.waiting import Deadlines, InThread, RankLink
from raywatch.supervisor.snapshots.writer import CheckpointWriter

__all__ = ["Places", "RankLink", "Rescue", "Snapshots"]


@dataclass(frozen=True)
class Rescue:
    step: int | None
    """Where the next attempt starts. None if it starts afresh."""
    source: Literal["rescue", "snapshot", "checkpoint", "nothing"]
    why: str
    """A clause that says why steps are redone. Empty if clean live state was rescued."""


class Snapshots:
    """Keeps, saves and restores a run's snapshots. It lives on the supervisor's loop, and holds no shard itself."""

    def __init__(
        self,
        storage: Storage,
        config: dict | None,
        budget: float,
        emit: Callable[..., None],
        stores: Stores,
        places: Callable[[], Places],
        in_thread: InThread,
        deadlines: Deadlines | None = None,
    ) -> None:
        self._every_s, self._budget, self._emit = storage.checkpoint_every_s, budget, emit
        self._deadlines = deadlines = deadlines or Deadlines()
        self._inventory = ShardInventory(stores, places, deadlines)
        self._archive = Archive(storage, settings.describe(config), emit, in_thread, deadlines.storage_s)
        self.writer = CheckpointWriter(self._archive, self._inventory, emit, deadlines)
        self._kept = KeptSnapshots(self._inventory, self._drop_unused)
        self.writer.on_release = self._drop_unused
        self._timer = SaveTimer(self._archive, self._kept, self.writer)
        self._restorer = Restorer(self._archive, self._inventory, self._kept, self.writer, deadlines)
        self._notes = Notes(emit)
        self._proofs: Proofs = set()
        self._attempt: AttemptSnapshots | None = None
        self._ending = False
        """`finish` or `close` does all the writing from now on."""
        self._newest_start = -1
        self._inherited: Snapshot | None = None
        """What an earlier launch left."""
        self._step_s: float | None = None
        self.tracked = False
        self.global_batch_size: int | None = None

    @property
    def start_step(self) -> int:
        return self._attempt.start.step if self._attempt else 0

    @property
    def workers(self) -> int | None:
        """The only number of workers that can go on from the run's state, if there is one."""
        return self._restorer.workers

    async def look_ahead(self) -> None:
        """Learns `workers` from storage, before the first attempt. That attempt meets any error again."""
        with contextlib.suppress(Exception):
            await self._restorer.look_ahead()

    @property
    def rescue_bytes(self) -> int:
        """The most that a rescue copies into one node's store."""
        return max(sum(self._attempt.rounds.sizes), self._attempt.rounds.sharded_bytes) if self._attempt else 0

    @property
    def leave_s(self) -> float:
        """How long it takes to rescue the state, and to get it off the nodes that are leaving."""
        if self._attempt is None:
            return 0.0
        rounds, places, size = self._attempt.rounds, self._inventory.places(), self.rescue_bytes
        copy_s = 2 * (rounds.pause_s or size / 1e9)
        staying = [rank for rank, link in enumerate(self._attempt.links) if link.node not in places.leaving]
        if staying and not self._attempt.replicas.lost(staying):  # A replica stays, and can copy all of it.
            return copy_s * min(rounds.deal.count, 2)
        if places.seated - places.leaving:
            return copy_s + 1.5 * size / self._inventory.bytes_per_s
        return copy_s + 1.5 * (self.writer.last_write_s or size / 100e6)

    async def begin_attempt(self, number: int, ranks: Sequence[RankLink]) -> Resume:
        """Raises OSError if storage cannot be read, and KnownFault if no checkpoint can be used.

        A start that was given up may still get here, late. It changes nothing, and raises.
        """
        first, nodes = self._attempt is None, [link.node for link in ranks]
        self._newest_start = max(self._newest_start, number)
        self._require_newest(number)
        if self._attempt is None:
            await self._archive.read_result()
        else:
            self._attempt.over = True
        plan, loaded = await self._restorer.choose(nodes, self.secure)
        self._require_newest(number)
        if loaded is not None:
            self._archive.newest = loaded
            if first:
                resuming = None if loaded.position.final else f"resuming from step {loaded.position.step:,}"
                changes = settings.changes(loaded.config, self._archive.config)
                self._notes.on_track = [note for note in (resuming, changes) if note]
        used = self._attempt.nodes if self._attempt else ()
        resume = self._install(number, ranks, plan)
        await self._inventory.sweep(used, self._wanted(), nodes)
        return resume

    def receive(self, number: int, rank: int, message: Any) -> None:
        attempt = self._attempt
        if attempt is None or attempt.number != number:
            return
        if not self.tracked:
            self.tracked = True
            self._tend_stores(attempt)
        self._notes.tracked()
        match message:
            case Restored(note):
                self._notes.restored(note)
            case Hello(_, _, global_batch_size):
                self.global_batch_size = global_batch_size or self.global_batch_size
            case SaveEvery(seconds):
                self._timer.set_interval(seconds)
            case Need(shards) if attempt.trains:
                self._restorer.deliver_more(attempt.links[rank].node, shards)
            case LoopEnded():
                self._timer.loop_ended()
            case Say(text, None):
                self._notes.say(text)
            case Say(text, key):
                if key in ("checkpoint_write", "capture", "non_finite"):
                    self.writer.failure = text
                self._emit("warning", key=key, message=text)
        if not attempt.over:
            attempt.receive(rank, message)
        if attempt.refused:
            self._kept.forget_after(attempt.start.key)

    def tick(self, step: int, step_s: float | None) -> None:
        """Call it a few times a second, also between attempts."""
        attempt = self._attempt
        if attempt is None or not self.tracked:
            return
        self._step_s = step_s or self._step_s
        under_way = attempt.trains and step > attempt.start.step
        if under_way:
            self._kept.forget_fallback()
        self._tend_stores(attempt)
        self._restorer.tick(under_way)
        self._kept.mirror(attempt.nodes if attempt.trains else ())
        if self._ending:
            return
        urgent = self._timer.tick(attempt, step, self._step_s or 0.0)
        if attempt.trains:
            attempt.close_later(attempt.rounds.take_late(step))
            if self._step_s or urgent:
                attempt.rounds.mirror_s = self._kept.mirror_s
                # While a checkpoint is read from one buffer, the other stays free for a rescue.
                attempt.rounds.schedule(self._step_s or 1.0, urgent, suspended=self.writer.busy)

    def save_now(self) -> None:
        self._timer.noticed()

    def needs(self, node: str) -> bool:
        """Whether giving that node back could lose state that is not in storage yet."""
        places, view, newest = self._inventory.places(), self._inventory.view(also=[node]), self._archive.newest
        final = self._attempt.final if self._attempt and self._archive.final is None else None
        unsaved = [each for each in self._kept.all if newest is None or each.position.key > newest.position.key]
        others = {each: names for each, names in view.items() if each in places.seated - places.leaving - {node}}
        wanted = self.writer.shards.union(*(each.shards for each in (*unsaved, final) if isinstance(each, Snapshot)))
        held = [shard for shard in wanted if shard.name in view.get(node, ())]
        return not is_complete(held, others) or self.writer.writes_on(node) or self._inventory.is_source(node)

    def overdue(self) -> str | None:
        """A message if steps have gone unsaved for three intervals, or else None."""
        return self._timer.overdue(self._step_s or 0.0) if self.tracked else None

    def take_notes(self) -> list[str]:
        return self._notes.take_restored()

    def kept(self) -> list[tuple[str, dict[str, Any]]]:
        """Each kept checkpoint's path and metrics, the best or else the newest last."""
        return [(self._archive.folders.path(each.name), dict(each.metrics or {})) for each in self._archive.kept]

    def finished_result(self) -> tuple[Any, Any] | None:
        """The metrics and return value with which the run last finished."""
        return self._archive.result[1:] if self._archive.result else None

    async def rescue(self, ranks: list[int], blamed: set[int], patience_s: float) -> Rescue:
        """Takes the state from these ranks' live tensors, if it can. Afterwards they make no more updates."""
        attempt, why = self._attempt, NOBODY
        if attempt is not None and not attempt.over:
            rescued, why = await attempt.rescue(ranks, blamed, patience_s, self._restorer.safe_key, self._step_s or 0.0)
            if rescued is not None:
                self._kept.add(rescued, rescued=True)
            self._timer.rescued()
            places = self._inventory.places()
            if any(map(self.needs, places.leaving)):
                self._kept.mirror((), at_once=True)
                self._timer.save_newest()
        if plan := self._restorer.plan():
            return Rescue(
                plan.snapshot.position.step, "rescue" if plan.snapshot is self._kept.rescued else "snapshot", why
            )
        stored = self._archive.newest
        return Rescue(stored.position.step, "checkpoint", why) if stored else Rescue(None, "nothing", why)

    def deliver_early(self, nodes: Sequence[str]) -> None:
        """Starts the transfers for an attempt that is to begin on these nodes, given in rank order."""
        if plan := self._restorer.plan(nodes):
            self._kept.deliver(plan.fetches)

    async def secure(self) -> None:
        """Returns when the newest snapshot is in storage, or storage has refused it."""
        if self._attempt is not None:
            await self._attempt.settle()
        if self._kept.unsaved(self._archive.newest) is not None:
            self._timer.save_newest()
        await self.writer.flush()

    async def finish(self, metrics: Any, return_value: Any) -> str | None:
        """Every rank has returned. Returns the error's message if the run's state is not in storage."""
        attempt, archive, writer = self._attempt, self._archive, self.writer
        if not self.tracked or attempt is None:
            return None
        self._ending = True
        await attempt.settle()
        attempt.over, final = True, attempt.final
        if isinstance(final, str):
            return f"The run finished, but its final state was not saved: {writer.failure or final}"
        await writer.flush()
        problem = None
        if final and not await insist(writer, archive, final, min(self._deadlines.last_write_s, 3 * self._every_s)):
            problem = await set_aside(writer, archive, final, self._inventory.places().home, (metrics, return_value))
        attempt.final = None
        if final:
            self._kept.keep_only(None)
        if problem is None:
            try:
                await archive.confirm_final(metrics, return_value)
                await (writer.publish(archive.newest) if final and archive.newest else archive.prune())
            except OSError as error:
                self._emit("warning", key="result", message=f"the run's result could not be stored ({error})")
        return problem

    async def close(self) -> str | None:
        """Ends the stores. Returns a message if the newest snapshot is not in storage."""
        self._ending = True
        try:
            if self._attempt is not None:
                await self._attempt.settle()
                self._attempt.over = True
            await self.writer.flush()
            snapshot = self._kept.unsaved(self._archive.newest)
            if snapshot is None or await insist(self.writer, self._archive, snapshot, 0):
                return None
            return await set_aside(self.writer, self._archive, snapshot, self._inventory.places().home, None)
        finally:
            self._kept.keep_only(None)
            self._attempt = None
            self._inventory.end_all()

    async def newest_checkpoint(self) -> str | None:
        async def unread(manifest: Manifest) -> None:
            """Takes a checkpoint as sound without reading it, since no store is left to check its hashes."""

        await self.writer.flush()
        newest = self._archive.final or self._archive.newest
        with contextlib.suppress(KnownFault):
            if newest is None and (chosen := await self._archive.choose(unread)):
                newest = chosen[0]
        return self._archive.folders.path(newest.name) if newest else None

    def _require_newest(self, number: int) -> None:
        if number < self._newest_start:
            raise RuntimeError(f"attempt {number} was given up during its start")

    def _install(self, number: int, ranks: Sequence[RankLink], plan: RestorePlan | None) -> Resume:
        start = plan.snapshot if plan else None
        self._ending = False
        parts = self._budget, self._inventory, self._emit, self._deadlines, self._on_round, self._on_stand_in
        before, self._attempt = self._attempt, AttemptSnapshots(number, ranks, start, self._proofs, *parts)
        if before is None:
            self._inherited = start
        else:
            self._attempt.rounds.learn_from(before.rounds)
        if start is None:
            self._archive.newest = None
        self._archive.abandon_final()
        self._kept.keep_only(start)
        self._drop_unused()
        self._restorer.deliver(self._attempt, plan)
        self._notes.begin_attempt()
        self._timer.begin_attempt()
        self.tracked = self.tracked or start is not None
        relaunched = bool(start and self._inherited and start.layout == self._inherited.layout)
        return Resume(self._attempt.name, self._attempt.rounds.deal, start, relaunched)

    def _on_round(self, attempt: AttemptSnapshots, closed: Round, snapshot: Snapshot | None) -> None:
        waits = closed.save in (Save.BEST, Save.FINAL)
        if attempt is not self._attempt:
            return
        snapshot = None if attempt.refused else snapshot
        if snapshot is not None and closed.save is not Save.FINAL:
            self._kept.add(snapshot)
            self._kept.mirror(attempt.nodes, at_once=attempt.trains)
        if snapshot is not None and (closed.save or self._timer.due):
            self.writer.submit(snapshot, attempt.name, partial(self._on_written, attempt, closed) if waits else None)
            self._timer.submitted()
        elif closed.save:
            if not self.writer.reaches(closed.key):  # A rank gives a second share where it has reported a score.
                self._timer.save_within(0)
            if waits:
                attempt.release(closed)
        if closed.flaw and snapshot is None and all(share.finite for share in closed.shares.values()):
            self.writer.failure = closed.flaw
        self._drop_unused()

    def _on_stand_in(self, attempt: AttemptSnapshots, snapshot: Snapshot) -> None:
        if attempt is self._attempt and not attempt.refused:
            self._kept.add(snapshot)

    def _on_written(self, attempt: AttemptSnapshots, closed: Round) -> None:
        attempt.release(closed)
        if attempt is not self._attempt:
            self._archive.abandon_final()

    def _tend_stores(self, attempt: AttemptSnapshots) -> None:
        self._inventory.tend(() if attempt.over else attempt.nodes, attempt.rounds.sizes, self.needs)

    def _wanted(self) -> set[str]:
        shards = self.writer.shards.union(*(each.shards for each in self._kept.all))
        return {shard.name for shard in (*shards, *(self._attempt.shards if self._attempt else ()))}

    def _drop_unused(self) -> None:
        if self._attempt is None or self._attempt.trains:  # Otherwise the next start does it, once it has its plan.
            self._inventory.keep(self._wanted())
