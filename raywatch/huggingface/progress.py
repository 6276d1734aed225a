"""A Trainer's state, other than its model and optimizer, as one tracked object."""

import contextlib
import io
import pickle
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from transformers import Trainer

from raywatch.huggingface.callbacks import Callbacks

_STATE = "epoch", "global_step", "num_input_tokens_seen", "total_flos", "best_metric", "best_global_step"
_TRAINER = "_total_loss_scalar", "_globalstep_last_logged", "_metrics", "_total_train_tokens"
"""The last two are TRL's."""
_PACKED_ENTRIES = 128


@dataclass
class Notes:
    """What the helper itself must remember. The names are part of the checkpoint format."""

    first_step: int = 0
    """Where the run began: not 0 if it was from a checkpoint in Hugging Face's format."""
    steps_to_skip: int = 0
    """Of the data, to reach that checkpoint's place."""
    batch: int = 0
    """How many of the epoch's batches have been taken."""
    epoch_batches: int = 0
    global_batch_size: int = 0
    extra_steps: int | None = None
    """What changes of the global batch size have added to the run's number of steps. None before the first."""
    closing: bool = False
    """The epoch's data has ended, and the trainer has yet to end the epoch."""
    epoch_edges: int = 0
    """How often `closing` has changed. It tells apart the boundaries of one step."""
    stopped_early: bool = False
    grad_norm: float | None = None
    learning_rate: float | None = None
    saved_step: int | None = None
    best_step: int | None = None
    """That of the best checkpoint that was saved."""
    given_best: str | None = None
    """Its path, if it is from before this run."""
    has_best_weights: bool = False


class _Moment(NamedTuple):
    stamp: tuple[int, int]
    values: bytes
    history: tuple[bytes, ...]


