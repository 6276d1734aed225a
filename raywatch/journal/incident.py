"""One fault and its recovery."""

from dataclasses import asdict, dataclass, field
from typing import Any

from raywatch.diagnose.causes import Cause
from raywatch.diagnose.words import counted, duration
from raywatch.journal.redact import redact

_PREFIX = "raywatch: "
DOWNTIME_PARTS = {
    "detection_s": "detection",
    "rescue_s": "rescue",
    "start_s": "start",
    "setup_s": "your set-up",
    "restore_s": "restore",
    "first_step_s": "first step",
}


def describe_split(split: dict[str, float] | None) -> str:
    """Such as "detection 2.1 s, rescue 0.05 s, ..."."""
    parts = ((name, split.get(key, 0.0)) for key, name in DOWNTIME_PARTS.items()) if split else ()
    return ", ".join(f"{name} {f'{seconds:.2f} s' if seconds < 1 else duration(seconds)}" for name, seconds in parts)


@dataclass(frozen=True)
class Incident:
    """One fault and its recovery. `str(incident)` is the message that the run prints."""

    id: int
    run: str
    attempt: int
    time: float
    """Unix time of the last step before the fault."""
    cause: Cause
    ranks: tuple[int, ...]
    """The ranks to blame."""
    node: str | None
    step: int
    summary: str
    evidence: tuple[str, ...]
    action: str
    """What raywatch did: restart, move, resize, hold, warn, wait or gave_up."""
    advice: str = ""
    stacks: str = ""
    downtime_s: float | None = None
    """From the last step before the fault to the first finished step after it. None until then."""
    detection_s: float | None = None
    """The part of the downtime that passed before the fault was noticed."""
    steps_redone: int | None = None
    resumed_step: int | None = None
    note: str = ""
    needs_person: bool = False
    downtime_split: dict[str, float] | None = field(default=None, hash=False)
    """Seconds that add up to `downtime_s`: detection_s, rescue_s, start_s, setup_s, restore_s and first_step_s."""

    def __post_init__(self) -> None:
        # It quotes the run's own errors, and goes to chats and to storage.
        for name in ("summary", "advice", "stacks", "note"):
            object.__setattr__(self, name, redact(getattr(self, name)))
        object.__setattr__(self, "evidence", tuple(map(redact, self.evidence)))

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON-ready values."""
        return {**asdict(self), "cause": str(self.cause), "ranks": list(self.ranks), "evidence": list(self.evidence)}

    def __str__(self) -> str:
        split, advice = describe_split(self.downtime_split), self.advice if self.needs_person else ""
        parts = [self.summary, self._recovery(), split, self.note, advice]
        return _PREFIX + f"\n{' ' * len(_PREFIX)}".join(line for part in parts for line in part.splitlines())

    def _recovery(self) -> str:
        if self.downtime_s is None or self.action == "warn":
            return ""
        text = f"training again after {duration(self.downtime_s)}"
        if self.resumed_step is not None:
            text += f", from step {self.resumed_step:,}"
        if self.steps_redone is not None:
            text += f" ({counted(self.steps_redone, 'step')} redone)"
        return text
