"""What the keeper and the workers say to each other."""

from dataclasses import dataclass

from raywatch.state.snapshot import Key, Own, Position, Snapshot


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
    seeds: dict[str, int]
    global_batch_size: int | None = None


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


@dataclass(frozen=True)
class Written:
    """A checkpoint lacks only the ranks' own state and its manifest. Repeated until `Received` comes."""

    name: str
    position: Position
    optimizers: dict[str, str]
    common: bytes
    files: dict[str, dict]
    write_s: float


# From the keeper to a worker.


@dataclass(frozen=True)
class Received:
    name: str


@dataclass(frozen=True)
class Save:
    """Take a checkpoint at the next step that is a multiple of `stride`, a power of two."""

    stride: int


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
