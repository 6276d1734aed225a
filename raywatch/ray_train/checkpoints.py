"""Chooses which of the checkpoints that the user reported a run resumes from."""

import contextlib
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from raywatch import files
from raywatch.checkpoint.reported import find_damage, nan_loss, record_sizes, recorded_nan_loss
from raywatch.supervisor.announcer import Announcer


@dataclass(frozen=True)
class ReportedStart:
    """What `get_checkpoint` gives an attempt."""

    step: int = 0
    path: str | None = None
    refusal: str | None = None
    """The error to raise, if the run has checkpoints and can use none."""


class ReportedCheckpoints:
    def __init__(self, storage_context: Any, announcer: Announcer, pass_over_nan: bool) -> None:
        self._storage, self._announcer, self._pass_over_nan = storage_context, announcer, pass_over_nan
        self._filesystem = files.with_short_retries(storage_context.storage_filesystem)
        self._path = storage_context.experiment_fs_path
        self._index = storage_context.checkpoint_manager_snapshot_path
        self._backup = f"{self._path}/raywatch/reported/index.json"
        self._writer = ThreadPoolExecutor(1, "raywatch-reported")
        self._steps: dict[str, int] = {}
        self._lost: list[str] = []
        self.unloadable: set[str | None] = set()

    @contextlib.contextmanager
    def mended_index(self) -> Iterator[None]:
        """Ray reads its list of checkpoints in here. It refuses one that was cut short, or names one that is gone."""
        try:
            stored = index = self._read_index(self._index)
        except FileNotFoundError:
            yield
            return
        if index is None:
            self._announcer.warn("index", f"{self._index} is damaged, so raywatch's copy of it is used")
            with contextlib.suppress(FileNotFoundError):
                index = self._read_index(self._backup)
        if index is None:
            self._lost = [f"their list, {self._index}, is damaged"]
        else:
            names = {result["checkpoint_dir_name"] for result in index["checkpoint_results"]}
            # `TrackedResults` lists a tracked run's own checkpoints, but never beside reported ones.
            names = {name for name in names if not name.startswith("raywatch/")}
            gone = {name for name in names if not files.sizes(self._filesystem, f"{self._path}/{name}")}
            self._lost = [f"{self._path}/{name} is missing" for name in sorted(gone)]
            if gone:
                self._announcer.warn("gone", f"reported checkpoints are missing: {', '.join(sorted(gone))}")
            if names - gone:
                if gone or stored is None:
                    files.write(self._filesystem, self._index, json.dumps(_without(index, gone)).encode())
                yield
                return
        # Put back afterwards, or the next launch would take the run for a new one.
        files.move(self._filesystem, self._index, f"{self._index}.aside")
        try:
            yield
        finally:
            files.move(self._filesystem, f"{self._index}.aside", self._index)

    def record(self, manager: Any, report: Any, step: int) -> None:
        path, kept = report.checkpoint.path, {result.checkpoint.path for result in manager.best_checkpoint_results}
        self._steps = {each: at for each, at in {**self._steps, path: step}.items() if each in kept}
        self.unloadable.discard(path)
        self._writer.submit(self._write, path, nan_loss(report.metrics), manager._save_state())

    def choose(self, manager: Any) -> ReportedStart:
        """Blocks. Makes the newest checkpoint that is fit to resume from the manager's latest. Deletes nothing."""
        self.flush()
        order = manager._checkpoint_to_report_index
        results = sorted(manager._checkpoint_results, key=lambda each: order[each.checkpoint], reverse=True)
        flaws: list[str | None] = []
        chosen = None
        for result in results:
            path = result.checkpoint.path
            damage = find_damage(self._filesystem, self._path, path)
            if damage := damage or ("loading it failed" if path in self.unloadable else None):
                flaws.append(f"{path} is damaged ({damage})")
                continue
            loss = recorded_nan_loss(self._filesystem, self._path, path)
            flaws.append(loss and f"{path} was reported with a NaN {loss}")
            if chosen is None or not loss:
                chosen = len(flaws) - 1
            if not loss or not self._pass_over_nan:
                break
        if chosen is None:
            return ReportedStart(refusal=self._refusal([*filter(None, flaws), *self._lost]))
        for result, flaw in zip(results[:chosen], flaws, strict=False):
            self._announcer.warn(f"damaged {result.checkpoint.path}", f"the checkpoint {flaw}, and is passed over")
            manager._checkpoint_results.remove(result)  # What Ray no longer lists, it never deletes.
            manager._pending_training_results.pop(result.checkpoint, None)
        manager._latest_checkpoint_result, path = results[chosen], results[chosen].checkpoint.path
        if flaw := flaws[chosen]:
            self._announcer.warn(f"nan {path}", f"the checkpoint {flaw}, and the run resumes from it all the same")
        return ReportedStart(self._steps.get(path, 0), path)

    def _refusal(self, flaws: list[str]) -> str | None:
        if not flaws:
            return None
        return (
            f"The run has reported checkpoints, and can use none: {'; '.join(flaws)}. "
            f"Restore one, or start from scratch by giving the run another name or deleting {self._index}."
        )

    def flush(self, timeout_s: float = 30.0) -> None:
        with contextlib.suppress(Exception):
            self._writer.submit(int).result(timeout_s)

    def _write(self, checkpoint_path: str, loss: str | None, index: str) -> None:
        try:
            record_sizes(self._filesystem, self._path, checkpoint_path, loss)
            files.write(self._filesystem, self._backup, index.encode())
        except Exception as error:
            self._announcer.warn(
                "sizes", f"reported checkpoints cannot be checked for damage ({error}); training goes on"
            )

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
