"""A worker's clean state and kept copy: filled by the training thread, opened by the actor thread."""

import logging
import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from raywatch.checkpoint import side_stream as cuda
from raywatch.checkpoint.folders import Store
from raywatch.checkpoint.scores import Reported
from raywatch.checkpoint.snapshot import Key, LoaderState, Own, Position, Snapshot, Written, stride_for
from raywatch.checkpoint.tensors import arrays
from raywatch.diagnose.phases import Phase
from raywatch.messages.link import Link
from raywatch.messages.snapshots import Give, Halt, Save, Say, Standing
from raywatch.worker.checks import Checks
from raywatch.worker.marks import PINNED_SAVES
from raywatch.worker.objects.group import WRITTEN_OUTSIDE, Capture, Group, Spoilt
from raywatch.worker.own import OwnHistory
from raywatch.worker.saver import Saver

logger = logging.getLogger(__name__)

COPY_SHARE = 0.005
"""Of the time, for each of the two holders."""
SMALL_BYTES = 16 << 20
"""Below this, the kept copy before the newest is kept too."""
HALT_TIMEOUT_S = 6 * 3600.0
COPY_TIMEOUT_S = 600.0
AFTER_UPDATE_S = 0.15
"""What the rest of an iteration may take after the optimizer's step, besides as long again as that step."""
LAST_COPY_DELAY_S = 2.0
_MOST_LOOK_STRIDE = 8


