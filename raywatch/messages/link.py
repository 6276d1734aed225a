"""How tracked state talks to the run around it. `raywatch.ray_train` supplies both ends."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from raywatch.checkpoint.snapshot import Key
from raywatch.checkpoint.storage import Storage
from raywatch.diagnose.causes import Cause
from raywatch.diagnose.phases import Phase


class Progress(Protocol):
    """What the sentinel reads. Each call costs about a microsecond."""

    def track(self, step: int, epoch: int) -> None:
        """The function is tracked and starts from here. Ends the counting of optimizer steps."""

    def advance(self, step: int, epoch: int) -> None:
        """A batch boundary was reached. A higher `step` than before means that a step has finished."""

    def enter(self, phase: Phase) -> Phase:
        """Change phase, and return the one before."""


class KnownFault(RuntimeError):
    """Raised by raywatch itself, so its text need not be read for a cause. `lasting`: no retry can cure it."""

    def __init__(self, message: str, cause: Cause, lasting: bool = True) -> None:
        super().__init__(message, cause, lasting)
        self.message, self.cause, self.lasting = message, cause, lasting

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Link:
    """A worker's end, for one attempt."""

    rank: int
    world_size: int
    holder: bool
    """This rank holds the kept copy: rank 0, and the first rank on another node (or else rank 1)."""
    storage: Storage
    resume: Any
    """What `Keeper.begin_attempt` returned."""
    progress: Progress
    send: Callable[[Any], None]
    """Passes a message to `Keeper.receive`. It never blocks or raises, and a message can be lost."""
    folder: Path | None = None
    """Where this rank can leave files that outlive it, for the node's sentinel."""
    on_non_finite: str = "rollback"


@dataclass(frozen=True)
class ReadLeft:
    """The one request that goes to a rank's sentinel: what the rank left of its own state at `key`, or before."""

    key: Key


Ask = Callable[[int, Any], "Future[Any]"]
"""The controller's end: runs `raywatch.worker.attachment.answer(request)` on a rank's actor thread.

Requests to one rank run in order. The future fails if the process is dead, and never ends if its node is silent.
NumPy arrays in a request or an answer travel without being copied, and arrive read-only.
"""
