"""Gathers the ranks' shares of each snapshot, and works out how often they should take one."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from raywatch.checkpoint.plan import Inventory, assemble, deal_parts
from raywatch.checkpoint.snapshot import Deal, Key, Shard, Snapshot, stride_for
from raywatch.messages.snapshots import Presumptions, Save, Schedule, Staged
from raywatch.supervisor.snapshots.replicas import Replicas
from raywatch.supervisor.snapshots.waiting import RankLink, now

_LATE_S, _REPEAT_EVERY_S, _URGENT_S, _BEST_S = 1.0, 5.0, 0.5, 10.0
_GRAIN_S = 2.0
"""A stride is a multiple of about so many seconds' steps, so that noise in a step's time does not change it."""
_FAR_OFF = 1.5
"""Between two snapshots, a stride changes only if it is wrong by this factor."""
_SLOWEST_BYTES_PER_S = 50e6
"""A copy into fresh memory."""
_MIRROR_SHARE = 0.2
"""The share of a mirror's time that training is assumed to lose, since they share the network and the CPUs."""
_MESSAGES_S = 0.01
"""What one snapshot's messages cost the machines that train."""
_MESSAGES_PER_S, _MESSAGE_BYTES_PER_S = 100, 5e6
"""What all ranks together may send to the supervisor."""


@dataclass(eq=False)
class Round:
    """One snapshot, as far as the ranks have reported it."""

    key: Key
    replicas: Replicas
    shares: dict[int, Staged] = field(default_factory=dict)
    passed_at: float | None = None
    """When training was first seen to be well past it."""

    @property
    def save(self) -> Save | None:
        """Why the snapshot must become a checkpoint, if a rank says so. Rank 0's reason wins, as it may be waiting."""
        return next((share.save for _, share in sorted(self.shares.items()) if share.save), None)

    @property
    def flaw(self) -> str:
        return next((share.flaw for _, share in sorted(self.shares.items()) if share.flaw), "")

    @property
    def shards(self) -> set[Shard]:
        return {shard for share in self.shares.values() for shard in share.held}

    @property
    def presumed(self) -> dict[int, Presumptions]:
        return {rank: share.presumed for rank, share in sorted(self.shares.items()) if share.presumed is not None}

    @property
    def is_uniform(self) -> bool:
        """The ranks agree on what is kept apart, and what they take for replicas is alike."""
        return len({share.apart for share in self.shares.values()}) == 1 and self.replicas.are_alike(self.presumed)

    def candidates(self, view: Inventory | None = None) -> Iterator[Snapshot]:
        """The descriptions whose shards have all been copied, rank 0's first. Their portions are in `view`."""
        shards, shares = self.shards, [share for _, share in sorted(self.shares.items())]
        described = [each.snapshot for each in shares if each.snapshot and shards.issuperset(each.snapshot.shards)]
        if not described or not all(share.finite for share in shares) or not self.is_uniform:
            return
        if not any(each.sharded for each in described):
            yield from described
            return
        portions = [each for share in shares for each in share.portions]
        if view is not None:
            held = set[str]().union(*view.values())
            portions = [each for each in portions if all(x.name in held for x in (each.layout, *each.shards))]
        chosen = None if self.replicas.lost(self.shares) else assemble(portions, self.replicas.teams)
        if chosen is not None:
            yield from (replace(each, portions=chosen) for each in described)

    def shows_drift(self, deal: Deal) -> bool:
        """Every rank has copied its hand, and yet the parts do not fit together."""
        sharded = any(share.teams for share in self.shares.values())
        copiers = [self.shares.get(rank) for rank, hand in enumerate(deal.hands) if hand or sharded]
        copied = all(each and each.held and each.finite for each in copiers)
        return copied and self.is_uniform and not any(self.candidates())