class Vault:
    def __init__(
        self, link: Link, group: Group, seeds: dict[str, int], step: int, metrics: Mapping[str, Any] | None
    ) -> None:
        self._link, self._group, self._seeds = link, group, seeds
        if group.devices:
            group.side = cuda.SideStream(group.devices)
        group.leftovers.follow_steps()
        self.checks, self.own = Checks(link, group, step), OwnHistory(link)
        self.saver = Saver(link, group.require_finite, self.checks.found_not_finite)
        self.last: Snapshot | str = "the training function has not returned"
        self._reported = Reported(link.storage.score, link.storage.keep, metrics)
        self._save: Save | None = None
        self._save_chances = 0
        """How many more multiples of its stride the latest `Save` is about."""
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._halt: Halt | None = None
        self._live: Capture | None = None
        self._kept_for_halt = False
        """The holders have copied the live state because a halt was waiting at its boundary."""
        self._why = "the fault came before the first step"
        self._step = self._start_step = step
        self._update: tuple[float, float | None] | None = None  # when the running update began and ended
        self._kept: list[Snapshot] = []
        self._unsent: Snapshot | None = None
        """A checkpoint that waits until it is plain that the loop does not break off right after it."""
        self._copying = False
        self._size = self._measure()
        self._copy_s = 0.0005 + self._size / 1e9
        self._first: tuple[float, int] | None = None
        self._widest = 1 << 30
        self._look_stride = 1
        """Only at its multiples is it worked out whether a copy is due."""
        self._timer: threading.Timer | None = None

    # The training thread.

    def before_update(self) -> None:
        self._send_unsent()
        unsaved = self._reported.to_save and self._link.rank == 0 and self._update is None
        if unsaved and self._kept and self._kept[-1].position.step == self._step:
            # The report came in the middle of an accumulation, and the last boundary still has its weights.
            self.saver.announce(self._kept[-1].position.key)
            self._save_best(replace(self._kept[-1], metrics=self._reported.stored()))
        if self._group.side is not None:
            self._group.side.drain()  # the host runs ahead: the state is clean until the gradients have really come
        self.checks.before_update()
        with self._lock:
            if self._halt is not None and not self._changed.wait_for(self._may_update, HALT_TIMEOUT_S):
                raise RuntimeError("raywatch halted this worker to move the run, and the move never came")
            if self._update is None:
                self._step += 1
                self._reported.forget()
                self._group.leftovers.begin_update()
            self._live, self._why = None, "the fault came in the middle of an update"
            self._update = time.monotonic(), None

    def after_update(self) -> None:
        if self._update is not None:
            self._update = self._update[0], time.monotonic()

    def dirty(self, why: str) -> None:
        self._send_unsent()
        self.checks.forget_boundary()
        with self._lock:
            self._live, self._why, self._update = None, why, None

    def reported(self, metrics: Mapping[str, Any], scored: bool) -> None:
        """Before a report, and with `scored` after it."""
        if not scored:
            self._reported.add(metrics)
        elif self._reported.judge(decides=self._link.rank == 0) and self._live is not None:
            self.edge(save=True)

    def gradients_left(self) -> None:
        """A loop without a position has left gradients for a later update, so they are part of the state."""
        self._group.leftovers.all_pending = True

    def raised(self) -> None:
        """The loop was left by an exception, so no boundary is coming. What is clean stays clean."""
        self._send_unsent()
        self._update = None

    def broke(self, unused: bool) -> None:
        """`unused`: the loop broke off at once after the newest mark. Resumed there, it would run no step."""
        with self._lock:
            if unused and (newest := self.own.marks.newest):
                self._unsent = None
                self._kept = [kept for kept in self._kept if kept.position.key != newest.key]
        self.dirty("the fault came after a break out of the loop")

    def boundary(self, position: Position, loader: LoaderState | None, save: bool = False) -> None:
        """The state is clean here."""
        if not self._mark(position, loader, at_edge=save):
            return
        step, asked = position.step, self._save
        if step == self._start_step + 1:  # an optimizer makes its tensors in its first step
            self._size = self._measure()
            self._copy_s = max(self._copy_s, self._size / 1e9)
        if save or self._reported.to_save:
            self.edge(save=True)
        elif self._save_chances and asked and step % asked.stride == 0 and step > self._start_step:
            self._save_chances -= 1
            self.own.marks.pin(for_save=True)
            if self._link.rank == 0:
                self._keep(save=True)
        elif self._link.holder and step % self._look_stride == 0 and self._copy_is_due(step):
            self._keep(save=False)
        if self._halt is not None and self.checks.writes_early:
            self.edge()
            self._kept_for_halt = True

    def edge(self, save: bool = False) -> None:
        """The clean state is the first or last of an epoch: every rank remembers it, and the holders copy it."""
        if self._live is not None:
            self.own.marks.pin()
            if save and self._link.rank and self._reported.to_save:
                self._reported.to_save = False  # and no copy, since a run may report at every step
            elif self._link.holder:
                self._keep(save and self._link.rank == 0)

    def between_epochs(self, position: Position, loader: LoaderState | None) -> None:
        self._group.refresh()
        if self._mark(position, loader, at_edge=True):
            self.edge(save=True)
        self.dirty("the fault came between two epochs")

    def loops_ended(self) -> None:
        """If the code after the loop takes long, a fault there should not cost the last epoch."""
        if self._link.rank == 0 and self._kept and self._kept[-1].position.inside:
            self._timer = threading.Timer(LAST_COPY_DELAY_S, self._save_kept)
            self._timer.daemon = True
            self._timer.start()

    def finish(self, position: Position, loader: LoaderState | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer.join()
        before = self._link.progress.enter(Phase.SAVING)
        timeout_s = 600 + self._size / 2e6
        self._group.refresh()
        self.last = "the tracked state could not be copied"
        if self._mark(position, loader, at_edge=True) and self._link.rank == 0:
            assert self._live is not None
            if self._size > SMALL_BYTES:  # the kept copy must outlive this one, so make room by waiting
                self.saver.wait(timeout_s)
            self.saver.announce(position.key)
            try:
                self.last = self._copy(self._live, COPY_TIMEOUT_S)
                self.saver.submit(self.last)
            except Exception as error:
                self._warn(error)
        self.dirty("the fault came after the last step")
        if not self.saver.wait(timeout_s):
            self._link.send(Say(f"the last checkpoint was not written within {timeout_s:.0f} s", "checkpoint_write"))
        self._link.progress.enter(before)

    def give_last(self) -> Snapshot | str | None:
        """None for weights that are not finite, of which the user has been warned."""
        try:
            if isinstance(self.last, Snapshot):
                self._group.require_finite(self.last.states)
        except Spoilt:
            return None
        return self.last

    def _may_update(self) -> bool:
        halt = self._halt
        return halt is None or not (halt.even_if_dirty or (self._is_clean() and self._step >= halt.step))

    def _is_clean(self) -> bool:
        return self._live is not None and (self._kept_for_halt or not self.checks.writes_early)

    def _mark(self, position: Position, loader: LoaderState | None, at_edge: bool) -> bool:
        """Raises KnownFault if the run cannot go on from here."""
        self._copying = True
        try:
            live = self._group.capture(position)
            own = Own(live.own, dict(self._seeds), loader)
            self.checks.run(live, own, at_edge)
            self.own.add(live, own, self.checks.alike)
        except Exception as error:
            self._warn(error)
            self.dirty("the tracked state could not be copied")
            return False
        else:
            with self._lock:
                self._live, self._step, self._update, self._kept_for_halt = live, position.step, None, False
        finally:
            self._copying = False
        self.checks.raise_findings()
        return True

    def _copy(self, capture: Capture, timeout_s: float, reuse: Any = None) -> Snapshot:
        return replace(self._group.copy(capture, timeout_s, reuse), metrics=self._reported.stored())

    def _copy_is_due(self, step: int) -> bool:
        now = time.monotonic()
        if self._first is None or step <= self._first[1]:
            self._first = now, step
            return False
        step_s = max(1e-6, (now - self._first[0]) / (step - self._first[1]))
        stride = min(self._widest, stride_for(self._copy_s / COPY_SHARE / step_s))
        self._look_stride = min(stride, _MOST_LOOK_STRIDE)
        if step % stride:
            return False
        self._widest = 4 * stride  # the next copy must come before the other ranks forget this step
        return True

    def _keep(self, save: bool) -> None:
        assert self._live is not None
        key = self._live.position.key
        if not save and self._kept and self._kept[-1].position.key == key:
            return
        if self._group.side is not None:
            self._group.side.drain()  # before letting go of the old copy: this may never return
        if self._size > SMALL_BYTES and self.saver.full:
            save = self.saver.withdraw() or save  # a third copy would not fit, so this one takes the waiting one's turn
        before = self._link.progress.enter(Phase.SAVING)
        began = time.monotonic()
        try:
            if save:
                self._save_chances = 0
                self.saver.announce(key)
            if not self._live.reading.written():
                snapshot = self._copy(self._live, COPY_TIMEOUT_S, self._make_room())
                self._kept = [*self._kept, snapshot]
                self._size = sum(array.data.size for array in arrays(snapshot.states))
                if save:
                    self._unsent = snapshot
        except Spoilt:
            logger.debug("The state was written between its boundary and its copy")
        except Exception as error:
            self._warn(error)
        finally:
            self._copying = False
        self._copy_s = time.monotonic() - began
        self._link.progress.enter(before)
        if self._reported.to_save and (best := self._unsent) is not None:
            self._unsent = None
            self._save_best(best)

    def _save_best(self, snapshot: Snapshot) -> None:
        """Training waits, since a later checkpoint or a rescue could not stand in for this one."""
        self._reported.to_save = False
        before = self._link.progress.enter(Phase.SAVING)
        self.saver.submit(snapshot)
        self.saver.wait(600 + self._size / 2e6)
        self._link.progress.enter(before)

    def _make_room(self) -> object:
        """Lets go of the oldest copy, and returns its memory if nobody else can be reading it."""
        with self._lock:
            self._copying = True
            if len(self._kept) < (2 if self._size <= SMALL_BYTES else 1):
                return None
            old, self._kept = self._kept[0], self._kept[1:] if self._size <= SMALL_BYTES else []
            return old.states if self._halt is None and not self.saver.holds(old) else None

    def _send_unsent(self) -> None:
        if self._unsent is not None:
            self.saver.submit(self._unsent)
            self._unsent = None

    def _save_kept(self) -> None:
        with self._lock:  # or its memory could be taken for the next copy
            for kept in self._kept[-1:]:
                if kept.position.key > self.saver.announced and self._live is None:
                    self.saver.announce(kept.position.key)
                    self.saver.submit(kept)

    def _measure(self) -> int:
        try:
            return self._group.size()
        except Exception:
            return 0  # the capture of the same state fails too, and warns

    def _warn(self, error: Exception) -> None:
        logger.debug("Could not copy the tracked state", exc_info=error)
        message = (
            f"rank {self._link.rank} could not copy its tracked state at step {self._step:,} "
            f"({type(error).__name__}: {error}). Training goes on, but a fault would go back to before that"
        )
        self._link.send(Say(message, "capture"))

    # The actor thread.

    def save(self, request: Save) -> None:
        if self._save is None or request.number != self._save.number:
            self._save, self._save_chances = request, PINNED_SAVES
        elif self._save_chances and self._link.rank == 0 and self._update is None:
            self._save_kept()  # No boundary has come since the last request, as in a long evaluation.

    def halt(self, request: Halt) -> Standing:
        self.checks.halt()
        with self._lock:
            self._halt = request
            self._changed.notify_all()
            live = self._live.position.key if self._live and self._is_clean() else None
            why = WRITTEN_OUTSIDE if self._live else self._why
            uses_nccl = self._group.side is not None and self._link.world_size > 1
            if uses_nccl and not request.planned and cuda.aborts_look_finished():
                live, why = None, "TORCH_NCCL_ASYNC_ERROR_HANDLING is 1 or 2, which makes live weights unsafe to take"
            kept = tuple(snapshot.position.key for snapshot in self._kept)
            return Standing(self._step, live, kept, why, self._settles_in_s(), self._size)

    def _settles_in_s(self) -> float:
        update = self._update
        if self._copying:
            return 2.0 + 4 * self._copy_s
        if update is None or not self._group.steppers:
            return 0.0
        began, ended = update
        if ended is None:
            return began + 5.0 - time.monotonic()
        return ended + (ended - began) + AFTER_UPDATE_S - time.monotonic()

    def give(self, request: Give) -> Snapshot | Written | str:
        """Only after `halt`, which keeps updates away."""
        if self._group.side is not None:
            self._group.side.adopt_thread()
        try:
            # A holder keeps the state at an epoch's edge before it lets go of it, so a second look may find it.
            snapshot = self._kept_at(request.key) or self._copy_live(request) or self._kept_at(request.key)
            if snapshot is None:
                raise Spoilt(self._why)
            self._group.require_finite(snapshot.states)
            if request.to_storage:
                return Store(self._link.storage).write(snapshot, self._link.resume.attempt)
            return snapshot
        except (Spoilt, TimeoutError) as why:
            return str(why)

    def _kept_at(self, key: Key) -> Snapshot | None:
        return next((kept for kept in reversed(self._kept) if kept.position.key == key), None)

    def _copy_live(self, request: Give) -> Snapshot | None:
        """None also if an epoch ended or began meanwhile, since the code there may touch the weights."""
        live = self._live
        if not request.live or live is None or live.position.key != request.key:
            return None
        if self.checks.writes_early:
            raise Spoilt(WRITTEN_OUTSIDE)
        try:
            snapshot = self._copy(live, request.timeout_s)
        except Spoilt:
            if self._live is live:
                raise
            return None
        return snapshot if self._live is live else None
