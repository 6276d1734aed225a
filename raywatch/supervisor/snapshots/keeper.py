"""The controller's end of tracked state: where each attempt starts, and what is saved when."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from raywatch.checkpoint import settings
from raywatch.checkpoint.folders import Manifest
from raywatch.checkpoint.snapshot import Key, Own, Position, Snapshot, Written, stride_for
from raywatch.checkpoint.storage import Storage
from raywatch.diagnose.words import duration
from raywatch.messages.link import Ask, KnownFault
from raywatch.messages.snapshots import GiveLast, Hello, Received, Restored, Resume, Save, Saving, Say
from raywatch.supervisor.snapshots.archive import FLUSH_TIMEOUT_S, Archive, room_for_state
from raywatch.supervisor.snapshots.ranks import RankStates
from raywatch.supervisor.snapshots.rescue import Deadlines, Haul, Rescue, Rescuer, ask_safely
from raywatch.supervisor.snapshots.unsaved import insist

__all__ = ["Keeper", "Rescue"]

_LEAST_OVERDUE_S = 10.0
_SAME_REQUEST_S = 60.0


@dataclass
class _Attempt:
    ask: Ask
    ranks: RankStates
    world_size: int
    number: int
    name: str = field(default_factory=lambda: uuid.uuid4().hex[:6])
    start: Position | None = None
    over: bool = False
    committing: str = ""
    committed: str = ""
    notes: list[str] | None = field(default_factory=list)
    """What the ranks have said of their restored state. None once the incident has taken them."""


class Keeper:
    """Thread-safe. A method returns at once unless it says that it blocks."""

    def __init__(
        self,
        storage: Storage,
        config: dict | None,
        emit: Callable[..., None],
        deadlines: Deadlines | None = None,
        room: Callable[[], int] = room_for_state,
    ) -> None:
        self._every_s, self._emit = storage.checkpoint_every_s, emit
        self._deadlines, self._room = deadlines or Deadlines(), room
        self._config = settings.describe(config)
        self._archive = Archive(storage, self._config, emit)
        self._lock = threading.RLock()
        self._attempt: _Attempt | None = None
        self._held: tuple[Snapshot, Rescue] | None = None
        self._notes: set[str] = set()
        self._on_track: list[str] = []
        self._save_due = float("inf")
        self._save_number, self._save_asked_at = 0, 0.0
        self._saved_at = time.monotonic()
        """When the run last had nothing unsaved."""
        self._step_s: float | None = None
        self._last: Snapshot | str | None = None
        """A finished run's state that is not in storage, or why it cannot be had."""
        self.on_commit: Callable[[str, Mapping[str, Any]], None] = lambda path, metrics: None
        """Hears of each new checkpoint, on a thread that may block."""
        self._result: tuple[Any, Any] | None = None
        self.tracked = False
        self.global_batch_size: int | None = None

    @property
    def start_step(self) -> int:
        return self._attempt.start.step if self._attempt and self._attempt.start else 0

    @property
    def last_write_s(self) -> float | None:
        return self._archive.last_write_s

    def begin_attempt(self, ask: Ask, world_size: int, number: int) -> Resume:
        """Blocks. Raises OSError if storage cannot be read, and KnownFault if no checkpoint can be used.

        A start that was given up may still get here, late. It changes nothing, and raises.
        """
        previous = self._attempt
        if previous is None:
            self._result = self._archive.read_result()
        elif previous.number < number:
            previous.over = True
        held = self._held
        manifest, snapshot = (None, held[0]) if held else self._choose_checkpoint()
        attempt = _Attempt(ask, RankStates(ask, world_size, snapshot, self._emit, self._deadlines), world_size, number)
        attempt.start = manifest.position if manifest else snapshot.position if snapshot else None
        with self._lock:
            if self._attempt is not None and self._attempt.number > number:
                raise RuntimeError(f"attempt {number} was given up during its start")
            if self._attempt is None and manifest is not None:
                resuming = None if manifest.position.final else f"resuming from step {manifest.position.step:,}"
                self._on_track = [note for note in (resuming, settings.changes(manifest.config, self._config)) if note]
            self._attempt = attempt
            self._archive.abandon_final()
            if held is None:
                self._archive.newest = manifest
            if self._archive.failure is None:
                self._saved_at = time.monotonic()
            self._save_due = min(self._save_due, time.monotonic() + self._every_s)
            self.tracked = self.tracked or attempt.start is not None
        return Resume(attempt.name, snapshot, manifest.name if manifest and snapshot is None else None)

    def _choose_checkpoint(self) -> tuple[Manifest | None, Snapshot | None]:
        self._archive.flush(FLUSH_TIMEOUT_S)
        return self._archive.choose(self._room()) or (None, None)

    def receive(self, rank: int, message: Any) -> None:
        with self._lock:
            attempt = self._attempt
            if attempt is None:
                return
            self.tracked = True
            while self._on_track:  # said only now, since a function that no longer tracks resumes nothing
                self._note(self._on_track.pop(0))
            if not attempt.over:
                attempt.ranks.receive(rank, message)
            match message:
                case Restored(note) if attempt.notes is not None:
                    attempt.notes.append(note)
                case Restored(note):
                    self._note(note)
                case Hello(_, _, global_batch_size):
                    self.global_batch_size = global_batch_size or self.global_batch_size
                case Say(text, None):
                    self._note(text)
                case Say(text, key):
                    if key in ("checkpoint_write", "capture", "non_finite"):
                        self._archive.failure = text
                    self._emit("warning", key=key, message=text)
                case Saving() if not attempt.over:
                    self._save_due, self._save_asked_at = time.monotonic() + self._every_s, 0.0
                case Written(name) if name == attempt.committed:
                    ask_safely(attempt.ask, rank, Received(name))
                case Written(name) if name != attempt.committing and f"-{attempt.name}-" in name and not attempt.over:
                    attempt.committing = name
                    self._archive.waiting.add(name)
                    self._archive.later(partial(self._commit_for_worker, attempt, message))

    def take_notes(self) -> list[str]:
        """What the ranks have said of their restored state. What they say later becomes a note by itself."""
        with self._lock:
            if self._attempt is None:
                return []
            notes, self._attempt.notes = self._attempt.notes or [], None
        return [*notes[:4], *([f"and so for {len(notes) - 4} more ranks"] if notes[4:] else [])]

    def kept(self) -> list[tuple[str, dict[str, Any]]]:
        """Each kept checkpoint's path and metrics, the best or else the newest last."""
        return [(self._archive.store.path(each.name), dict(each.metrics or {})) for each in self._archive.kept]

    def overdue(self) -> str | None:
        """Says so, while steps have gone unsaved for three intervals."""
        archive, unsaved_s = self._archive, time.monotonic() - self._saved_at
        interval_s = max(self._every_s, (archive.last_write_s or 0) + 2 * (self._step_s or 0))
        if not self.tracked or unsaved_s < max(3 * interval_s, _LEAST_OVERDUE_S):
            return None
        newest = f"the newest is of step {archive.newest.position.step:,}" if archive.newest else "the run has none"
        why = archive.failure or "storage is slow, or the loop has reached no point at which its state can be saved"
        return f"no checkpoint has been written for {duration(unsaved_s)}, and {newest}: {why}"

    def tick(self, step: int, step_s: float | None) -> None:
        with self._lock:
            self._step_s = step_s or self._step_s
            # In an evaluation, the epoch's last step has to wait.
            if step <= (self._archive.newest.position.step if self._archive.newest else 0) + 1:
                self._saved_at = time.monotonic()
            held, newest = self._held, self._archive.newest
            if held and newest and newest.position.key >= held[0].position.key and step > held[0].position.step:
                self._held = None
            if time.monotonic() >= self._save_due:
                self.save_now()

    def save_now(self) -> None:
        with self._lock:
            attempt = self._attempt
            if attempt is None or attempt.over or not self.tracked:
                return
            # Asked again until rank 0 begins: the request can be lost, or come before it has called `track`.
            now = time.monotonic()
            self._save_due = now + min(self._every_s, 2.0)
            if not self._save_asked_at or now - self._save_asked_at > _SAME_REQUEST_S:
                self._save_number, self._save_asked_at = self._save_number + 1, now
            # A stride outlasts the time between the first rank's hearing of it and the last's.
            request = Save(stride_for(0.25 / self._step_s) if self._step_s else 1, self._save_number)
            for rank in reversed(range(attempt.world_size)):
                ask_safely(attempt.ask, rank, request)

    def rescue(self, ranks: list[int], blamed: set[int], patience_s: float) -> Rescue:
        """Blocks. Afterwards the workers make no more updates."""
        attempt, archive = self._attempt, self._archive
        why = "no healthy worker was left to take the state from"
        if attempt is not None and not attempt.over:
            rescuer = Rescuer(attempt.ask, ranks, blamed, self._deadlines)
            # State without a new step is not worth having. Saved at step 0, it would tie the run's name to the model.
            floor = max(self._floor(), (self.start_step + 1, -1, False, False))
            haul = rescuer.run(patience_s, floor, self._room())
            why = rescuer.why
            with self._lock:
                attempt.over = True
            if haul is not None:
                owns = attempt.ranks.for_rescue(haul)
                rescue = Rescue(haul.state.position.step, "rescue" if haul.live else "kept_copy", why)
                if owns is not None and self._secure(haul, owns, rescue):
                    return rescue
                why = "the ranks' states differed" if owns is None else "the rescued state could not be written"
        held = self._held
        if held is None:
            archive.flush(self._deadlines.first_answer_s)  # a checkpoint may lack only its manifest
        if held is not None and held[0].position.key == self._floor():
            return replace(held[1], why=why or held[1].why)
        self._held = None
        if archive.newest is not None:
            return Rescue(archive.newest.position.step, "checkpoint", why)
        return Rescue(None, "nothing", why)

    def _secure(self, haul: Haul, owns: dict[int, Own], rescue: Rescue) -> bool:
        """Holds the rescued state, or commits it if the donor has written it. Returns whether it is safe."""
        archive, position = self._archive, haul.state.position
        if isinstance(haul.state, Snapshot):
            snapshot = replace(haul.state, ranks=owns)
            self._held = snapshot, rescue
            archive.later(partial(self._write, snapshot))
            return True
        archive.later(partial(self._commit, haul.state, owns))
        archive.flush(self._deadlines.write_s)
        if archive.newest is None or archive.newest.position.key < position.key:
            return False
        self._held = None
        return True

    def flush(self, timeout_s: float) -> None:
        """Blocks until what the controller has begun to write is written."""
        self._archive.flush(timeout_s)

    def secure_last(self) -> None:
        """Blocks. Every rank has returned. If their last checkpoint is not in storage, this takes it from them."""
        attempt, archive = self._attempt, self._archive
        if not self.tracked or attempt is None:
            return
        archive.flush(self._deadlines.write_s)
        if archive.final is not None:
            return
        asked = ask_safely(attempt.ask, 0, GiveLast())
        wait([asked], FLUSH_TIMEOUT_S)
        last = asked.result() if asked.done() and not asked.exception() else "rank 0 did not hand it over"
        if isinstance(last, Snapshot):
            last = replace(last, ranks=attempt.ranks.for_checkpoint(last.position, lambda: False) or {})
        self._last = last

    def finish(self, metrics: Any, return_value: Any) -> str | None:
        """Blocks. Every rank has returned. Returns the error's message if the run's state is not in storage."""
        archive, last = self._archive, self._last
        if not self.tracked:
            return None
        if isinstance(last, str):
            return f"The run finished, but its final state was not saved: {archive.failure or last}"
        self._result, self._held = (metrics, return_value), None
        patience_s = min(self._deadlines.last_write_s, 3 * self._every_s)
        if last is not None and (problem := insist(archive, last, patience_s, self._result)):
            return problem

        def confirm() -> None:
            final, archive.newest, archive.final = archive.final, archive.final or archive.newest, None
            archive.write_result(metrics, return_value)
            self._prune("", final)

        archive.later(confirm)
        archive.flush(FLUSH_TIMEOUT_S)
        return None

    def close(self) -> str | None:
        """Blocks. The run has failed or was stopped. Returns a message if its rescued state is not in storage."""
        held, self._held = self._held, None
        return insist(self._archive, held[0], 0, None) if held else None

    def finished_result(self) -> tuple[Any, Any] | None:
        """The metrics and return value with which the run last finished."""
        return self._result

    def newest_checkpoint(self) -> str | None:
        """Blocks."""
        archive = self._archive
        archive.flush(FLUSH_TIMEOUT_S)
        newest = archive.final or archive.newest
        with contextlib.suppress(KnownFault):
            if newest is None and (chosen := archive.choose(room=0)):
                newest = chosen[0]
        return archive.store.path(newest.name) if newest else None

    def _floor(self) -> Key:
        """The newest state that is already safe."""
        held, newest = self._held, self._archive.newest
        return max((each.position.key for each in (held and held[0], newest) if each), default=Position().key)

    def _commit_for_worker(self, attempt: _Attempt, written: Written) -> None:
        try:
            if (owns := attempt.ranks.for_checkpoint(written.position, lambda: attempt.over)) is None:
                self._archive.store.delete(written.name)
                self._save_due = min(self._save_due, time.monotonic())
            else:
                self._commit(written, owns)
        finally:
            attempt.committed = written.name
            self._archive.waiting.discard(written.name)
            ask_safely(attempt.ask, 0, Received(written.name))

    def _write(self, snapshot: Snapshot) -> None:
        newest = self._archive.newest
        if newest is None or newest.position.key < snapshot.position.key:
            self._commit(self._archive.store.write(snapshot, "rescue"), snapshot.ranks)

    def _commit(self, written: Written, ranks: dict[int, Own]) -> None:
        archive = self._archive
        if archive.newest is not None and written.position.key < archive.newest.position.key:
            archive.store.delete(written.name)
            return
        archive.commit(written, ranks)
        self._saved_at = time.monotonic()
        if self._attempt is not None and not written.position.final:
            self._prune(self._attempt.name, archive.newest)

    def _prune(self, attempt: str, new: Manifest | None) -> None:
        self._archive.prune(attempt)
        if new is not None:
            self.on_commit(self._archive.store.path(new.name), new.metrics or {})

    def _note(self, message: str) -> None:
        if message not in self._notes:
            self._notes.add(message)
            self._emit("note", message=message)
