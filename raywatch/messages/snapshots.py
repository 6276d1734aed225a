"""What the supervisor and the workers say to each other about tracked state."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from raywatch.checkpoint.snapshot import Deal, Key, Own, Portion, Shard, Snapshot, Team


@dataclass(frozen=True)
class Resume:
    """Where an attempt starts: from `snapshot`, whose shards are on their way to each rank's store, or afresh."""

    attempt: str
    """Goes into the names of this attempt's shards, so that two attempts' are never mixed."""
    deal: Deal
    snapshot: Snapshot | None = None
    relaunched: bool = False
    """`snapshot` is the checkpoint that this launch began with."""


# From a worker to the supervisor. A message can be late, repeated or lost.


@dataclass(frozen=True)
class Hello:
    """The rank's seeds from `key` on."""

    key: Key
    seeds: dict[str, int]
    global_batch_size: int | None = None
    teams: tuple[Team, ...] | None = None
    """In its first one: those that it is in."""


@dataclass(frozen=True)
class Need:
    """The rank waits for these shards of the snapshot that it starts from."""

    shards: tuple[Shard, ...]


class Presumed(NamedTuple):
    """A fingerprint of tensors that no structure makes replicas, and which are taken for such while they are alike."""

    structure: str
    values: str | None
    """Of every byte. None in a rescue, which cannot wait for that."""
    moved: bool
    """They have changed in this attempt. Tensors that were seeded alike and not yet trained prove nothing."""
    sampled: str = ""
    """Of a few values of each tensor, which a rescue has too."""


Presumptions = Mapping[tuple[str, Team], Presumed]
"""By the tracked name, and the ranks that are presumed to have the same."""


class Weights(NamedTuple):
    """A fingerprint of the parameters that DDP keeps in step, or of their optimizer's state."""

    structure: int
    """A hash of the tensors' names and shapes."""
    rows: Any
    """From `fingerprints.summarize`."""
    tolerances: Any
    names: tuple[str, ...]
    """Only rank 0 sends them."""


@dataclass(frozen=True)
class Sample:
    """What the ranks compare now and then. It also takes a rank's own state off its node."""

    key: Key
    own: Own
    tracked: tuple[str, ...]
    weights: dict[str, Weights]
    checksums: dict[str, int] | None
    """Of each large tensor in the rank's own state. They cost time, and so, like `weights`, are not always there."""
    waits: bool
    apart: frozenset[str] = frozenset()
    presumed: Presumptions | None = None


@dataclass(frozen=True)
class Restored:
    """What the incident must say of the state that a rank started from."""

    note: str


@dataclass(frozen=True)
class Say:
    """For the user: a warning if it has a key, else a note."""

    message: str
    key: str | None = None


@dataclass(frozen=True)
class SaveEvery:
    """A framework helper's `save_every_s`, which takes the place of `WatchConfig.checkpoint_every_s`."""

    seconds: float


@dataclass(frozen=True)
class LoopEnded:
    """From rank 0. If the code after the loop takes long, the newest snapshot should become a checkpoint meanwhile."""


class Save(Enum):
    """Why a snapshot must become a checkpoint."""

    EPOCH = auto()
    BEST = auto()
    """Rank 0 has copied all that is not sharded, and repeats its message until `Saved` comes."""
    FINAL = auto()
    """Likewise, after its function has returned. With sharded state, so do the others with their portions."""


@dataclass(frozen=True)
class Staged:
    """A rank's share of a snapshot. Every rank sends one, also if it has copied nothing."""

    key: Key
    own: Own
    held: tuple[Shard, ...]
    """What it has put into its node's store for this snapshot, or has found there: `own.large` included."""
    snapshot: Snapshot | None
    """From a rank that has stored a layout. Its `ranks` is empty."""
    sizes: tuple[int, ...]
    """Of all the parts, by which a store that is to take over can make room beforehand."""
    pause_s: float
    """How long the copy took. 0 if it was skipped, or had to take fresh memory."""
    save: Save | None = None
    updated: bool = False
    flaw: str = ""
    """A clause that says why its share is missing. Empty for a routine snapshot that found no free buffer."""
    finite: bool = True
    teams: tuple[Team, ...] = ()
    """Those that it is in. None of them may be missing from a snapshot."""
    portions: tuple[Portion, ...] = ()
    apart: frozenset[str] = frozenset()
    presumed: Presumptions | None = None


# From the supervisor to a worker.


@dataclass(frozen=True)
class Schedule:
    """Take a snapshot every `stride` steps, or none if that is 0."""

    number: int
    """A rank keeps to the highest that it has heard."""
    stride: int
    deal: Deal
    urgent: bool = False
    """A checkpoint waits for the next one, so it must not be skipped for want of a free buffer."""
    apart: frozenset[str] = frozenset()
    """The objects that were found to differ between the ranks, so that each must copy its own."""
    since: int = 0
    """The step from which the strides count."""

    def is_due(self, step: int) -> bool:
        return bool(self.stride) and (step - self.since) % self.stride == 0


@dataclass(frozen=True)
class Saved:
    """The checkpoint that rank 0 waits for has been written, or has failed."""

    key: Key


@dataclass(frozen=True)
class Compared:
    """The answer to the ranks' `Sample`s of one boundary."""

    key: Key
    alike: frozenset[str]
    """The large tensors that were the same on all ranks."""
    refusal: str | None
    apart: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Halt:
    """Stop before the first update that would spoil clean state of `step` or later. Answered with `Standing`."""

    step: int = 0
    even_if_dirty: bool = False
    planned: bool = False
    """Nothing has failed, so no collective can have been aborted."""


@dataclass(frozen=True)
class GiveOwn:
    """Answered with `OwnAnswer`."""

    key: Key


@dataclass(frozen=True)
class Stage:
    """After `Halt`: copy these parts of the live state. Answered with `Staged`, or with a clause that says why not."""

    key: Key
    updated: bool
    parts: tuple[int, ...]
    deal: Deal
    timeout_s: float
    ranks: tuple[int, ...]
    """Those that are asked. They share out the portions of their teams by the `deal`."""


# Answers.


@dataclass(frozen=True)
class Standing:
    step: int
    """Counts an update that has begun."""
    live: Key | None
    """The clean state in the live parameters, if any."""
    why: str
    """Why there is no clean state."""
    settles_in_s: float
    """How long it is worth waiting for this rank to reach a boundary."""
    size: int
    updated: Key | None = None
    """The last boundary, if the rank has since made all of one update and written nothing else."""
    inexact: tuple[str, ...] = ()
    """The tracked values that repeating that iteration on the updated weights may leave a little different."""
    staged: tuple[Staged, ...] = ()
    """Its latest messages of that kind, which may not have been sent, or may still be on their way."""


@dataclass(frozen=True)
class OwnAnswer:
    own: Own
    behind: bool
    """The rank has not come so far yet."""
