"""The invariants of sharded state: that it is whole, how many workers it fits, and what a fault may cost it."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from raywatch.checkpoint.snapshot import Position
from raywatch.journal.incident import Incident
from raywatch.supervisor.states import State
from testbed.simulator.faults import Fired
from testbed.simulator.sharding import Span, covers
from testbed.simulator.stores import Held
from testbed.simulator.told import START, Moment, Told
from testbed.simulator.violation import Invariant

if TYPE_CHECKING:
    from testbed.simulator.ray_train import Attempt
    from testbed.simulator.world import World

PLANNED = ("notice", "ctrl_c", "node_joins")
_TAKE_A_NODE = ("node_vanishes", "node_shuts_down", "node_goes_silent")
_TAKE_A_WORKER = ("crash", "error", "freeze", "hang", "gpu_fault")
_MIRRORED_WITHIN_S = 3.0
"""Besides the transfers."""


class ShardGuarantees:
    def __init__(self, world: "World", told: dict[Moment, Told]) -> None:
        self._world, self._told, self._job = world, told, world.scenario.job
        self._mirrored = START
        """The newest snapshot that has had every shard on two nodes, since the last fault or restart."""
        self._floor: Moment | None = None
        """The next attempt may not start before this."""
        self._disturbed = False
        self._redone: dict[int, int] = {}
        """By the attempt that does them again."""

    def read(self, reader: str, found: Sequence[Held], wanted: Span, world_size: int) -> None:
        """A restore or a checkpoint takes these shards for that span of the state."""
        spans = [each.span for each in found if each.span]
        self._require(covers(spans, wanted), Invariant.NO_SHARD_IS_MISSING, f"{reader} lacks some of {wanted}: {spans}")
        made_by = {each.workers for each in found} - {None, world_size}
        what = f"{reader} has {world_size} workers, and state that only fits {made_by}"
        self._require(not made_by, Invariant.WORKER_COUNT_IS_KEPT, what)

    def newest_mirrored(self) -> Moment:
        stores = (each.store for each in self._world.machines if each.store and each.store.alive and each.answers)
        copies = Counter(name for store in stores for name in store.shards.keys() - store.doomed)
        for moment in sorted(self._told, reverse=True):
            if any(all(copies[shard.name] > 1 for shard in each.shards) for each in self._told[moment].whole):
                return moment
        return START

    def watch_mirrors(self) -> None:
        """Call it before a shard is dropped or lost, and now and then."""
        world, scenario = self._world, self._world.scenario
        if not self._job.sharding or scenario.store_bytes < float("inf") or world.loop.now <= world.faults.calm_at:
            return
        if not world.attempts or len(set(world.attempts[-1].nodes)) < 2:
            return
        self._mirrored = max(self._mirrored, self.newest_mirrored())
        size = (self._job.state_bytes + self._job.frozen_bytes) * min(scenario.seats, scenario.most)
        due_before = world.loop.now - _MIRRORED_WITHIN_S - 2 * size / scenario.network_bytes_per_s
        due = max((moment for moment, told in self._told.items() if told.whole_at < due_before), default=START)
        what = f"the snapshot of {due} has got no mirror"
        self._require(world.faults.fired or due <= self._mirrored, Invariant.MIRRORS_OUTLAST_A_NODE, what)

    def struck(self, fired: Fired) -> None:
        alone = fired.fault.kind in (*_TAKE_A_NODE, *_TAKE_A_WORKER, "store_dies") and len(fired.machines) == 1
        self._floor = self._mirrored if alone and not self._disturbed else None
        self._mirrored, self._disturbed = START, True

    def resumed(self, attempt: "Attempt", moment: Moment, redone: int) -> None:
        what = f"attempt {attempt.number} starts from {moment}, though {self._floor} was mirrored"
        self._require(self._floor is None or moment >= self._floor, Invariant.MIRRORS_OUTLAST_A_NODE, what)
        self._mirrored, self._floor, self._disturbed = START, None, False
        self._redone = {attempt.number: redone}

    def may_redo(self, fired: Fired, before: "Attempt") -> bool:
        """Whether that fault has taken a piece of the state from the attempt that it struck."""
        stagers, kind = [rank.stager for rank in before.ranks], fired.fault.kind
        if any(each.has_parted for each in stagers) or (kind not in PLANNED and self._job.sharding != "hsdp"):
            return True
        if kind in PLANNED:
            return False
        left = [rank.stager.span for rank in before.ranks if rank.worker.machine not in fired.machines]
        if kind in _TAKE_A_WORKER:
            left = [rank.stager.span for rank in before.ranks if rank.worker not in fired.workers]
        return not covers(left, (0.0, 1.0))

    def closed(self, incident: Incident) -> None:
        """Heartbeats are behind the ranks, so the count is only checked where some rank outlived the fault."""
        world, rule, said = self._world, Invariant.INCIDENT_SAYS_THE_COST, incident.steps_redone
        if not self._job.sharding or said is None or len(world.faults.fired) != 1 or len(world.attempts) != 2:
            return
        redone, lost = self._redone[world.attempts[1].number], world.faults.fired[0].machines
        outlived = any(rank.worker.machine not in lost for rank in world.attempts[0].ranks)
        if outlived and incident.attempt == world.attempts[0].number:
            self._require(abs(said - redone) <= 1, rule, f"{redone} steps are redone, and the incident says {said}")
        self._require(not said or "redone because" in incident.note, rule, f"{said} steps are redone for no reason")

    def needed_count(self) -> int | None:
        """The only number of workers that the newest snapshot or checkpoint fits, if there is one."""
        kept = [
            (each.key, each.workers) for each in self._world.invariants.checkpoints.values() if not each.passed_over
        ]
        kept += [(moment[0], told.whole[0].workers) for moment, told in self._told.items() if told.whole]
        return max(kept, key=lambda each: each[0], default=(Position().key, None))[1]

    def grew(self) -> None:
        judged_at = next(at for at, state in reversed(self._world.states) if state is State.RESCUING)
        known = (each.whole[0] for each in self._told.values() if each.whole_at < judged_at - 1)
        what = "the run restarts to grow past the number of workers that its state needs"
        self._require(not any(each.workers for each in known), Invariant.WORKER_COUNT_IS_KEPT, what)

    def refused(self, incident: Incident) -> None:
        """The run fails for want of another number of workers."""
        world, needed, rule = self._world, self.needed_count(), Invariant.WORKER_COUNT_IS_KEPT
        fits = needed is None or world.scenario.least <= needed <= world.scenario.most
        self._require(not fits and f"needs {needed} workers" in incident.summary, rule, incident.summary)
        self._require(world.launch.refusal is None, rule, "the run is refused a second time")
        stored = world.invariants.checkpoints.keys()
        self._require(stored == world.launch.found_stored, rule, "a run that was refused has changed the checkpoints")
        world.launch.refusal = needed

    def _require(self, holds: object, invariant: Invariant, what: str) -> None:
        self._world.invariants.require(holds, invariant, what)
