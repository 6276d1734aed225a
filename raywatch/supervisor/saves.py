"""What an untracked function has saved through `ray.train.report`, and whether it resumes."""

from raywatch.supervisor.announcer import Announcer
from raywatch.supervisor.attempt import Attempt
from raywatch.supervisor.timing import Clock

_JUST_NOW_S = 1.5
_TRACK = """\
    state = raywatch.track(model=model, optimizer=optimizer)
    for epoch in state.epochs(n):            # was: range(n)
        for batch in state.batches(loader):  # was: loader"""
_RESUME = """\
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            ...  # load the model, the optimizer and the epoch"""


class Saves:
    def __init__(self, announcer: Announcer, clock: Clock, expected_every_s: float) -> None:
        self._announcer, self._clock, self._expected_every_s = announcer, clock, expected_every_s
        self.count = 0
        self.last_at: float | None = None
        self.available = False
        """`get_checkpoint` has something to return in this attempt."""
        self.under_notice = False
        """The function knew of a preemption notice when it saved last."""

    def begin_attempt(self, available: bool) -> None:
        self.available, self.under_notice = available, False

    def note_checkpoint(self, under_notice: bool) -> None:
        self.count, self.last_at, self.under_notice = self.count + 1, self._clock.wall(), under_notice

    @property
    def just_now(self) -> bool:
        return self.last_at is not None and self._clock.wall() - self.last_at < _JUST_NOW_S

    def unsaved_s(self, attempt: Attempt) -> float:
        return self._clock.wall() - max(self.last_at or 0.0, attempt.under_way_at or self._clock.wall())

    def advise(self, attempt: Attempt, restarted: bool) -> None:
        if not attempt.settled:
            return
        # Only a tracked function is refused for this, and only while it has no step to lose.
        for rank, worker in enumerate(attempt.workers):
            if worker.hello and worker.hello.storage_problem:
                message = f"no checkpoint can be saved from {worker.node.address}: {worker.hello.storage_problem}"
                self._announcer.warn_once("reach", message, [rank])
        if attempt.tracked or attempt.first_step_at is None:
            return
        if self.available and not any(worker.vitals.position.asked_for_checkpoint for worker in attempt.workers):
            message = "the function trains without having called get_checkpoint(), so it has started from scratch. Add:"
            self._announcer.warn_once("resuming", f"{message}\n{_RESUME}\nor let raywatch resume it:\n{_TRACK}")
        elif not self.available and not self.count and (restarted or self.unsaved_s(attempt) > self._expected_every_s):
            message = "the function has saved no checkpoint, so each fault sends it back to the start. Add:"
            self._announcer.warn_once("resuming", f"{message}\n{_TRACK}")
