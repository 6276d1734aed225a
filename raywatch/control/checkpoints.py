"""Keeps a damaged checkpoint that the user reported from ending the run."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from raywatch import files
from raywatch.recover.news import News
from raywatch.state.reported import find_damage, record_sizes


class ReportedCheckpoints:
    def __init__(self, storage_context: Any, news: News) -> None:
        self._storage, self._news = storage_context, news
        self._filesystem, self._path = storage_context.storage_filesystem, storage_context.experiment_fs_path
        self._backup = f"{self._path}/raywatch/reported/index.json"
        self._writer = ThreadPoolExecutor(1, "raywatch-reported")
        self._steps: dict[str, int] = {}

    def mend_index(self) -> None:
        """Ray refuses to start if its list of checkpoints was cut short, or names one that is gone."""
        path = self._storage.checkpoint_manager_snapshot_path
        try:
            stored = self._read_index(path)
        except FileNotFoundError:
            return
        index = stored
        if index is None:
            self._news.warn("index", f"{path} is damaged, so raywatch's copy of it is used")
            with contextlib.suppress(FileNotFoundError):
                index = self._read_index(self._backup)
        if index is None:
            self._filesystem.move(path, f"{path}.damaged")
            return
        gone = {
            name
            for name in (result["checkpoint_dir_name"] for result in index["checkpoint_results"])
            if not files.sizes(self._filesystem, f"{self._path}/{name}")
        }
        if gone:
            self._news.warn("gone", f"reported checkpoints are missing, and are passed over: {', '.join(sorted(gone))}")
        if gone or stored is None:
            files.write(self._filesystem, path, json.dumps(_without(index, gone)).encode())

    def record(self, manager: Any, checkpoint: Any, step: int) -> None:
        kept = {result.checkpoint.path for result in manager.best_checkpoint_results}
        self._steps = {path: at for path, at in {**self._steps, checkpoint.path: step}.items() if path in kept}
        self._writer.submit(self._write, checkpoint.path, manager._save_state())

    def pass_over_damaged(self, manager: Any, unreadable: bool) -> int:
        """Blocks. Returns the step of the checkpoint to resume from. `unreadable`: the newest failed to load."""
        self.flush()
        while result := manager.latest_checkpoint_result:
            path = result.checkpoint.path
            damage = "loading it failed" if unreadable else find_damage(self._filesystem, self._path, path)
            if damage is None:
                return self._steps.get(path, 0)
            self._news.warn(f"damaged {path}", f"the checkpoint {path} is damaged ({damage}), and is passed over")
            unreadable = False
            manager._checkpoint_results.remove(result)
            manager._pending_training_results.pop(result.checkpoint, None)
            order = manager._checkpoint_to_report_index
            newest = max(manager._checkpoint_results, key=lambda each: order[each.checkpoint], default=None)
            manager._latest_checkpoint_result = newest
        return 0

    def flush(self, timeout_s: float = 30.0) -> None:
        with contextlib.suppress(Exception):
            self._writer.submit(int).result(timeout_s)

    def _write(self, checkpoint_path: str, index: str) -> None:
        try:
            record_sizes(self._filesystem, self._path, checkpoint_path)
            files.write(self._filesystem, self._backup, index.encode())
        except Exception as error:
            self._news.warn("sizes", f"reported checkpoints cannot be checked for damage ({error}); training goes on")

    def _read_index(self, path: str) -> dict[str, Any] | None:
        try:
            return json.loads(bytes(files.read(self._filesystem, path)))
        except ValueError:
            return None


def _without(index: dict[str, Any], gone: set[str]) -> dict[str, Any]:
    index = dict(index)
    pairs = (
        ("checkpoint_results", "checkpoint_report_indices"),
        ("pending_training_results", "pending_validation_specs"),
    )
    for results, extras in pairs:
        kept = [
            pair
            for pair in zip(index[results], index[extras], strict=True)
            if pair[0]["checkpoint_dir_name"] not in gone
        ]
        index[results], index[extras] = [result for result, _ in kept], [extra for _, extra in kept]
    order = zip(index["checkpoint_report_indices"], index["checkpoint_results"], strict=True)
    index["latest_checkpoint_result"] = max(order, key=lambda pair: pair[0], default=(0, None))[1]
    return index
