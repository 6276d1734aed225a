"""`raywatch.track`: epoch, batch and step loops that resume at the saved position."""

import dis
import inspect
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Generic, TypeVar

import torch

from raywatch.checkpoint.snapshot import Position
from raywatch.diagnose.phases import Phase
from raywatch.worker.attachment import AlreadyFinished, Attachment, current_attachment
from raywatch.worker.data.cursor import Data
from raywatch.worker.data.seeds import Seeds, Use
from raywatch.worker.objects.group import Group
from raywatch.worker.tether import Tether

T = TypeVar("T")

_SIZE = "all ranks loop size"
_TELL_SEEDS_EVERY_S = 0.1
_count_graph_nodes = torch.autograd._get_sequence_nr  # grows with every forward pass that this thread makes


def track(**objects: Any) -> "TrackedState":
    """Saves and restores these objects from now on. If the run is resuming, they are restored on return.

    Takes anything with `state_dict` and `load_state_dict`, and plain dicts. Loop with the returned object's `epochs`
    and `batches`, or its `steps`. Outside a `FaultTolerantTrainer` the loops just run.
    """
    return TrackedState(Group(objects), current_attachment())


class _Role(Enum):
    """What a loop is to the run."""

    MAIN = auto()
    """It has the position."""
    EARLIER = auto()
    """At a resume: it had the position before the main loop, and made no update. It draws what it drew then."""
    FURTHER = auto()


@dataclass(eq=False)
class _Count:
    """Where a loop without the position stands. It shows only while the main loop stays at `within`."""

    field: str
    within: Position
    index: int = 0


