"""`train`: a Hugging Face `Trainer.train` that resumes by itself and saves on a preemption notice."""

import math
import shutil
import time
import uuid
from pathlib import Path
from typing import Any

try:
    from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
    from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, TrainOutput
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "raywatch.huggingface needs Transformers: install raywatch with its [huggingface] extra"
    ) from error
from ray.train.huggingface.transformers import RayTrainReportCallback

from raywatch.frameworks import (
    SAVE_EVERY_S,
    SaveClock,
    delete_saved,
    newest_checkpoint,
    report_saved,
    require_one_trainer,
)
from raywatch.node.scratch import Scratch

__all__ = ["train"]

_NAME = RayTrainReportCallback.CHECKPOINT_NAME
_MARKER = ".raywatch-interim-"
"""Begins the name of a file that each rank keeps in `output_dir` for as long as an interim checkpoint is there."""


def train(trainer: Trainer, *, save_every_s: float = SAVE_EVERY_S, **keywords: Any) -> TrainOutput:
    """Use it in place of `trainer.train(...)`, inside the training function.

    It goes on from the run's newest checkpoint; `resume_from_checkpoint` counts only while the run has none. It reports
    each checkpoint that the trainer saves, and has it save every `save_every_s`, on a notice, and at the end.
    """
    if trainer.args.save_only_model:
        raise ValueError("With save_only_model=True the optimizer is not saved, so the run could not resume. Unset it.")
    saver = _Saver(SaveClock(save_every_s))
    require_one_trainer(trainer)
    for marker in Path(str(trainer.args.output_dir)).glob(f"{_MARKER}*"):  # a node was lost during that save
        step = marker.name.removeprefix(_MARKER).partition("-")[0]
        shutil.rmtree(marker.with_name(f"{PREFIX_CHECKPOINT_DIR}-{step}"), ignore_errors=True)
        marker.unlink(missing_ok=True)
    # Ray's reports the highest-numbered folder, which after a fault may be one that was only half written.
    for callback in [each for each in trainer.callback_handler.callbacks if type(each) is RayTrainReportCallback]:
        trainer.remove_callback(callback)
    with newest_checkpoint(_NAME) as path:
        if path:
            keywords["resume_from_checkpoint"] = path
        trainer.add_callback(saver)
        try:
            return trainer.train(**keywords)
        except _NoStepsLeft:
            trainer.is_in_train = False
            return TrainOutput(trainer.state.global_step, math.nan, {})
        finally:
            saver.end_interim(trainer.args)
            trainer.remove_callback(saver)


class _NoStepsLeft(Exception):
    """The trainer looks at `max_steps` only after a step, so it would take one too many."""


class _Interim:
    """Marks a step's checkpoint in `output_dir` as one that must not stay, however this worker ends.

    It is saved there all the same, since that is where the user's other callbacks look for it.
    """

    def __init__(self, output_dir: str, step: int) -> None:
        self._marker = Path(output_dir, f"{_MARKER}{step}-{uuid.uuid4().hex[:8]}")
        self._scratch = Scratch(Path(output_dir, f"{PREFIX_CHECKPOINT_DIR}-{step}"), self._marker)
        self._marker.parent.mkdir(parents=True, exist_ok=True)
        self._marker.touch()

    def unmark(self) -> None:
        self._marker.unlink(missing_ok=True)
        self._scratch.release()


class _Saver(TrainerCallback):
    def __init__(self, clock: SaveClock) -> None:
        self._clock = clock
        self._began = time.monotonic()
        self._put_off = False
        self._interim: tuple[_Interim, int | None] | None = None
        """During an interim save: its mark, and the user's `save_total_limit`, which is lifted for it."""

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step >= state.max_steps:
            raise _NoStepsLeft

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._no_save_came(args)
        due = (self._clock.due() or self._put_off) and not control.should_save
        self._began = time.monotonic()
        # A save right after an evaluation could become the trainer's best checkpoint, so it waits for one step.
        self._put_off = due and control.should_evaluate and not self._put_off
        if due and not self._put_off:
            self._interim = _Interim(str(args.output_dir), state.global_step), args.save_total_limit
            args.save_total_limit, control.should_save = None, True

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._no_save_came(args)
        self._began = time.monotonic()
        if control.should_training_stop and args.save_strategy == "no":
            control.should_save = True

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        metrics = {name: value for entry in state.log_history for name, value in entry.items()}
        metrics.update(epoch=state.epoch, step=state.global_step)
        saved = Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        interim = self.end_interim(args)
        if interim and state.best_global_step == state.global_step:
            interim.unmark()  # The trainer loads its best checkpoint from `output_dir` at the end.
            interim = None
        report_saved(saved, _NAME, metrics, interim is not None)
        if interim:
            delete_saved(saved)
            interim.unmark()
        self._clock.saved(self._began)

    def end_interim(self, args: TrainingArguments) -> _Interim | None:
        if self._interim is None:
            return None
        (interim, args.save_total_limit), self._interim = self._interim, None
        return interim

    def _no_save_came(self, args: TrainingArguments) -> None:
        """With `save_strategy="best"`, an evaluation calls off the step's save."""
        if interim := self.end_interim(args):
            interim.unmark()
