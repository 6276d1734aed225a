"""What the supervisor has been told of each snapshot, and so which it must take to be complete."""

import math
from dataclasses import dataclass, field, replace

from raywatch.checkpoint.snapshot import Key, Portion, Position, Snapshot, Team
from raywatch.messages.snapshots import Staged

Moment = tuple[Key, bool]
"""As `Snapshot.moment`."""

START: Moment = Position().key, False


@dataclass
class Told:
    ranks: set[int] = field(default_factory=set)
    names: set[str] = field(default_factory=set)
    """Both of the shares that came in time."""
    described: list[Snapshot] = field(default_factory=list)
    portions: dict[Portion, None] = field(default_factory=dict)
    whole: list[Snapshot] = field(default_factory=list)
    """Those that it must take to be complete. It may also make do with fewer shares, or with late ones."""
    whole_at: float = math.inf
    doubtful: bool = False
    """A rank's presumed replicas were not known to be like the others', so the supervisor may pass it over."""

    def add(self, share: Staged) -> None:
        self.described += [share.snapshot] if share.snapshot else []
        self.portions |= dict.fromkeys(share.portions)

    def among(self, names: set[str]) -> list[Snapshot]:
        """The descriptions that these shards complete. It does not use the product's `assemble`, which it checks."""
        found = [each for each in self.described if names.issuperset(shard.name for shard in each.shards)]
        dealt: dict[tuple[Team, int], list[Portion]] = {}
        for each in self.portions:
            if names.issuperset(shard.name for shard in (each.layout, *each.shards)):
                dealt.setdefault((each.team, each.count), []).append(each)
        by_team = {team: portions for (team, count), portions in dealt.items() if len(portions) == count}
        portions, ranks = tuple(x for each in by_team.values() for x in each), sum(map(len, by_team))
        return [
            replace(each, portions=portions) if each.sharded and not each.portions else each
            for each in found
            if not each.sharded or each.portions or ranks == each.position.world_size
        ]
