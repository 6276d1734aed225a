"""Writes rank 0's checkpoints behind the training thread's back."""

import threading
import time
from collections.abc import Callable
from typing import Any

from raywatch.checkpoint.folders import Store
from raywatch.checkpoint.snapshot import Key, Position, Snapshot, Written
from raywatch.messages.link import Link
from raywatch.messages.snapshots import Saving, Say
from raywatch.worker.objects.group import NotFinite

RECEIPT_TIMEOUT_S = 60


class Saver:
    """Holds at most two snapshots. If storage is slower than the checkpoints come, the newest waiting one wins."""

    def __init__(
        self, link: Link, require_finite: Callable[[Any], None], on_not_finite: Callable[[int, NotFinite], None]
    ) -> None:
        self._link, self._require_finite, self._on_not_finite = link, require_finite, on_not_finite
        self.announced = Position().key
        self._changed = threading.Condition()
        self._waiting: Snapshot | None = None
        self._writing: Snapshot | None = None
        self._received = ""

    def announce(self, key: Key) -> None:
        writing, self.announced = self._writing, key
        self._link.send(Saving(key, writing.position.key if writing else None))

    def submit(self, snapshot: Snapshot) -> None:
        with self._changed:
            if self._writing is None:
                self._writing = snapshot
                threading.Thread(target=self._run, name="raywatch-saver", daemon=True).start()
            else:
                self._waiting = snapshot

    def withdraw(self) -> bool:
        """Drops the snapshot that waits, to make room for a newer one. Says whether there was one."""
        with self._changed:
            waiting, self._waiting = self._waiting, None
        return waiting is not None

    def holds(self, snapshot: Snapshot) -> bool:
        with self._changed:
            return snapshot is self._writing or snapshot is self._waiting

    @property
    def full(self) -> bool:
        return self._waiting is not None

    def received(self, name: str) -> None:
        with self._changed:
            self._received = name
            self._changed.notify_all()

    def wait(self, timeout_s: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._writing is None, timeout_s)

    def _run(self) -> None:
        more = True
        while more:
            assert self._writing is not None
            self._write(self._writing)
            with self._changed:
                self._writing, self._waiting = self._waiting, None
                more = self._writing is not None
                self._changed.notify_all()

    def _write(self, snapshot: Snapshot) -> None:
        lost = f"no checkpoint at step {snapshot.position.step:,}"
        try:
            self._require_finite(snapshot.states)
            self._deliver(Store(self._link.storage).write(snapshot, self._link.resume.attempt))
        except NotFinite as error:
            self._on_not_finite(snapshot.position.step, error)
        except Exception as error:
            message = f"{lost}: writing to {self._link.storage.path} failed ({error}). The earlier checkpoints are kept"
            self._link.send(Say(message, "checkpoint_write"))

    def _deliver(self, written: Written) -> None:
        deadline = time.monotonic() + RECEIPT_TIMEOUT_S
        while time.monotonic() < deadline:
            self._link.send(written)
            with self._changed:
                if self._changed.wait_for(lambda: self._received == written.name, 1.0):
                    return
