"""What the keeper and the workers say to each other."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from raywatch.checkpoint.snapshot import Key, Own, Snapshot


@dataclass(frozen=True)
class Resume:
    """Where an attempt starts: from `snapshot`, from a checkpoint too large for the controller, or afresh."""

    attempt: str
    """Goes into the names of this attempt's checkpoints, so that a leftover worker can overwrite none."""
    snapshot: Snapshot | None = None
    checkpoint: str | None = None


# From a worker to the keeper.


@dataclass(frozen=True)
class Hello:
    """The rank's seeds from `key` on."""

    key: Key
    seeds: dict[str, int]
    global_batch_size: int | None = None


class Weights(NamedTuple):
    """A fingerprint of a module's parameters or an optimizer's state."""

    structure: int
    """A hash of the tensors' names and shapes."""
    rows: Any
    """From `fingerprints.summarize`."""
    tolerances: Any
    names: tuple[str, ...]
    """Only rank 0 sends them."""
    role: str
    """"ddp" or "trained" for a module with parameters that a tracked optimizer steps, else "module" or "optimizer"."""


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
class Saving:
    """Rank 0 has begun a checkpoint. The keeper collects each rank's own state for it."""

    key: Key
    writing: Key | None
    """An earlier checkpoint that is still being written."""


# From the keeper to a worker.


@dataclass(frozen=True)
class Received:
    name: str


@dataclass(frozen=True)
class Save:
    """Rank 0 takes a checkpoint at the next multiple of `stride`, a power of two. The others remember such steps."""

    stride: int
    number: int = 0
    """A request is repeated until it is seen to be met, and counts once."""


@dataclass(frozen=True)
class Compared:
    """The answer to the ranks' `Sample`s of one boundary."""

    key: Key
    alike: frozenset[str]
    """The large tensors that were the same on all ranks."""
    refusal: str | None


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
class Give:
    """Answered with a `Snapshot`, or with `Written` if `to_storage`, or with a clause that says why not."""

    key: Key
    live: bool
    timeout_s: float
    to_storage: bool = False


@dataclass(frozen=True)
class GiveLast:
    """Answered with the `Snapshot` that rank 0 took when its function returned, or with a clause that says why not."""


# Answers.


@dataclass(frozen=True)
class Standing:
    step: int
    """Counts an update that has begun."""
    live: Key | None
    """The clean state in the live parameters, if any."""
    kept: tuple[Key, ...]
    why: str
    """Why there is no clean state."""
    settles_in_s: float
    """How long it is worth waiting for this rank to reach a boundary."""
    size: int


@dataclass(frozen=True)
class OwnAnswer:
    own: Own
    behind: bool
    """The rank has not come so far yet."""
