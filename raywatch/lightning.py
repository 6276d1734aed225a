"""`fit`: a Lightning `Trainer.fit` that resumes by itself and saves on a preemption notice."""

import copy
import time
from typing import Any

try:
    import lightning.pytorch as pl
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "raywatch.lightning needs Lightning: install raywatch with its [lightning] extra"
    ) from error
from ray.train.collective import broadcast_from_rank_zero
from ray.train.lightning import RayTrainReportCallback

from raywatch.frameworks import (
    SAVE_EVERY_S,
    SaveClock,
    newest_checkpoint,
    report_saved,
    require_one_trainer,
    scratch_folder,
    scratch_path,
)

__all__ = ["fit"]

_NAME = RayTrainReportCallback.CHECKPOINT_NAME


def fit(
    trainer: pl.Trainer, model: pl.LightningModule, *arguments: Any, save_every_s: float = SAVE_EVERY_S, **keywords: Any
) -> None:
    """Use it in place of `trainer.fit(model, ...)`, inside the training function.

    It goes on from the run's newest checkpoint; a `ckpt_path` counts only while the run has none. It reports a
    checkpoint after each epoch, every `save_every_s`, and on a notice.
    """
    rays_reports_epochs = any(isinstance(callback, RayTrainReportCallback) for callback in trainer.callbacks)
    ours = [_DataPosition(), _Saver(SaveClock(save_every_s), after_epochs=not rays_reports_epochs)]
    require_one_trainer(trainer)
    with newest_checkpoint(_NAME) as path:
        if path:
            # The run wrote the file itself, and its hyperparameters may be of any class.
            keywords = {"weights_only": False, **keywords, "ckpt_path": path}
        trainer.callbacks.extend(ours)
        try:
            trainer.fit(model, *arguments, **keywords)
        finally:
            trainer.callbacks[:] = [callback for callback in trainer.callbacks if callback not in ours]


class _DataPosition(pl.Callback):
    """Lightning reopens its loaders before it tells their samplers the epoch, so they would shuffle as in epoch 0."""

    def __init__(self) -> None:
        self._loader_states: list[Any] = []

    def on_save_checkpoint(self, trainer: pl.Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        # A stateful loader would be restored with nothing left in it, and the next epoch would be empty.
        if trainer.is_last_batch and "loops" in checkpoint:
            checkpoint["loops"]["fit_loop"]["state_dict"].pop("combined_loader", None)

    def on_load_checkpoint(self, trainer: pl.Trainer, _: Any, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
        self._loader_states = copy.deepcopy(saved.get("combined_loader", []))

    def on_train_start(self, trainer: pl.Trainer, *_: Any) -> None:
        loaders = trainer.fit_loop._combined_loader.flattened
        batchers = [getattr(loader, "batch_sampler", None) for loader in loaders]
        samplers: list[Any] = [getattr(each, "sampler", None) for each in (*loaders, *batchers)]
        samplers = [sampler for sampler in samplers if hasattr(sampler, "set_epoch")]
        if not samplers or trainer.current_epoch == 0:
            return
        for sampler in samplers:
            sampler.set_epoch(trainer.current_epoch)
        stateful = (loader for loader in loaders if hasattr(loader, "load_state_dict"))
        for loader, state in zip(stateful, self._loader_states, strict=False):
            loader.load_state_dict(state)
        iter(trainer.fit_loop._data_fetcher)


class _Saver(pl.callbacks.Checkpoint):
    """As a `Checkpoint` it runs last, when the module and the other callbacks have had their say."""

    def __init__(self, clock: SaveClock, after_epochs: bool) -> None:
        self._clock, self._after_epochs = clock, after_epochs
        self._step = 0

    def on_train_start(self, trainer: pl.Trainer, *_: Any) -> None:
        self._step = trainer.global_step

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        updated, self._step = trainer.global_step > self._step, trainer.global_step
        # A checkpoint holds no accumulated gradients, and one after the last batch would skip the epoch's validation.
        if updated and not trainer.is_last_batch and self._clock.due():
            self._save(trainer, interim=True)

    def on_train_epoch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if self._after_epochs:
            self._save(trainer, interim=False)

    def _save(self, trainer: pl.Trainer, interim: bool) -> None:
        began = time.monotonic()
        metrics = {name: value.item() for name, value in trainer.callback_metrics.items()}
        metrics.update(epoch=trainer.current_epoch, step=trainer.global_step)
        # Sharded strategies have every rank write to the path that rank 0 names.
        with scratch_folder(broadcast_from_rank_zero(scratch_path())) as folder:
            trainer.save_checkpoint(folder / _NAME, weights_only=False)
            report_saved(folder / _NAME, _NAME, metrics, interim)
        self._clock.saved(began)
