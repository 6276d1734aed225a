"""A worker's clean state and kept copy: filled by the training thread, opened by the actor thread."""

import logging
import threading
import time

from raywatch.diagnose.phases import Phase
from raywatch.state import cuda
from raywatch.state.group import Group, Mark, Spoilt
from raywatch.state.link import Link
from raywatch.state.marks import Marks, stride_for
from raywatch.state.messages import Give, Halt, OwnAnswer, Say, Standing, Written
from raywatch.state.objects import Capture
from raywatch.state.saver import Saver
from raywatch.state.snapshot import Key, LoaderState, Own, Position, Snapshot
from raywatch.state.store import Store
from raywatch.state.tensors import arrays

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
    def __init__(self, link: Link, group: Group, seeds: dict[str, int], step: int) -> None:
        self._link, self._group, self._seeds = link, group, seeds
        if group.devices:
            group.side = cuda.SideStream(group.devices)
        self.saver = Saver(link, group.require_finite)
        self.save_stride: int | None = None
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._halt: Halt | None = None
        self._marks = Marks()
        self._live: tuple[Mark, dict[str, Capture]] | None = None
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
        if self._group.side is not None:
            self._group.side.drain()  # the host runs ahead: the state is clean until the gradients have really come
        with self._lock:
            if self._halt is not None and not self._changed.wait_for(self._may_update, HALT_TIMEOUT_S):
                raise RuntimeError("raywatch halted this worker to move the run, and the move never came")
            if self._update is None:
                self._step += 1
            self._live, self._why = None, "the fault came in the middle of an update"
            self._update = time.monotonic(), None

    def after_update(self) -> None:
        if self._update is not None:
            self._update = self._update[0], time.monotonic()

    def dirty(self, why: str) -> None:
        self._send_unsent()
        with self._lock:
            self._live, self._why, self._update = None, why, None

    def raised(self) -> None:
        """The loop was left by an exception, so no boundary is coming. What is clean stays clean."""
        self._send_unsent()
        self._update = None

    def broke(self, unused: bool) -> None:
        """`unused`: the loop broke off at once after the newest mark. Resumed there, it would run no step."""
        with self._lock:
            if unused:
                self._unsent = None
                self._kept = [kept for kept in self._kept if kept.position.key != self._marks.newest]
        self.dirty("the fault came after a break out of the loop")

    def boundary(self, position: Position, loader: LoaderState | None, save: bool = False) -> None:
        """The state is clean here."""
        if not self._mark(position, loader):
            return
        step, stride = position.step, self.save_stride
        if step == self._start_step + 1:  # an optimizer makes its tensors in its first step
            self._size = self._measure()
            self._copy_s = max(self._copy_s, self._size / 1e9)
        if save:
            self.edge(save=True)
        elif stride is not None and step % stride == 0 and step > self._start_step:
            self._keep(save=True)
        elif self._link.holder and step % self._look_stride == 0 and self._copy_is_due(step):
            self._keep(save=False)

    def edge(self, save: bool = False) -> None:
        """The clean state is the first or last of an epoch: every rank remembers it, and the holders copy it."""
        if self._live is not None:
            with self._lock:
                self._marks.pin(self._live[0])
            if self._link.holder:
                self._keep(save and self._link.rank == 0)

    def between_epochs(self, position: Position, loader: LoaderState | None) -> None:
        self._group.refresh()
        if self._mark(position, loader):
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
        if self._mark(position, loader) and self._link.rank == 0:
            assert self._live is not None
            if self._size > SMALL_BYTES:  # the kept copy must outlive this one, so make room by waiting
                self.saver.wait(timeout_s)
            self.saver.announce(position.key)
            try:
                self.saver.submit(self._group.copy(*self._live, COPY_TIMEOUT_S))
            except Exception as error:
                self._warn(error)
        self.dirty("the fault came after the last step")
        if not self.saver.wait(timeout_s):
            self._link.send(Say(f"the last checkpoint was not written within {timeout_s:.0f} s", "last_checkpoint"))
        self._link.progress.enter(before)

    def _may_update(self) -> bool:
        halt = self._halt
        return halt is None or not (halt.even_if_dirty or (self._live is not None and self._step >= halt.step))

    def _mark(self, position: Position, loader: LoaderState | None) -> bool:
        try:
            live = self._group.capture(position, loader)
        except Exception as error:
            self._warn(error)
            self.dirty("the tracked state could not be copied")
            return False
        with self._lock:
            self._marks.add(live[0])
            self._live, self._step, self._update = live, position.step, None
        return True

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
        key = self._live[0].position.key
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
                self.save_stride = None
                self.saver.announce(key)
            if not any(capture.spoilt() for capture in self._live[1].values()):
                snapshot = self._group.copy(*self._live, COPY_TIMEOUT_S, self._make_room())
                self._kept = [*self._kept, snapshot]
                self._size = sum(array.data.size for array in arrays(snapshot.states))
                if save:
                    self._unsent = snapshot
        except Exception as error:
            self._warn(error)
        finally:
            self._copying = False
        self._copy_s = time.monotonic() - began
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
        for kept in self._kept[-1:]:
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

    def halt(self, request: Halt) -> Standing:
        with self._lock:
            self._halt = request
            self._changed.notify_all()
            live, why = self._live[0].position.key if self._live else None, self._why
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

    def own(self, key: Key) -> OwnAnswer:
        with self._lock:
            mark, newest = self._marks.find(key), self._marks.newest
        own = Own(None, dict(self._seeds), None)
        if mark is not None:
            own = own._replace(loader=mark.loader)
            try:
                own = own._replace(state=self._group.pickle_own(mark, 1.0))
            except Exception:
                logger.debug("Could not copy this rank's own state", exc_info=True)
        return OwnAnswer(own, behind=mark is None and (newest is None or newest < key))

    def give(self, request: Give) -> Snapshot | Written | str:
        """Only after `halt`, which keeps updates away."""
        try:
            # A holder keeps the state at an epoch's edge before it lets go of it, so a second look may find it.
            snapshot = self._kept_at(request.key) or self._copy_live(request) or self._kept_at(request.key)
            if snapshot is None:
                raise Spoilt(self._why)
            self._group.require_finite(snapshot)
            if request.to_storage:
                return Store(self._link.storage).write(snapshot, self._link.resume.attempt)
            return snapshot
        except (Spoilt, TimeoutError) as why:
            return str(why)

    def _kept_at(self, key: Key) -> Snapshot | None:
        return next((kept for kept in self._kept if kept.position.key == key), None)

    def _copy_live(self, request: Give) -> Snapshot | None:
        """None also if an epoch ended or began meanwhile, since the code there may touch the weights."""
        live = self._live
        if not request.live or live is None or live[0].position.key != request.key:
            return None
        try:
            snapshot = self._group.copy(*live, request.timeout_s)
        except Spoilt:
            if self._live is live:
                raise
            return None
        return snapshot if self._live is live else None