class Progress:
    """Saves and restores the trainer's counters, log history, loss sums and callbacks.

    A step's boundary comes before its logging, evaluation and saving, so that a fault in those costs no step.

    What they change is added to the same boundary afterwards. It counts only if every rank got that far.
    """

    def __init__(self, trainer: Trainer, notes: Notes) -> None:
        self._trainer, self._notes = trainer, notes
        self.callbacks = Callbacks(trainer)
        self._distributed = dist.is_initialized() and dist.get_world_size() > 1
        self._sums: list[list[float]] | None = None
        """Every rank's loss and operations since the last log, as they were before the last update."""
        self._packed: list[bytes] = []
        self._tail, self._entries, self._alike_entries = b"", 0, 0
        self._boundary: _Moment | None = None
        self._agreed: _Moment | None = None
        self._kept_notes: dict[str, Any] = {}
        self._frozen: dict[str, Any] | None = None
        self._amending = False

    @contextlib.contextmanager
    def amending(self) -> Iterator[None]:
        """Within the block, `state_dict` gives the last boundary's state plus what has happened since."""
        self._amending = True
        try:
            yield
        finally:
            self._amending = False

    def freeze(self) -> None:
        """Fixes the state at the training's end, since the user may take the trainer apart before the last save."""
        self._frozen = self.state_dict()

    def keep_notes(self) -> None:
        """Keeps the notes as they are now when the state is restored once more, before the first batch."""
        self._kept_notes = dict(vars(self._notes))

    def share_sums(self) -> None:
        """Call it before each update. A rank that is lost would otherwise take its part of the logged loss with it.

        To read the loss after the update would also keep the host waiting until a GPU has made that.
        """
        trainer = self._trainer
        if not self._distributed:
            self._sums = [[trainer._tr_loss.item(), trainer.current_flos]]
            return
        mine = torch.full((2,), trainer.current_flos, dtype=torch.float64, device=trainer._tr_loss.device)
        mine[0] = trainer._tr_loss
        everyone = mine.new_empty(dist.get_world_size(), 2)
        dist.all_gather(list(everyone), mine)
        self._sums = everyone.tolist()

    def share_history(self) -> None:
        """Makes the new entries alike on all ranks. Each has timed its evaluation for itself."""
        history, start = self._trainer.state.log_history, max(self._alike_entries, self._entries)
        if self._distributed:
            dist.broadcast_object_list(new := [history[start:]])
            history[start:] = new[0]
        self._alike_entries = len(history)

    def state_dict(self) -> dict[str, Any]:
        if self._frozen is not None:
            return self._frozen
        stamp = self._trainer.state.global_step, self._notes.epoch_edges
        now = _Moment(stamp, _dump(self._values()), self._history())
        held = {"callbacks' weights": weights} if (weights := self.callbacks.weights()) else {}
        if self._amending and self._boundary is not None:
            return {"at_step_end": tuple(self._boundary), "afterwards": tuple(now), **held}
        self._boundary = now
        return {"at_step_end": tuple(now), "afterwards": None, **held}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the trainer. It is a collective, so every rank calls it."""
        self._agreed = moment = self._agreed or self._agree(state)
        *packed, tail = moment.history
        history = [entry for each in (*map(zlib.decompress, packed), tail) for entry in pickle.loads(each)]
        self._trainer.state.log_history[:] = history
        self._packed, self._tail, self._entries = packed, tail, len(history)
        self._restore(values := pickle.loads(moment.values))
        self.callbacks.restore(values["callbacks"], state.get("callbacks' weights", {}))
        vars(self._notes).update(self._kept_notes)

    def _agree(self, state: dict[str, Any]) -> _Moment:
        """Picks the state that all ranks go on from.

        A rank that was lost, or is new, may have been given older values. It takes another rank's.
        """
        both = [each and _Moment(*each) for each in (state["at_step_end"], state["afterwards"])]
        mine = [each.stamp if each else () for each in both]
        stamps = [mine] * (dist.get_world_size() if self._distributed else 1)
        if self._distributed:
            dist.all_gather_object(stamps, mine)
        newest = max(before for before, _ in stamps)
        which = all(after == newest for _, after in stamps)
        given, theirs = [both[which]], [each[which] for each in stamps]
        if any(each != newest for each in theirs):
            dist.broadcast_object_list(given, src=theirs.index(newest))
        return both[which] if mine[which] == newest else given[0]

    def _history(self) -> tuple[bytes, ...]:
        """The log history, pickled. It is saved at every step, so old entries are pickled once, and compressed."""
        history = self._trainer.state.log_history
        if len(history) != self._entries or not self._tail:
            del self._packed[len(history) // _PACKED_ENTRIES :]
            while (start := len(self._packed) * _PACKED_ENTRIES) + _PACKED_ENTRIES <= len(history):
                self._packed.append(zlib.compress(_dump(history[start : start + _PACKED_ENTRIES])))
            self._tail, self._entries = _dump(history[start:]), len(history)
        return *self._packed, self._tail

    def _values(self) -> dict[str, Any]:
        trainer, scaler = self._trainer, self._trainer.accelerator.scaler
        if self._sums is None:
            sums = [[trainer._tr_loss.item(), trainer.current_flos]]
        else:
            logged = trainer._globalstep_last_logged == trainer.state.global_step
            sums = [[0.0 if logged else loss, flos if trainer.current_flos else 0.0] for loss, flos in self._sums]
        return {
            "state": {name: getattr(trainer.state, name) for name in _STATE},
            "trainer": {name: getattr(trainer, name) for name in _TRAINER if hasattr(trainer, name)},
            "control": vars(trainer.control),
            "notes": vars(self._notes),
            "sums": sums,
            "callbacks": self.callbacks.attributes(),
            "scheduler": trainer.lr_scheduler.state_dict(),
            "rates": [group.get("lr") for group in trainer.optimizer.param_groups],  # an evaluation may lower them
            "scaler": scaler and scaler.state_dict(),
        }

    def _restore(self, values: dict[str, Any]) -> None:
        trainer, scaler = self._trainer, self._trainer.accelerator.scaler
        owners = {"state": trainer.state, "trainer": trainer, "control": trainer.control, "notes": self._notes}
        for key, owner in owners.items():
            for name, value in values[key].items():
                setattr(owner, name, value)
        trainer.lr_scheduler.load_state_dict(values["scheduler"])
        for group, rate in zip(trainer.optimizer.param_groups, values["rates"], strict=True):
            if isinstance(group.get("lr"), float):
                group["lr"] = rate
        if scaler and values["scaler"]:
            scaler.load_state_dict(values["scaler"])
        sums, ranks = values["sums"], dist.get_world_size() if self._distributed else 1
        if len(sums) != ranks:  # The trainer logs the mean of the losses, and the total of the operations.
            losses, operations = zip(*sums, strict=True)
            sums = [[sum(losses) / len(sums), sum(operations) / ranks]] * ranks
        loss, trainer.current_flos = sums[dist.get_rank() if self._distributed else 0]
        trainer._tr_loss.fill_(loss)
        self._sums = sums


def _dump(value: Any) -> bytes:
    """Pickles so that equal values give equal bytes on all ranks, whichever objects they share."""
    pickler = pickle.Pickler(file := io.BytesIO(), protocol=4)
    pickler.fast = True
    try:
        pickler.dump(value)
    except (ValueError, RecursionError):  # it refers to itself
        return pickle.dumps(value, protocol=4)
    return file.getvalue()