class Rounds:
    """Schedules one attempt's snapshots, and gathers the ranks' shares of each."""

    def __init__(self, links: Sequence[RankLink], budget: float, replicas: Replicas) -> None:
        self._links, self._budget, self._replicas = links, budget, replicas
        self._open: dict[Key, Round] = {}
        self._asked: dict[tuple[Key, Save], Round] = {}
        """Those for the best and the final weights."""
        self._awaited: dict[tuple[Key, Save], float] = {}
        """Since when rank 0 has been waiting for each of these."""
        self._sharded_bytes: dict[int, int] = {}
        """What each rank's portions take."""
        self.deal = deal_parts([link.node for link in links])
        self.sizes: tuple[int, ...] = ()
        self.pause_s = self.mirror_s = 0.0
        self._own_bytes = 0
        self._stride = self._since = self._newest_step = 0
        self._just_taken = False
        self._told, self._told_at = Schedule(0, 0, self.deal), now()

    @property
    def shards(self) -> set[Shard]:
        return {shard for each in (*self._open.values(), *self._asked.values()) for shard in each.shards}

    @property
    def sharded_bytes(self) -> int:
        """The portions of the node that has most."""
        by_node = Counter[str]()
        for rank, size in self._sharded_bytes.items():
            by_node[self._links[rank].node] += size
        return max(by_node.values(), default=0)

    def add(self, rank: int, share: Staged) -> list[Round]:
        """Returns the rounds that no more shares will come for, the oldest first."""
        self.sizes, self._own_bytes = share.sizes or self.sizes, len(share.own.state or b"")
        if share.teams:
            self._replicas.hear(rank, share.teams)
        if share.portions:
            self._sharded_bytes[rank] = sum(shard.size for each in share.portions for shard in each.shards)
        if share.save in (Save.BEST, Save.FINAL):
            return self._add_asked(rank, share, share.save)
        shares = self._open.setdefault(share.key, Round(share.key, self._replicas)).shares
        before = shares.get(rank)
        if before is None or share.held or not before.held:
            shares[rank] = replace(share, save=share.save or (before.save if before else None))
        if len(shares) < len(self._links):
            return []
        self.pause_s = max(each.pause_s for each in shares.values()) or self.pause_s
        self._newest_step, self._just_taken = max(self._newest_step, share.key[0]), True
        return [self._open.pop(key) for key in sorted(self._open) if key <= share.key]

    def take_late(self, step: int) -> list[Round]:
        """The rounds that training has left behind, because a rank missed the schedule or its message was lost."""
        for each in self._open.values():
            if each.passed_at is None and step > each.key[0] + 2:
                each.passed_at = now()
        late = [key for key, each in self._open.items() if now() - (each.passed_at or now()) > _LATE_S]
        return [*self._take_late_best(step), *(self._open.pop(key) for key in sorted(late))]

    def take_all(self) -> list[Round]:
        best = [self._asked.pop(which) for which in list(self._asked) if which[1] is Save.BEST]
        return sorted([*best, *(self._open.pop(key) for key in sorted(self._open))], key=lambda each: each.key)

    def _add_asked(self, rank: int, share: Staged, save: Save) -> list[Round]:
        """Adds a share of the best or the final weights.

        In these, only rank 0 has what is not sharded. So they cannot stand in for routine shares of that moment.
        """
        which = share.key, save
        if which in self._awaited and (rank == 0 or which not in self._asked):
            return []
        if rank == 0:
            self._awaited[which] = now()
        shares = self._asked.setdefault(which, Round(share.key, self._replicas)).shares
        shares.setdefault(rank, share)
        whole = 0 in shares and (not shares[0].teams or len(shares) == len(self._links))
        return [self._asked.pop(which)] if whole else []

    def _take_late_best(self, step: int) -> list[Round]:
        """Returns the rounds for a best score that have waited too long.

        Rank 0 holds training up for a best score, which the others may not have reported.
        """
        late = []
        for which in [which for which in self._asked if which[1] is Save.BEST]:
            if which not in self._awaited:
                if step > which[0][0] + 1:  # Rank 0 has gone on, so the score was not among the best.
                    del self._asked[which]
            elif now() - self._awaited[which] > _BEST_S + self.sharded_bytes / _SLOWEST_BYTES_PER_S:
                late.append(self._asked.pop(which))
        return late

    def learn_from(self, earlier: "Rounds") -> None:
        """Takes over an earlier attempt's sizes and times, since a notice may come before this one has any."""
        self.sizes, self.pause_s = earlier.sizes, earlier.pause_s
        self._sharded_bytes = {rank: size for rank, size in earlier._sharded_bytes.items() if rank < len(self._links)}

    def deal_whole(self) -> None:
        self.deal = deal_parts([link.node for link in self._links], whole=True)

    def schedule(self, step_s: float, urgent: bool, suspended: bool) -> None:
        """Tells the ranks when to take snapshots, if that has changed or they may not have heard."""
        self._adjust_stride(step_s)
        stride = max(2, stride_for(_URGENT_S / step_s)) if urgent else 0 if suspended else self._stride
        told = self._told
        if urgent and told.urgent:
            stride = told.stride
        since = 0 if urgent else self._since
        if (wanted := Schedule(told.number, stride, self.deal, urgent, self._replicas.apart, since)) != told:
            self._told = replace(wanted, number=told.number + 1)
        elif now() - self._told_at < _REPEAT_EVERY_S:
            return
        self._told_at = now()
        for link in self._links:
            link.send(self._told)

    def _adjust_stride(self, step_s: float) -> None:
        """A stride that followed every change in a step's time could keep moving the next snapshot out of reach."""
        steps = self._interval_s() / step_s
        grain = stride_for(min(steps, _GRAIN_S / step_s))
        ideal = math.ceil(steps / grain) * grain
        may_change = self._just_taken or not ideal / _FAR_OFF <= self._stride <= ideal * _FAR_OFF
        # A change costs a snapshot if it reaches the ranks on both sides of a step, so it must be worth it.
        if may_change and not ideal <= self._stride <= ideal + grain:
            self._stride, self._since = ideal, self._newest_step
        self._just_taken = False

    def _interval_s(self) -> float:
        pause_s = self.pause_s or sum(self.sizes) / self.deal.count / 5e9
        # The check that the copy is finite takes about as long again, on another thread.
        cost_s = max(2 * pause_s, _MIRROR_SHARE * self.mirror_s) + _MESSAGES_S
        affordable_s = cost_s / self._budget if self._budget else 1e9
        return max(affordable_s, len(self._links) * max(1 / _MESSAGES_PER_S, self._own_bytes / _MESSAGE_BYTES_PER_S))