class TrackedState:
    def __init__(self, group: Group, attachment: Attachment | None) -> None:
        self._seeds = Seeds()
        self._run = Tether(attachment, group, self._seeds.stored)
        self._vault = self._run.vault
        self._data = Data(self._seeds, self._run.world_size)
        self._at = self._run.start
        self._step = self._at.step
        self._main_loop_ran = False
        self._outermost: list[tuple[str, int]] = []
        """The kind and size of each outermost loop so far that was not a further one."""
        self._counts: list[_Count] = []
        self._earlier_epoch: int | None = None
        """Set from the top of an earlier loop's epoch until its first loop over batches."""
        self._in_epoch = self._epoch_has_loop = self._in_loop = False
        self._updated = False
        self._accumulating = False
        """Batches have run since the last update, so the gradients hold something that no snapshot does."""
        self._save_soon = False
        self._has_optimizer = bool(group.steppers)
        for optimizer in group.steppers:
            optimizer.register_step_pre_hook(_hook(self._before_update))
            optimizer.register_step_post_hook(_hook(self._vault.after_update))
        self._run.begin(self._finish)

    @property
    def step(self) -> int:
        """The number of iterations so far in which the model was updated."""
        return self._step

    @property
    def epoch(self) -> int:
        return self._innermost("epoch") if self._counts else self._at.epoch

    @property
    def batch(self) -> int:
        """The batch's index in the innermost loop. Unlike `enumerate`, it does not start again after a fault."""
        return self._innermost("batch") if self._counts else self._at.batch

    def epochs(self, count: int) -> Iterable[int]:
        """Like `range(count)`, from the epoch that the run had reached."""
        return _Loop(lambda: self._epochs(count), range(count))

    def batches(self, loader: Iterable[T]) -> Iterable[T]:
        """Like `loader`, from the batch that the run had reached."""
        if not hasattr(loader, "__iter__") and not hasattr(loader, "__getitem__"):
            raise TypeError(f"state.batches needs a loader or another iterable, not {type(loader).__name__}")
        return _Loop(lambda: self._iterate("batches", 1, loader, self._at), loader)

    def steps(self, count: int) -> Iterable[int]:
        """Like `range(count)`, from the iteration that the run had reached."""
        return _Loop(lambda: self._iterate("steps", count, range(count), self._at), range(count))

    def _innermost(self, field: str) -> int:
        shown = (each.index for each in reversed(self._counts) if each.field == field and each.within is self._at)
        return next(shown, getattr(self._at, field))

    def _counted(self, field: str, items: Iterable[T], within: Position) -> Iterator[T]:
        self._counts.append(count := _Count(field, within))
        try:
            for count.index, item in enumerate(items):
                yield item
        finally:
            self._counts.remove(count)

    def _epochs(self, count: int) -> Iterator[int]:
        role = self._claim("epochs", count, range(count))
        if role is not _Role.MAIN:
            epochs = self._earlier_epochs(count) if role is _Role.EARLIER else range(count)
            yield from self._counted("epoch", epochs, self._at)
            return
        first = self._at.epoch
        if not self._at.inside:
            self._run.restore_again()
            self._data.resume_before(first)
        try:
            for epoch in range(first, count):
                if epoch > first:
                    # With gradients left over from the last epoch, the checkpoint waits for the next update.
                    self._save_soon = self._accumulating
                    if not self._accumulating:
                        self._vault.between_epochs(self._at, self._data.carried_into(epoch))
                self._in_epoch, self._epoch_has_loop = True, False
                self._seeds.begin_epoch(epoch)
                yield epoch
                self._end_epoch()
        except GeneratorExit:
            if _left_on_purpose():
                self._end_epoch()
                self._vault.loops_ended()
            raise
        self._vault.loops_ended()

    def _earlier_epochs(self, count: int) -> Iterator[int]:
        try:
            for epoch in range(count):
                self._in_epoch, self._epoch_has_loop, self._earlier_epoch = True, True, epoch
                self._seeds.begin_epoch(epoch)
                yield epoch
                self._data.end_epoch()
        finally:
            self._in_epoch, self._earlier_epoch = False, None

    def _earlier_pass(self, data: Iterable, epoch: int) -> Iterator[Any]:
        opened = self._data.open(data, Position(epoch=epoch, world_size=self._run.world_size), None)
        self._in_loop = True
        try:
            for number, item in enumerate(opened.items):
                self._seeds.reseed(Use.STEP, epoch, number)
                yield item.batch
                self._seeds.end_step(number)
        finally:
            self._in_loop = False
        self._seeds.reseed(Use.AFTER, epoch)

    def _end_epoch(self) -> None:
        self._count_update()
        self._data.end_epoch()
        self._in_epoch = self._in_loop = False
        self._at = self._at._replace(step=self._step, epoch=self._at.epoch + 1, inside=False, batch=0, samples=0)
        self._run.advance(self._step, self._at.epoch - 1)
        self._run.forget_snapshot()

    def _claim(self, loop: str, planned: int, data: Iterable) -> _Role:
        """Gives this loop the position, if it is an outermost one and no other has updated the model."""
        if self._in_epoch or self._in_loop or (self._step and self._main_loop_ran):
            return _Role.FURTHER
        at, size, stored = self._at, _size_of(data), self._seeds.stored
        sizes = [size for kind, size in self._outermost if kind == loop]
        self._outermost.append((loop, size))
        self._seeds.begin_loop(len(sizes))
        self._data.begin_loop()
        # The size tells the loop where the function leaves out an earlier one at a resume: `if state.step == 0`.
        resumes = not self._main_loop_ran and at.loop == loop and (len(sizes) >= at.repeat or stored.get(_SIZE) == size)
        if not resumes and self._step:
            return _Role.EARLIER
        self._seeds.store(resumes, self._run.has_stored_seeds, at)
        if not resumes:  # any earlier loop made no update: it was an evaluation
            at = at._replace(epoch=0, inside=False, final=False, batch=0, samples=0, repeat=len(sizes))
            if sizes and size not in sizes:
                stored[_SIZE] = size
        reached = at.batch if loop == "steps" else at.epoch
        if resumes and (reached >= planned or (at.final and planned <= at.planned)):
            self._run.say(f"already finished at step {at.step:,}: give it more {loop} or another name to train more")
            raise AlreadyFinished
        self._main_loop_ran = True
        self._at = at._replace(loop=loop, planned=planned, final=False)
        return _Role.MAIN

    def _iterate(self, loop: str, planned: int, data: Iterable, within: Position) -> Iterator[Any]:
        """`within` is from the call of `iter`, so a loop that is zipped with the main one does not count for it."""
        nested, epoch, self._earlier_epoch = self._in_loop, self._earlier_epoch, None
        if self._in_epoch and not self._epoch_has_loop:
            self._epoch_has_loop = True
            yield from self._tracked(data)
        elif (role := self._claim(loop, planned, data)) is _Role.MAIN:
            yield from self._tracked(data)
            if loop == "batches":
                self._end_epoch()
            self._vault.loops_ended()
        else:
            if role is _Role.EARLIER or epoch is not None:
                data = self._earlier_pass(data, epoch or 0)
            yield from self._counted("batch", self._untracked(data, nested), within if nested else self._at)

    def _tracked(self, data: Iterable) -> Iterator[Any]:
        run, vault, seeds = self._run, self._vault, self._seeds
        run.restore_again()  # the code above this loop has now run twice
        self._count_update()
        opened = self._data.open(data, self._at, run.loader_state())
        run.opened(opened)
        at = self._at = opened.start._replace(step=self._step, inside=True)
        if not self._accumulating:
            vault.boundary(at, opened.loader)
        self._in_loop = True
        fresh, last, stepping = True, False, False
        seeded, tell_after = False, 0.0
        try:
            for batch, last, samples, loader in opened.items:
                if not stepping:
                    run.enter(Phase.STEP)
                    stepping = True
                if last:
                    vault.edge()
                if not self._has_optimizer:
                    self._before_update()
                seeds.reseed(Use.STEP, at.epoch, at.batch)
                graph_nodes = _count_graph_nodes()
                yield batch
                seeded = seeds.end_step(at.batch) or seeded
                fresh = self._count_update()
                self._accumulating = not fresh
                at = self._at = at.after_batch(self._step, samples)
                # A run that resumed after the last batch would meet an empty loop.
                if fresh and not last:
                    if seeded and time.monotonic() > tell_after:  # the new seeds must outlive this rank's node
                        run.opened(opened._replace(start=at))
                        seeded, tell_after = False, time.monotonic() + _TELL_SEEDS_EVERY_S
                    vault.boundary(at, loader, self._save_soon)
                    self._save_soon = False
                run.advance(self._step, at.epoch)
        except BaseException as error:
            if isinstance(error, GeneratorExit) and _left_on_purpose():
                updated = self._count_update()
                unused = fresh and not updated and graph_nodes == _count_graph_nodes()  # a break at the top
                self._accumulating = not updated and not (unused and at.batch > 0)
                self._at = at._replace(step=self._step, batch=at.batch + 1)
                vault.broke(unused)
                self._leave_loop()
            else:
                self._in_loop = False
                vault.raised()
            raise
        if seeded and fresh:
            run.opened(opened._replace(start=at))
        if not last:  # data of unknown length, which restarts its epoch and so cannot resume empty
            vault.edge()
        vault.dirty("the fault came during evaluation, or elsewhere after the epoch's last step")
        seeds.reseed(Use.AFTER, at.epoch)
        self._leave_loop()

    def _leave_loop(self) -> None:
        self._in_loop = False
        self._run.advance(self._step, self._at.epoch)
        self._run.enter(Phase.BETWEEN_EPOCHS)

    def _untracked(self, data: Iterable, nested: bool) -> Iterator[Any]:
        """A further loop, such as an evaluation. It has no position: a fault in it goes back to before it."""
        if nested:
            self._run.say(
                "one tracked loop runs inside another, and only the outer one goes on where it was after a fault. "
                "To train on a loader, use state.batches() inside state.epochs()",
                key="nested_loop",
            )
        trains = False
        for batch in data:
            if trains:
                self._vault.gradients_left()  # until this batch updates the model, if it does
            yield batch
            if not nested and self._count_update():
                trains = True
                self._vault.dirty("the fault came in a loop that is not tracked")
                self._run.say(
                    "the model is updated in a second loop, which is not tracked: a fault there repeats all of it. "
                    "Use one state.epochs() with one state.batches() inside, or one state.steps()",
                    key="second_loop",
                )
            self._run.advance(self._step, self._at.epoch)

    def _before_update(self) -> None:
        self._vault.before_update()
        self._updated = True

    def _count_update(self) -> bool:
        updated, self._updated = self._updated, False
        if updated:
            self._step += 1
            self._accumulating = False
        return updated

    def _finish(self) -> None:
        self._count_update()
        if self._at.loop != "steps" and self._at.inside:
            self._end_epoch()
        self._vault.finish(self._at._replace(step=self._step, final=True), self._data.carried_into(self._at.epoch))


