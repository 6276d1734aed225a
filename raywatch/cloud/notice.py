"""What a cloud's warning says, and the interface behind which each cloud gives it."""

from dataclasses import dataclass
from typing import Protocol

_MARGIN_S = 10.0


@dataclass(frozen=True)
class Notice:
    reason: str
    ends_at: float  # the Unix time at which the machine may stop

    def deadline(self, now: float) -> float:
        """The time by which work should have moved: 10 s early, or a quarter of a short notice."""
        left_s = max(0.0, self.ends_at - now)
        return now + left_s - min(_MARGIN_S, left_s / 4)


class NoticeSource(Protocol):
    interval_s: float  # the pause between polls

    def poll(self) -> Notice | None:
        """Ask the cloud once, within a bounded time. Any exception means "ask again"."""
