"""`train`: a Hugging Face `Trainer.train` that resumes by itself and saves on a preemption notice."""

import math
import time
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

from raywatch.frameworks import SAVE_EVERY_S, SaveClock, newest_checkpoint, report_saved

__all__ = ["train"]

_NAME = RayTrainReportCallback.CHECKPOINT_NAME


def train(trainer: Trainer, *, save_every_s: float = SAVE_EVERY_S, **keywords: Any) -> TrainOutput:
    """Use it in place of `trainer.train(...)`, inside the training function.

    It goes on from the run's newest checkpoint; `resume_from_checkpoint` counts only while the run has none. It reports
    each checkpoint that the trainer saves, and has it save every `save_every_s`, on a notice, and at the end.
    """
    if trainer.args.save_only_model:
        raise ValueError("With save_only_model=True the optimizer is not saved, so the run could not resume. Unset it.")
    saver = _Saver(SaveClock(save_every_s))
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
            trainer.remove_callback(saver)


class _NoStepsLeft(Exception):
    """The trainer looks at `max_steps` only after a step, so it would take one too many."""


class _Saver(TrainerCallback):
    def __init__(self, clock: SaveClock) -> None:
        self._clock = clock
        self._began = time.monotonic()
        self._interim = False

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step >= state.max_steps:
            raise _NoStepsLeft

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._interim = self._clock.due() and not control.should_save
        self._began = time.monotonic()
        control.should_save = control.should_save or self._interim

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._interim, self._began = False, time.monotonic()
        if control.should_training_stop and args.save_strategy == "no":
            control.should_save = True

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        metrics = {name: value for entry in state.log_history for name, value in entry.items()}
        metrics.update(epoch=state.epoch, step=state.global_step)
        saved = Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        report_saved(saved, _NAME, metrics, self._interim)
        self._clock.saved(self._began)
