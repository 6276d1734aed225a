"""Takes a rank's share of each snapshot: by the supervisor's schedule, at an epoch's edges, and for checkpoints."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from dataclasses import replace

from raywatch.checkpoint.scores import Reported
from raywatch.checkpoint.snapshot import Deal, Key, Own
from raywatch.diagnose.phases import Phase
from raywatch.messages.link import Link
from raywatch.messages.snapshots import Save, Say, Schedule, Staged
from raywatch.worker.objects.group import Capture, Group, Spoilt
from raywatch.worker.outbox import Outbox
from raywatch.worker.own import OwnHistory
from raywatch.worker.staging import Stager

logger = logging.getLogger(__name__)

COPY_TIMEOUT_S = 600.0
WRITE_S, WRITE_BYTES_PER_S = 600.0, 2e6
"""How long rank 0 waits for a checkpoint."""
FLAW_TIMEOUT_S = 5.0
REPEAT_S = 1.0


class SnapshotTaker:
    """Takes a rank's share of each snapshot.

    `follow`, `saved` and `flush` are for any thread, and the rest for the training thread.
    """

    def __init__(
        self, link: Link, group: Group, stager: Stager, outbox: Outbox, own: OwnHistory, reported: Reported
    ) -> None:
        self._link, self._group, self._stager = link, group, stager
        self._outbox, self._own, self._reported = outbox, own, reported
        self._schedule = Schedule(-1, 0, link.resume.deal)
        self._taken: Key | None = None
        """The newest boundary of which this rank has copied its share."""
        self._saved: Key | None = None
        self._saved_changed = threading.Condition()
        self.copying = False

    @property
    def apart(self) -> frozenset[str]:
        return self._schedule.apart

    def follow(self, schedule: Schedule) -> None:
        if schedule.number > self._schedule.number:
            self._schedule = schedule

    def saved(self, key: Key) -> None:
        with self._saved_changed:
            self._saved = key
            self._saved_changed.notify_all()

    def flush(self, timeout_s: float) -> bool:
        """Sends what is held back, and returns whether it has all left."""
        self._outbox.release()
        return self._outbox.wait(timeout_s)

    def take_if_due(self, capture: Capture, first: bool) -> None:
        """Takes a snapshot if the schedule asks for one.

        `first`: the attempt has just made its first update, so this snapshot tells the stores the sizes.
        """
        schedule = self._schedule
        if first or schedule.is_due(capture.position.step):
            self.take(capture, needed=schedule.urgent)

    def take(self, capture: Capture, needed: bool = True, save: Save | None = None) -> None:
        """Copies the parts that this rank is dealt."""
        key, deal = capture.position.key, self._schedule.deal
        if key == self._taken and save is None:
            return
        with self._pause():
            self._own.pin()
            hand = deal.hands[self._link.rank]
            staged = self._stage(capture, hand, deal, needed, alone=False)
            if not staged.flaw and (staged.held or not (hand or staged.teams)):
                self._taken = key
            self._outbox.put(replace(staged, save=save))

    def save_alone(self, capture: Capture, save: Save) -> Staged:
        """Takes a snapshot for the best or the final checkpoint.

        For a checkpoint that neither a later one nor a rescue could stand in for.

        Rank 0 copies every part. The other ranks have only their portions of sharded state to give.
        """
        deal = self._schedule.deal
        with self._pause():
            self.flush(COPY_TIMEOUT_S)
            parts = tuple(range(deal.count)) if self._link.rank == 0 else ()
            staged = self._stage(capture, parts, deal, needed=True, alone=True)
            staged = replace(self._outbox.require_finite(staged) if staged.held else staged, save=save)
        return staged

    def deliver(self, staged: Staged) -> None:
        """Repeats the message until the supervisor answers: to rank 0, that the checkpoint is written or has failed."""
        timeout_s = FLAW_TIMEOUT_S if staged.flaw else WRITE_S + sum(staged.sizes) / WRITE_BYTES_PER_S
        deadline, self._saved = time.monotonic() + timeout_s, None
        before = self._link.progress.enter(Phase.SAVING)
        try:
            while time.monotonic() < deadline:
                self._link.send(staged)
                with self._saved_changed:
                    if self._saved_changed.wait_for(lambda: self._saved == staged.key, REPEAT_S):
                        return
            if not staged.flaw:
                late = f"the checkpoint of step {staged.key[0]:,} was not written within {timeout_s:.0f} s"
                self._link.send(Say(late, "checkpoint_write"))
        finally:
            self._link.progress.enter(before)

    def warn(self, step: int, error: Exception) -> str:
        """Warns that a copy has failed, and returns the clause for `Staged.flaw`."""
        logger.debug("Could not copy the tracked state", exc_info=error)
        flaw = (
            f"rank {self._link.rank} could not copy its tracked state at step {step:,} "
            f"({type(error).__name__}: {error})"
        )
        self._link.send(Say(f"{flaw}. Training goes on, but a fault would go back to before that", "capture"))
        return flaw

    @contextlib.contextmanager
    def _pause(self) -> Iterator[None]:
        if self._group.side is not None:
            self._group.side.drain()  # outside the phase of saving, since a stuck collective shows here
        self.copying = True
        before = self._link.progress.enter(Phase.SAVING)
        try:
            yield
        finally:
            self.copying = False
            self._link.progress.enter(before)

    def _stage(self, capture: Capture, parts: tuple[int, ...], deal: Deal, needed: bool, alone: bool) -> Staged:
        key, own = capture.position.key, Own(None, {}, None)
        lacking = Staged(key, own, (), None, (), 0.0, apart=self._group.apart)
        try:
            own = self._own.answer(key, needed).own
            if not all(own.large.values()):  # a snapshot without them must not replace one that has them
                if needed:
                    raise OSError("its large values did not reach the node's store")
                return replace(lacking, own=own)
            metrics = self._reported.stored()
            return self._stager.stage(
                capture, own, parts, deal, needed=needed, alone=alone, metrics=metrics, timeout_s=COPY_TIMEOUT_S
            )
        except Spoilt as error:
            flaw = str(error)
        except Exception as error:
            flaw = self.warn(key[0], error)
        return replace(lacking, own=own, held=tuple(filter(None, own.large.values())), flaw=flaw)