class _Loop(Generic[T]):
    """Has a length for progress bars, and leaves the generator to the `for`, which closes it at a `break`."""

    def __init__(self, start: Callable[[], Iterator[T]], source: Any) -> None:
        self._start, self._source = start, source

    def __iter__(self) -> Iterator[T]:
        return self._start()

    def __len__(self) -> int:
        return len(self._source)


def _size_of(data: Any) -> int:
    """The number of samples if there is one, since that does not depend on the number of ranks."""
    try:
        return len(getattr(data, "dataset", data))
    except (TypeError, NotImplementedError):
        return -1


def _hook(method: Any) -> Callable[..., None]:
    """The optimizer must not keep a finished state alive, and torch.compile must not trace into the lock."""
    owner, function = weakref.ref(method.__self__), method.__func__

    def call() -> None:
        if (alive := owner()) is not None:
            function(alive)

    untraced = torch.compiler.disable(call)  # costs microseconds, so it is used only under torch.compile
    is_compiling = torch.compiler.is_dynamo_compiling
    return lambda *_: untraced() if is_compiling() else call()


def _left_on_purpose() -> bool:
    """Whether the loop that is closing our generator met a `break` or `return`, rather than an exception.

    A generator is told the same in both cases. But after a break the user's code goes on and may change the weights,
    while after an exception they are what a rescue needs. A break drops the iterator with an instruction of its own.
    """
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_flags & inspect.CO_GENERATOR:  # ours, or a progress bar's
        frame = frame.f_back
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")
