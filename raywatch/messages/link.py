"""How tracked state talks to the run around it. `raywatch.ray_train` supplies both ends."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from raywatch.checkpoint.snapshot import Position
from raywatch.checkpoint.storage import Storage
from raywatch.diagnose.causes import Cause
from raywatch.diagnose.phases import Phase
from raywatch.messages.snapshots import Resume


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
    storage: Storage
    resume: Resume
    progress: Progress
    send: Callable[[Any], None]
    """Passes a message to the supervisor. It never blocks or raises, and a message can be lost."""
    folder: Path
    """The node's folder for the run. Its store listens there, and reads the files that a rank leaves there."""
    on_non_finite: str = "rollback"
    first: Position | None = None
    """Where a run with no snapshot starts, if a framework has loaded a checkpoint of its own."""
