"""The controller's end of tracked state: where each attempt starts, and what is saved when."""

import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from raywatch.state import settings
from raywatch.state.archive import Archive, room_for_state
from raywatch.state.link import Ask, Storage
from raywatch.state.marks import stride_for
from raywatch.state.messages import Hello, Received, Resume, Save, Saving, Say, Written
from raywatch.state.ranks import RankStates
from raywatch.state.rescue import Deadlines, Haul, Rescue, Rescuer, ask_safely
from raywatch.state.snapshot import Key, Own, Position, Snapshot
from raywatch.state.store import Manifest

__all__ = ["Keeper", "Rescue"]

FLUSH_TIMEOUT_S = 600.0


@dataclass
class _Attempt:
    ask: Ask
    ranks: RankStates
    name: str = field(default_factory=lambda: uuid.uuid4().hex[:6])
    start: Position | None = None
    over: bool = False
    committing: str = ""
    committed: str = ""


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
        self._step_s: float | None = None
        self._result: tuple[Any, Any] | None = None
        self.tracked = False
        self.global_batch_size: int | None = None

    @property
    def start_step(self) -> int:
        return self._attempt.start.step if self._attempt and self._attempt.start else 0

    @property
    def last_write_s(self) -> float | None:
        return self._archive.last_write_s

    def begin_attempt(self, ask: Ask, world_size: int, holders: tuple[int, ...]) -> Resume:
        """Blocks. Raises OSError if storage cannot be read, and ValueError for a checkpoint of a later format."""
        previous = self._attempt
        if previous is None:
            self._result = self._archive.read_result()
        else:
            previous.over = True
        manifest, snapshot = self._choose_start()
        attempt = _Attempt(ask, RankStates(ask, world_size, snapshot, self._emit))
        attempt.start = manifest.position if manifest else snapshot.position if snapshot else None
        if previous is None and manifest is not None:
            resuming = None if manifest.position.final else f"resuming from step {manifest.position.step:,}"
            self._on_track = [note for note in (resuming, settings.changes(manifest.config, self._config)) if note]
        with self._lock:
            self._attempt = attempt
            self._save_due = min(self._save_due, time.monotonic() + self._every_s)
            self.tracked = self.tracked or attempt.start is not None
        return Resume(attempt.name, snapshot, manifest.name if manifest and snapshot is None else None)

    def _choose_start(self) -> tuple[Manifest | None, Snapshot | None]:
        """The held state, or else the newest checkpoint that loads."""
        archive, held = self._archive, self._held
        if held is None:
            archive.flush(FLUSH_TIMEOUT_S)
        if archive.final is not None:  # rank 0 had finished, but another rank had not
            archive.unfit.add(archive.final.name)
            archive.final = None
        if held is not None:
            return None, held[0]
        chosen = archive.choose(self._room())
        archive.newest = chosen[0] if chosen else None
        return chosen or (None, None)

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
                case Hello(_, global_batch_size):
                    self.global_batch_size = global_batch_size or self.global_batch_size
                case Say(text, None):
                    self._note(text)
                case Say(text, key):
                    self._emit("warning", key=key, message=text)
                case Saving() if not attempt.over:
                    self._save_due = time.monotonic() + self._every_s
                case Written(name) if name == attempt.committed:
                    ask_safely(attempt.ask, rank, Received(name))
                case Written(name) if name != attempt.committing and f"-{attempt.name}-" in name and not attempt.over:
                    attempt.committing = name
                    self._archive.later(partial(self._commit_for_worker, attempt, message))

    def tick(self, step: int, step_s: float | None) -> None:
        with self._lock:
            self._step_s = step_s or self._step_s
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
            self._save_due = time.monotonic() + min(self._every_s, 2.0)
            # The other ranks remember a step for four strides, which must be long enough to ask them about it.
            ask_safely(attempt.ask, 0, Save(stride_for(0.25 / self._step_s) if self._step_s else 1))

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
                if (own := attempt.ranks.for_rescue(haul)) is not None:
                    rescue = Rescue(haul.state.position.step, "rescue" if haul.live else "kept_copy", why, own[1])
                    if self._secure(haul, own[0], rescue):
                        return rescue
                why = "the rescued state could not be written"
        held = self._held
        if held is None:
            archive.flush(self._deadlines.first_answer_s)  # a checkpoint may lack only its manifest
        if held is not None and held[0].position.key == self._floor():
            return replace(held[1], why=why or held[1].why, note="")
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

    def finish(self, metrics: Any, return_value: Any) -> None:
        """Blocks. Every rank has returned."""
        archive = self._archive
        if not self.tracked:
            return

        def confirm() -> None:
            archive.newest, archive.final = archive.final or archive.newest, None
            archive.write_result(metrics, return_value)
            archive.prune(attempt="")

        self._result, self._held = (metrics, return_value), None
        archive.later(confirm)
        archive.flush(FLUSH_TIMEOUT_S)

    def finished_result(self) -> tuple[Any, Any] | None:
        """The metrics and return value with which the run last finished."""
        return self._result

    def newest_checkpoint(self) -> str | None:
        """Blocks."""
        archive = self._archive
        archive.flush(FLUSH_TIMEOUT_S)
        newest = archive.final or archive.newest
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
            else:
                self._commit(written, owns)
        finally:
            attempt.committed = written.name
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
        assert self._attempt is not None
        archive.prune(self._attempt.name)

    def _note(self, message: str) -> None:
        if message not in self._notes:
            self._notes.add(message)
            self._emit("note", message=message)
