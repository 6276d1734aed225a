"""Which reported checkpoints are kept, where that differs from Ray's rules."""

import copy
from typing import Any

from ray.train import Checkpoint
from ray.train.v2._internal.execution.checkpoint.checkpoint_manager import CheckpointManager
from ray.train.v2._internal.execution.storage import StorageContext, delete_fs_path

from raywatch.checkpoint.reported import nan_loss
from raywatch.ray_train.tune import INTERIM

BEST_STEP = "best_checkpoint_step"
"""The metric by which a framework helper names the checkpoint that it will load at the end."""

_SUFFIX = "_raywatch_interim"


def interim_folder_name() -> str:
    return StorageContext.make_default_checkpoint_dir_name() + _SUFFIX


def _is_interim(checkpoint: Checkpoint) -> bool:
    return checkpoint.path.endswith(_SUFFIX)


class RetainingManager(CheckpointManager):
    """Ray's manager, which spares the last checkpoint with a sound loss.

    Of the interim ones, which the framework helpers save by the clock or on a notice, it keeps only the newest. That
    one ranks last and does not count towards `num_to_keep`.
    """

    _checkpoint_results: list[Any]
    _ranked: tuple[Any, ...] = ()
    _aside: tuple[Any, ...] = ()
    """Hidden from Ray while it applies `num_to_keep`."""
    _last_sound: Checkpoint | None = None
    """The newest checkpoint, unless that one's loss is NaN: a run may have to go back to before that."""

    @classmethod
    def adopt(cls, manager: CheckpointManager) -> None:
        """Ray's controller makes its own manager and hands it round at once, so its class is changed afterwards."""
        manager.__class__ = cls

    def register_checkpoint(self, training_report: Any) -> None:
        if not nan_loss(training_report.metrics):
            self._last_sound = training_report.checkpoint
        elif self._last_sound is None and (latest := self.latest_checkpoint_result):
            self._last_sound = latest.checkpoint
        if _is_interim(training_report.checkpoint):
            # Its scores are from an evaluation of earlier weights, and `get_best_checkpoint` would take them for its.
            metrics, training_report = training_report.metrics, copy.copy(training_report)
            training_report.metrics = {name: metrics[name] for name in (INTERIM, "epoch", "step") if name in metrics}
        super().register_checkpoint(training_report)

    def _get_checkpoint_score(self, checkpoint: Any) -> Any:
        if _is_interim(checkpoint.checkpoint):
            return False, float("-inf")
        return super()._get_checkpoint_score(checkpoint)

    def _save_state_and_delete_old_checkpoints(self) -> None:
        latest = self.latest_checkpoint_result
        interim = [each for each in self._checkpoint_results if _is_interim(each.checkpoint)]
        others = [each for each in self._checkpoint_results if each not in interim]
        self._ranked = (*interim, *others)
        best = self._named_best()
        self._aside = tuple(
            each
            for each in self._ranked
            if (each in interim if each is latest else each is best or each.checkpoint is self._last_sound)
        )
        self._checkpoint_results = [each for each in others if each not in self._aside]
        replaced = [each.checkpoint for each in interim if each not in self._aside]
        super()._save_state_and_delete_old_checkpoints()
        for checkpoint in replaced:
            del self._checkpoint_to_report_index[checkpoint]
            delete_fs_path(checkpoint.filesystem, checkpoint.path)

    def _named_best(self) -> Any:
        latest = self.latest_checkpoint_result
        if latest is None or (step := latest.metrics.get(BEST_STEP)) is None:
            return None
        named = (each for each in self._checkpoint_results if each.metrics.get("step") == step)
        return max(named, key=lambda each: self._checkpoint_to_report_index[each.checkpoint], default=None)

    def _write_state_to_storage(self) -> None:
        """Ray calls this when it has applied `num_to_keep`, and before it deletes anything."""
        if self._aside:
            kept, self._aside = {*self._checkpoint_results, *self._aside}, ()
            self._checkpoint_results = [each for each in self._ranked if each in kept]
        super()._write_state_to_storage()
