"""Runs Lightning's epochs and batches as the loops of a tracked run."""

from collections.abc import Generator
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint

from raywatch.diagnose.phases import Phase
from raywatch.frameworks import resumed_position, start_from
from raywatch.lightning.best import BestModels
from raywatch.lightning.loaders import LoaderSource, every_rank_reads_the_same
from raywatch.lightning.progress import progress_in_checkpoint, set_epoch, set_progress
from raywatch.lightning.refusals import refuse_inexact
from raywatch.lightning.state import TrainerState
from raywatch.messages.snapshots import Say
from raywatch.worker.attachment import current_attachment
from raywatch.worker.data.order import is_indexed
from raywatch.worker.objects.pickles import Dump
from raywatch.worker.track import track

_ENDLESS = 1 << 40
_SAME_BATCH = (
    "every rank got the same first batch. Lightning deals only a map-style DataLoader among the ranks, so have other "
    "data pick its share by trainer.global_rank, or use ray.train.get_dataset_shard"
)


class Tracker(pl.Callback):
    """The first of the trainer's callbacks. A boundary lies where Lightning asks for a batch, after any validation."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer, attachment = trainer, current_attachment()
        self._link = attachment.link if attachment else None
        self._source: LoaderSource | None = None
        self._best: BestModels | None = None
        self._loaded: dict[str, Any] | None = None
        """The progress in a Lightning checkpoint that the fit starts from, until the first batch."""
        self._epochs: Any = None
        self._batches: Any = None
        self._phase = Phase.STEP

    def setup(self, trainer: pl.Trainer, *_: Any, **__: Any) -> None:
        refuse_inexact(trainer)
        savers = (each for each in trainer.callbacks if isinstance(each, ModelCheckpoint))
        self._default_folders = [each for each in savers if each.dirpath is None]
        self._own_source, self._source = trainer.fit_loop._data_source, LoaderSource(trainer)
        trainer.fit_loop._data_source = self._source
        if resumed_position() is not None:
            trainer.num_sanity_val_steps = 0  # as when Lightning resumes

    def take_progress(self, checkpoint: dict[str, Any]) -> None:
        """Takes the loops' progress out of a checkpoint that Lightning is loading."""
        if loops := checkpoint.pop("loops", None):
            self._loaded = progress_in_checkpoint(self._trainer, loops["fit_loop"])
            set_epoch(self._trainer, self._loaded["epoch"])
            set_progress(self._trainer, self._loaded)
            self._trainer.num_sanity_val_steps = 0

    def on_train_start(self, trainer: pl.Trainer, *_: Any) -> None:
        assert self._source is not None
        if resumed_position() is None and (trainer.global_step or trainer.current_epoch):
            start_from(trainer.global_step, trainer.current_epoch)
        self._own = own = TrainerState(trainer, self._source, self._default_folders)
        self._state = track(**own.objects())
        self._loops = self._state._loops
        self._loops.look_ahead()
        if own.restored_epoch is not None:
            set_epoch(trainer, own.restored_epoch)
            self._source.make_again()
        self._best = BestModels(trainer, self._link) if self._link else None
        # Lightning decides when the fit ends. The count only tells whether a finished run has been given more to do.
        epochs = trainer.max_epochs if trainer.max_epochs >= 0 else _ENDLESS
        self._epochs = iter(self._state.epochs(epochs + (trainer.max_steps if trainer.max_steps >= 0 else _ENDLESS)))

    def on_train_epoch_start(self, trainer: pl.Trainer, *_: Any) -> None:
        if not self._own.started:
            self._own.started = True
            _require_picklable(self._own)
        if self._best:
            self._best.store_new()
        next(self._epochs)
        trainer.fit_loop._data_fetcher = _Fetcher(self)
        self._expected = trainer.num_training_batches, trainer.val_check_batch

    def next_batch(self) -> tuple[Any, bool]:
        """Returns a batch, and whether it is the epoch's last."""
        if self._best:
            self._best.store_new()
        batch = self._first_batch() if self._batches is None else next(self._batches)
        trainer, last = self._trainer, self._loops.last
        count = trainer.fit_loop.epoch_loop.batch_progress.current.ready + 1
        self._resize_epoch(count, last)
        if trainer.global_step + 1 == trainer.max_steps or self._validation_follows(count):
            self._loops.edge()  # Long code follows this update, and no boundary.
        return batch, last

    def _first_batch(self) -> Any:
        trainer, state = self._trainer, self._state
        data, length = trainer.fit_loop._combined_loader.data(), trainer.num_training_batches
        # After a resize, the rest of a map-style loader's epoch may well take more batches than its length.
        unlimited = length == float("inf") or (is_indexed(data) and length == len(data))
        if self._loaded is not None:
            set_progress(trainer, self._loaded)  # Lightning has reset the epoch's counts.
        self._loaded, from_the_top = None, not self._loops.at.batch
        self._batches = batches = iter(state.batches(data, limit=None if unlimited else length))
        batch = next(batches)
        # One of Lightning's own checkpoints has a count of batches, and no position in the data.
        done = trainer.fit_loop.epoch_loop.batch_progress.current.ready if from_the_top else 0
        while state.batch < done and not self._loops.last:
            batch = next(batches)
        same = not trainer.global_step and every_rank_reads_the_same(trainer, data, batch)
        if same and self._link and trainer.is_global_zero:
            self._link.send(Say(_SAME_BATCH, "same_batch"))
        return batch

    def _resize_epoch(self, count: int, last: bool) -> None:
        """With another worker count an epoch ends after another number of batches, and still in its validation."""
        trainer, (batches, interval) = self._trainer, self._expected
        end = count if last else max(batches, count + 1)
        if batches not in (end, float("inf")):
            trainer.fit_loop.max_batches = end
            at_end = interval and trainer.check_val_every_n_epoch is not None and batches % interval == 0
            if at_end and (last or interval == batches):
                trainer.val_check_batch = end

    def _validation_follows(self, count: int) -> bool:
        trainer = self._trainer
        if not trainer.val_check_batch or not trainer.enable_validation:
            return False
        if (every := trainer.check_val_every_n_epoch) is None:
            return (trainer.fit_loop.epoch_loop.batch_progress.total.ready + 1) % trainer.val_check_batch == 0
        return (trainer.current_epoch + 1) % every == 0 and count % trainer.val_check_batch == 0

    def on_train_batch_end(self, *_: Any) -> None:
        if self._loops.last and self._batches is not None:
            next(self._batches, None)  # Lightning asks no further.

    def on_validation_start(self, *_: Any) -> None:
        if self._link and self._batches is not None:
            self._phase = self._link.progress.enter(Phase.BETWEEN_EPOCHS)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        if self._link and self._batches is not None:
            self._link.progress.advance(self._state.step, self._state.epoch)

    def on_validation_end(self, *_: Any) -> None:
        if self._link and self._batches is not None:
            self._link.progress.enter(self._phase)

    def on_train_epoch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        batches, self._batches = self._batches, None
        self._leave(batches)
        if trainer.num_training_batches != self._expected[0]:
            trainer.fit_loop.max_batches, trainer.val_check_batch = self._expected

    def on_train_end(self, *_: Any) -> None:
        self._leave(self._epochs)
        if self._best:
            self._best.store_new()
            self._best.fetch_missing()

    def _leave(self, loop: Generator | None) -> None:
        if loop is not None:
            self._loops.leave(loop)

    def close(self) -> None:
        """Call it when the fit has returned or raised."""
        for loop in filter(None, (self._batches, self._epochs)):
            loop.close()
        if self._source is not None:
            self._trainer.fit_loop._data_source = self._own_source


class _Fetcher:
    """Stands in for the fit loop's fetcher, which reads ahead and counts from the epoch's first batch."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self.done, self.fetched = tracker, False, 0

    def __iter__(self) -> "_Fetcher":
        return self

    def __next__(self) -> tuple[Any, int, int]:
        batch, self.done = self._tracker.next_batch()
        return batch, 0, 0

    def teardown(self) -> None:
        pass


def _require_picklable(own: TrainerState) -> None:
    state = own.state_dict()
    for name, value in {**state["owners"], **state["hooks"]}.items():
        try:
            Dump(value)
        except Exception as error:
            raise TypeError(
                f"raywatch.lightning.fit: the state of {name} cannot be pickled ({error}). "
                f"Keep to tensors, numbers, text and containers of them"
            ) from error
