"""A rank's share of a snapshot: what `raywatch.worker.staging` copies into its node's store."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from raywatch.checkpoint.plan import deal_team
from raywatch.checkpoint.snapshot import Deal, Own, Portion, Position, Shard, Snapshot, Team
from raywatch.messages.snapshots import Presumed, Presumptions, Staged
from raywatch.node.pages import SMALL_BYTES
from testbed.simulator.sharding import Span, count_pieces, span_of, team_of
from testbed.simulator.stores import TOUCH_S_PER_BYTE, Held, Store

if TYPE_CHECKING:
    from testbed.simulator.tracked import TrackedRank

NO_STORE = "its node's store did not answer"
_LAYOUT_BYTES = 1000


class Copy(NamedTuple):
    """A copy into the store that has been begun."""

    seconds: float
    end: Callable[[], Staged]


class Stager:
    def __init__(self, rank: "TrackedRank") -> None:
        self._rank, self._job, start = rank, rank.job, rank.attempt.resume.snapshot
        self._world_size = len(rank.attempt.nodes)
        self._pieces = count_pieces(self._job, self._world_size)
        self._piece = rank.number % self._pieces
        self._start_step = start.position.step + start.updated if start else 0
        self.apart = start.apart if start else frozenset()

    @property
    def teams(self) -> tuple[Team, ...]:
        sharded = self.apart if self._job.sharding == "presumed" else self._job.sharding
        return (team_of(self._piece, self._pieces, self._world_size),) if sharded else ()

    @property
    def span(self) -> Span:
        return span_of(self._piece, self._pieces)

    @property
    def size(self) -> int:
        return self._job.state_bytes // (self._pieces if self.teams else 1)

    @property
    def presumes(self) -> bool:
        return self._job.sharding == "presumed" and self._world_size > 1

    @property
    def has_parted(self) -> bool:
        """Its presumed replicas differ from the other ranks', and it has not been told to keep them apart."""
        step, parts_at = self._rank.weights.step, self._job.parts_at
        return self.presumes and not self.apart and step >= parts_at and (step > self._start_step or not step)

    def presumed(self, thorough: bool) -> Presumptions:
        if not self.presumes or self.apart:
            return {}
        values, moved = f"{self._rank.weights}{self._suffix}", self._rank.weights.step > self._start_step
        return {("model", team_of(0, 1, self._world_size)): Presumed("", values if thorough else None, moved, values)}

    def copy(
        self,
        store: Store | None,
        at: Position,
        own: Own,
        parts: tuple[int, ...],
        deal: Deal,
        needed: bool,
        alone: bool = False,
        survivors: Collection[int] | None = None,
        updated: bool = False,
    ) -> Copy:
        """The arguments are those of the real `Stager.stage`."""
        rank, teams = self._rank, self.teams
        sizes = (_LAYOUT_BYTES if teams else self._job.state_bytes // deal.count,) * deal.count
        empty = Staged(at.key, own, (), None, sizes, 0.0, None, updated, teams=teams, apart=self.apart)
        moment = f"{rank.attempt.number}-{at.step}.{at.epoch}.{at.inside:d}{at.final:d}{updated:d}"
        portions, mine = self._portions(moment, replace(deal, whole=deal.whole or at.final), survivors)
        presumed = None if alone else self.presumed(thorough=survivors is None)
        if not parts and not portions:
            return Copy(0.0001, lambda: replace(empty, presumed=presumed))
        failed = replace(empty, flaw=NO_STORE) if needed else empty
        if store is None:
            return Copy(0.0001, lambda: failed)
        moment += "-alone" * alone + "-apart" * bool(self.apart) + self._suffix
        shards = [Shard(f"{moment}-part{part}of{deal.count}", size) for part, size in enumerate(sizes)]
        # With no other rank's values to compare, nothing can show that ranks which once agreed have parted since.
        unseen = alone or (survivors is not None and len(survivors) == 1 and self._job.parts_at > 1)
        for part in parts:
            pool = rank.attempt.number, part
            mine[shards[part]] = Held(sizes[part], rank.weights, pool, one_ranks=self.has_parted and not unseen)
        lacking = [held for shard, held in mine.items() if shard.name not in store.shards and shard.size > SMALL_BYTES]
        touched = [not held.buffer or store.has_touched_buffer(held.buffer, held.size) for held in lacking]
        if not all(touched) and not needed:
            return Copy(0.0001, lambda: empty)
        scenario = rank.world.scenario
        speeds = (1 / scenario.copy_bytes_per_s if ready else TOUCH_S_PER_BYTE / scenario.copiers for ready in touched)
        seconds = 0.0005 + sum(held.size * speed for held, speed in zip(lacking, speeds, strict=True))
        snapshot = self._describe(moment, at, shards, own, updated, mine) if 0 in parts else None
        staged = replace(empty, held=tuple(mine), snapshot=snapshot, portions=portions, presumed=presumed)

        def end() -> Staged:
            if not store.alive:
                return failed
            for shard, held in mine.items():
                store.put(shard.name, held)
            return replace(staged, pause_s=seconds if all(touched) else 0.0)

        return Copy(seconds, end)

    @property
    def _suffix(self) -> str:
        """Stands for the digest of sampled values that is in a real part's name."""
        return f"-of{self._rank.number}" * self.has_parted

    def _describe(
        self, moment: str, at: Position, parts: list[Shard], own: Own, updated: bool, mine: dict[Shard, Held]
    ) -> Snapshot:
        """Adds the layout and the frozen parameters to `mine`."""
        rank, job, sharded = self._rank, self._job, ("model",) * bool(self.teams)
        layout = Shard(f"{moment}-layout-of{rank.number}", _LAYOUT_BYTES)
        frozen = [Shard("frozen", job.frozen_bytes)] if job.frozen_bytes and not sharded else []
        mine |= {layout: Held(layout.size, rank.weights), **{shard: Held(shard.size, None) for shard in frozen}}
        size = sum(shard.size for shard in parts)
        objects = {"model": size // 3 + sum(shard.size for shard in frozen), "optimizer": size * 2 // 3}
        about = objects, {}, own.state, {}, None if updated else rank.metrics, updated, b"", sharded, self.apart
        return Snapshot(at, layout, (*parts, *frozen), *about)

    def _portions(
        self, moment: str, deal: Deal, survivors: Collection[int] | None
    ) -> tuple[tuple[Portion, ...], dict[Shard, Held]]:
        rank, job, portions, mine = self._rank, self._job, [], {}
        workers = None if job.sharding in ("fsdp", "hsdp") else self._world_size
        for team in self.teams:
            count, numbers = deal_team(deal, team, rank.number, survivors)
            for number in numbers:
                name = f"piece{self._piece}of{self._pieces}-portion{number}of{count}"
                span = span_of(self._piece, self._pieces, number, count)
                layout, data = Shard(f"{moment}-{name}-layout", 1000), Shard(f"{moment}-{name}", self.size // count)
                frozen = [Shard(f"frozen-{name}", job.frozen_bytes // self._pieces // count)] * bool(job.frozen_bytes)
                mine[layout] = Held(layout.size, rank.weights, span=span)
                mine[data] = Held(data.size, rank.weights, name, span, workers)
                mine |= {shard: Held(shard.size, None) for shard in frozen}
                portions.append(Portion(team, number, count, "", layout, (data, *frozen), ("model",), workers is None))
        return tuple(portions), mine
