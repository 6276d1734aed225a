"""What the run tells its driver and its journal."""

import contextlib
import logging
import queue
import threading
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pyarrow.fs import FileSystem

from raywatch.journal.incident import Incident
from raywatch.journal.redact import redact
from raywatch.journal.writer import Journal

_MOST_WARNINGS = 200


@dataclass(frozen=True)
class Message:
    level: int
    text: str


class Announcer:
    """Thread-safe. The driver collects messages itself, since Ray's forwarding of logs drops and merges lines."""

    def __init__(self, filesystem: FileSystem, run_path: str, name: str) -> None:
        self._queue: queue.SimpleQueue[Message | Incident | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._warned: set[str] = set()
        self.journal = Journal(filesystem, run_path, name, warn=lambda text: self.say(logging.WARNING, text))

    def say(self, level: int, text: str) -> None:
        self._queue.put(Message(level, f"raywatch: {redact(text)}"))

    def announce(self, incident: Incident) -> None:
        self._queue.put(incident)

    def note(self, message: str) -> None:
        self.journal.emit("note", message=message)
        self.say(logging.INFO, message)

    def warn(self, key: str, message: str, ranks: Sequence[int] = (), nccl: bool = False, detail: str = "") -> None:
        """Each key is printed once, with its `detail`. The journal counts the repeats."""
        self.journal.emit("warning", key=key, message=message, ranks=list(ranks), nccl=nccl)
        with self._lock:
            if key in self._warned or (nccl and len(self._warned) >= _MOST_WARNINGS):
                return
            self._warned.add(key)
        self.say(logging.WARNING, f"{message}\n{detail}".rstrip())

    def warn_once(self, key: str, message: str, ranks: Sequence[int] = (), detail: str = "") -> None:
        """For a condition that lasts, and is seen again at every look."""
        if key not in self._warned:
            self.warn(key, message, ranks, detail=detail)

    def warn_of_error(self, error: BaseException) -> None:
        """For an error of raywatch's own, which the run outlives."""
        trace = "".join(traceback.format_exception(error))
        self.warn_once(f"internal {error!r}"[:80], f"watching met an error and goes on: {error!r}", detail=trace)

    def emit(self, kind: str, **fields: Any) -> None:
        if kind == "warning":
            self.warn(**fields)
        elif kind == "note":
            self.note(**fields)
        else:
            self.journal.emit(kind, **fields)

    def wake(self) -> None:
        """End a wait in `collect`."""
        self._queue.put(None)

    def collect(self, wait_s: float) -> list[Message | Incident | None]:
        """Blocks."""
        items = []
        with contextlib.suppress(queue.Empty):
            items.append(self._queue.get(timeout=wait_s))
            while True:
                items.append(self._queue.get_nowait())
        return items
