"""The worker's side of `ray.train.report` and its kin: the same calls, made visible to the watch."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from ray.train.v2._internal.execution.callback import TrainContextCallback
from ray.train.v2._internal.execution.train_fn_utils import DistributedTrainFnUtils

from raywatch.diagnose.phases import Phase
from raywatch.watch.progress import Progress

ReportTag = tuple[int, int]
"""The step, which is -1 before the loop, and the report's number within it. A redone step gives the same tags."""


class WatchedCalls(DistributedTrainFnUtils, TrainContextCallback):
    def __init__(self, progress: Progress, checkpoint_step: int, ring: Callable[[], None]) -> None:
        self._progress, self._checkpoint_step, self._ring = progress, checkpoint_step, ring
        self._last: ReportTag = (-2, 0)
        self.tags: deque[ReportTag] = deque()

    def report(self, *arguments: Any, **keywords: Any) -> None:
        progress = self._progress
        step = -1 if progress.tracked and progress.phase is Phase.SETUP else progress.step
        tag = (step, self._last[1] + 1 if step == self._last[0] else 0)
        self.tags.append(tag)
        try:
            with progress.during(Phase.SAVING):
                super().report(*arguments, **keywords)
        except BaseException:
            self.tags.pop()
            raise
        self._last = tag
        self._ring()

    @contextlib.contextmanager
    def on_checkpoint_sync(self) -> Iterator[None]:
        """This is the part of a report that waits for the other ranks. The rest waits for storage or the controller."""
        with self._progress.during(Phase.REPORT):
            yield

    def get_checkpoint(self) -> Any:
        checkpoint = super().get_checkpoint()
        self._progress.resume_from(self._checkpoint_step if checkpoint else 0)
        return checkpoint

    def barrier(self) -> None:
        with self._progress.during(Phase.REPORT):
            super().barrier()

    def broadcast_from_rank_zero(self, data: Any) -> Any:
        with self._progress.during(Phase.REPORT):
            return super().broadcast_from_rank_zero(data)

    def get_preemption_info(self) -> Any:
        with self._progress.during(Phase.REPORT):
            return super().get_preemption_info()

    def get_all_reported_checkpoints(self, *arguments: Any, **keywords: Any) -> Any:
        with self._progress.during(Phase.SAVING):
            return super().get_all_reported_checkpoints(*arguments, **keywords)
