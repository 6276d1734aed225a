"""A rank's checks of its state, made now and then: are the weights finite, unwritten, and alike on all ranks?"""

import threading
import time
import zlib

import numpy as np
import torch
from torch import Tensor

from raywatch.checkpoint.snapshot import EARLY_STEPS, Key, Own, stride_for
from raywatch.checkpoint.tensors import label
from raywatch.diagnose.causes import Cause
from raywatch.diagnose.phases import Phase
from raywatch.messages.link import KnownFault, Link
from raywatch.messages.snapshots import Compared, Sample, Say, Weights
from raywatch.worker.fingerprints import Reading, checksum, has_norm, summarize
from raywatch.worker.objects.basic import TrackedModule
from raywatch.worker.objects.group import Capture, Group, NotFinite
from raywatch.worker.objects.optimizers import TrackedOptimizer

EVERY_S = 1.0
TIME_SHARE = 0.002
ANSWER_S = 5.0
_SAMPLES_PER_S, _SAMPLE_BYTES_PER_S = 100, 5e6
"""What all ranks together may send to the controller."""


class Checks:
    """`run` and `before_update` belong to the training thread."""

    def __init__(self, link: Link, group: Group, step: int) -> None:
        self._link, self._group, self._start = link, group, step
        self._stride = self._full_stride = 1 << 30
        """A sample of the rank's own state comes more often than the fingerprints, if those are costly."""
        self._full_every_s = EVERY_S
        self._last: tuple[int, float] | None = None
        self._answered = threading.Condition()
        self._answer: Compared | None = None
        self._halted = False
        self._before: tuple[list[Tensor], np.ndarray] | None = None
        self._not_finite: str | None = None
        self.writes_early = False
        """The loop has been seen to change weights between a boundary and the next update."""
        self.writes_late = False
        """Likewise between an update and the next boundary, and too sparsely for each step's samples."""

    @property
    def alike(self) -> frozenset[str]:
        return self._answer.alike if self._answer else frozenset()

    def run(self, capture: Capture, own: Own, at_edge: bool) -> None:
        """Call it at every boundary, and then `raise_findings`."""
        step, final = capture.position.step, capture.position.final
        first = self._last is None
        opening = step - self._start <= 2
        # These are the same boundaries on every rank, so a rank can wait there for the others.
        agreed = first or at_edge or (opening and self._last is not None and step > self._last[0])
        early = step <= EARLY_STEPS and step & (step - 1) == 0
        if agreed or ((early or step % self._stride == 0) and self._last is not None and step > self._last[0]):
            waits = (first and step == 0) or final or (agreed and bool(capture.large))
            full = agreed or early or step % self._full_stride == 0
            try:
                self._check(capture, own, waits, full, with_weights=full and not final and not (first and step))
            except NotFinite as error:
                self.found_not_finite(error, step)
            except Exception as error:
                self._link.send(Say(f"the tracked state could not be checked ({error!r}); training goes on", "checks"))

    def raise_findings(self) -> None:
        if self._answer is not None and self._answer.refusal:
            raise KnownFault(self._answer.refusal, Cause.USER_ERROR)
        if self._not_finite:
            raise KnownFault(self._not_finite, Cause.NON_FINITE, lasting=self._link.on_non_finite == "stop")

    def found_not_finite(self, error: NotFinite, step: int) -> None:
        """Any thread may call it."""
        message = f"at step {step:,}, {error}"
        if self._link.on_non_finite == "warn":
            self._link.send(Say(f"{message}. Training goes on, but no checkpoint is saved of such state", "non_finite"))
        else:
            self._not_finite = str(error)

    def after_update(self, reading: Reading) -> None:
        pass

    def before_update(self) -> bool:
        """After a check, every value is looked at again. That finds a write too sparse for each step's samples."""
        if self._before is not None:
            (tensors, rows), self._before = self._before, None
            if not self.writes_early and not np.array_equal(summarize(tensors), rows, equal_nan=True):
                self.writes_early = True
                return True
        return False

    def hear(self, answer: Compared) -> None:
        with self._answered:
            self._answer = answer
            self._answered.notify_all()

    def halt(self) -> None:
        with self._answered:
            self._halted = True
            self._answered.notify_all()

    def _check(self, capture: Capture, own: Own, waits: bool, full: bool, with_weights: bool) -> None:
        began, link, position = time.monotonic(), self._link, capture.position
        before, self._last = self._last, (position.step, began)
        weights = self._fingerprint(position.inside) if with_weights or position.final else {}
        if link.world_size > 1:
            large = {label(path): tensor for path, tensor in capture.large.items()}
            checksums = {name: checksum(tensor) for name, tensor in large.items()} if full else None
            # After the loop, one rank may well load other weights, such as the best ones.
            compared, own = weights if with_weights else {}, own._replace(large=dict.fromkeys(large))
            link.send(Sample(position.key, own, self._group.names, compared, checksums, waits))
        if full:  # `before_update` reads the weights a second time
            self._full_every_s = 2 * (time.monotonic() - began) / TIME_SHARE
        if before is not None and position.step > before[0]:
            steps_per_s = (position.step - before[0]) / max(began - before[1], 1e-6)
            size = len(own.state or b"") + len(own.loader.pickled if own.loader else b"")
            every_s = max(EVERY_S, link.world_size * max(1 / _SAMPLES_PER_S, size / _SAMPLE_BYTES_PER_S))
            self._stride = stride_for(every_s * steps_per_s)
            self._full_stride = max(self._stride, stride_for(self._full_every_s * steps_per_s))
        if waits and link.world_size > 1:
            self._await_answer(position.key)

    def _fingerprint(self, inside: bool) -> dict[str, Weights]:
        group, found = self._group, {}
        trained = {id(parameter) for each in group.optimizers.values() for parameter in each.parameters()}
        parameters: list[Tensor] = []
        parameter_rows = []
        for name, each in group.objects.items():
            if not isinstance(each, (TrackedModule, TrackedOptimizer)):
                continue
            state = each.shared()
            named = [
                (key, value) for key, value in each.weights(state) if isinstance(value, Tensor) and has_norm(value)
            ]
            tensors = [tensor for _, tensor in named]
            rows, role = summarize(tensors), "optimizer"
            if not np.isfinite(rows).all():
                group.require_finite({name: state})
            if isinstance(each, TrackedModule):
                parameters += tensors
                parameter_rows.append(rows)
                stepped = not trained or not trained.isdisjoint(map(id, tensors))
                role = "ddp" if each.synchronised else "trained" if stepped else "module"
            structure = zlib.crc32(repr([(key, tuple(tensor.shape)) for key, tensor in named]).encode())
            tolerances = np.array([max(1e-3, 4 * torch.finfo(tensor.dtype).eps) for tensor in tensors], np.float32)
            names = tuple(key for key, _ in named) if self._link.rank == 0 else ()
            found[name] = Weights(structure, rows, tolerances, names, role)
        if inside and parameters and group.steppers:
            self._before = parameters, np.concatenate(parameter_rows)
        return found

    def forget_boundary(self) -> None:
        """The loop has ended, and the code after it may do with the weights as it likes."""
        self._before = None

    def _await_answer(self, key: Key) -> None:
        def answered() -> bool:
            answer = self._answer
            return self._halted or (answer is not None and (answer.key >= key or answer.refusal is not None))

        before = self._link.progress.enter(Phase.REPORT)
        with self._answered:
            self._answered.wait_for(answered, ANSWER_S)
        self._link.progress.enter(before)
