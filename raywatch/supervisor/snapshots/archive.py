"""The controller's view of the checkpoints: it alone commits, chooses and deletes them."""

import contextlib
import logging
import pickle
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from raywatch import files
from raywatch.checkpoint.folders import Damaged, Manifest, Store
from raywatch.checkpoint.retention import choose_kept
from raywatch.checkpoint.snapshot import Own, Snapshot, Written
from raywatch.checkpoint.storage import Storage
from raywatch.diagnose.causes import Cause
from raywatch.messages.link import KnownFault

logger = logging.getLogger(__name__)

FLUSH_TIMEOUT_S = 600.0


def room_for_state() -> int:
    """The most state that this node should hold. It is in memory up to three times while it is handed on."""
    return available_memory() // 4


def available_memory() -> int:
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # psutil does not see a container's limit
        available = min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()) // 2)
    return available


class Archive:
    def __init__(self, storage: Storage, config: dict[str, str], emit: Callable[..., None]) -> None:
        self.storage, self.config, self._emit = storage, config, emit
        self.store = Store(storage)
        self.newest: Manifest | None = None
        """The newest checkpoint that the run could resume from, as far as is known without asking storage."""
        self.last_write_s: float | None = None
        self.kept: list[Manifest] = []
        """The checkpoints that retention has left, the best or else the newest last."""
        self.failure: str | None = None
        """Why the latest write failed, until one succeeds."""
        self.waiting: set[str] = set()
        """Folders that lack only their manifest, and wait their turn for it."""
        self._damage: dict[str, str] = {}
        self._abandoned: set[str] = set()
        """Last checkpoints of attempts in which another rank did not finish."""
        self.final: Manifest | None = None
        """Rank 0's last checkpoint. Until every rank has finished too, nothing may resume from it."""
        self._finished_with: str | None = None
        self.serial = 0
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._idle = threading.Condition()
        self._open_jobs = 0

    def later(self, job: Callable[[], None]) -> None:
        """Jobs run one at a time, in order."""
        with self._idle:
            self._jobs.put(job)
            self._open_jobs += 1
            if self._open_jobs == 1:
                threading.Thread(target=self._work, name="raywatch-archive", daemon=True).start()

    def flush(self, timeout_s: float) -> bool:
        with self._idle:
            return self._idle.wait_for(lambda: not self._open_jobs, timeout_s)

    def _work(self) -> None:
        while True:
            try:
                self._jobs.get()()
            except Exception as error:
                logger.debug("A checkpoint failed", exc_info=True)
                message = f"writing a checkpoint to {self.storage.path} failed ({error}). The earlier ones are kept"
                self.failure = message
                self._emit("warning", key="checkpoint_write", message=message)
            with self._idle:
                self._open_jobs -= 1
                if not self._open_jobs:
                    self._idle.notify_all()
                    return

    def commit(self, written: Written, ranks: dict[int, Own]) -> None:
        began = time.monotonic()
        self.serial += 1
        manifest = self.store.commit(written, ranks, self.config, self.serial)
        if written.position.final:
            self.final = manifest
        else:
            self.newest = manifest
        self.last_write_s, self.failure = written.write_s + time.monotonic() - began, None
        self._emit(
            "checkpoint",
            step=written.position.step,
            epoch=written.position.epoch,
            path=self.store.path(written.name),
            bytes=manifest.size,
            write_s=self.last_write_s,
        )

    def abandon_final(self) -> None:
        if self.final is not None:
            self._abandoned.add(self.final.name)
            self.final = None

    def prune(self, attempt: str) -> None:
        """Deletes only whole checkpoints that this run wrote and has since replaced."""
        if self.final is not None:
            return
        try:
            ours = [each for each in self.store.manifests(lambda *_: None) if each.is_ours]
            self._retain(ours)
            newest = max((each.serial for each in self.kept), default=0)
            spared = self._damage.keys() | {each.name for each in self.kept}
            replaced = [each for each in ours if each.name not in spared and each.serial < newest]
            self.store.prune(replaced, in_use=lambda name: f"-{attempt}-" in name or name in self.waiting)
        except OSError as error:
            self._emit("warning", key="prune", message=f"old checkpoints could not be deleted ({error})")

    def _retain(self, manifests: list[Manifest]) -> None:
        usable = [each for each in manifests if each.is_ours and each.name not in {*self._damage, *self._abandoned}]
        self.kept = choose_kept(usable, self.storage.keep, self.storage.score)

    def choose(self, room: int) -> tuple[Manifest, Snapshot | None] | None:
        """The newest checkpoint that passes its manifest, loaded if it fits in `room`.

        None for a run that has no checkpoint. Raises KnownFault if it has some, and none can be used.
        """
        manifests = self.store.manifests(self._damaged)
        self.serial = max([self.serial, *(manifest.serial for manifest in manifests)])
        chosen = self._first_whole(manifests, room)
        self._retain(manifests)
        for name, step in self.store.without_manifest().items():
            if chosen is None or step > chosen[0].position.step:
                self._damaged(name, "manifest.json is missing")
        present = {name: why for name, why in self._damage.items() if chosen is None and self._has_files(name)}
        if present:
            found = "; ".join(f"{name}: {why}" for name, why in sorted(present.items(), reverse=True)[:3])
            raise KnownFault(
                f"This run has checkpoints in {self.store.path('')}, but none can be used ({found}). Nothing was "
                f"deleted. Put the files back, or start from step 0 with another RunConfig(name=...)",
                Cause.STORAGE,
            )
        return chosen

    def _first_whole(self, manifests: list[Manifest], room: int) -> tuple[Manifest, Snapshot | None] | None:
        # A last checkpoint that no result names is from a run that ended before all its ranks had returned.
        for manifest in sorted(manifests, key=lambda each: each.position.final and each.name != self._finished_with):
            if manifest.name in self._damage or manifest.name in self._abandoned or manifest == self.final:
                continue
            try:
                if manifest.size <= room:
                    return manifest, self.store.load(manifest)
                self.store.verify(manifest)
                return manifest, None
            except Damaged as damage:
                self._damaged(manifest.name, str(damage))
        return None

    def _has_files(self, name: str) -> bool:
        return bool(files.sizes(self.storage.filesystem, self.store.path(name)))

    def _damaged(self, name: str, damage: str) -> None:
        if name not in self._damage:
            self._damage[name] = damage
            self._emit("warning", key=f"damaged:{name}", message=f"skipping {self.store.path(name)}: {damage}")

    def write_result(self, metrics: Any, return_value: Any) -> None:
        parts: dict[str, Any] = {"format": 1, "checkpoint": self.newest and self.newest.name}
        for name, value in (("metrics", metrics), ("return_value", return_value)):
            try:
                parts[name] = pickle.dumps(value, protocol=4)
            except Exception as error:
                message = f"the run's {name} cannot be pickled ({error}), so a repeated fit() will return None for it"
                self._emit("warning", key=f"result:{name}", message=message)
        files.write(self.storage.filesystem, self._result_path, pickle.dumps(parts, protocol=4))

    def read_result(self) -> tuple[Any, Any] | None:
        try:
            parts = pickle.loads(files.read(self.storage.filesystem, self._result_path))
            self._finished_with = parts["checkpoint"]
        except FileNotFoundError:
            return None
        except OSError:
            raise
        except Exception as error:
            self._emit("warning", key="result", message=f"cannot read {self._result_path} ({error})")
            return None
        values = {}
        for name in parts.keys() & {"metrics", "return_value"}:
            try:
                values[name] = pickle.loads(parts[name])
            except Exception as error:
                self._emit("warning", key=f"result:{name}", message=f"cannot unpickle the stored {name} ({error})")
        return values.get("metrics"), values.get("return_value")

    @property
    def _result_path(self) -> str:
        return f"{self.storage.path.rstrip('/')}/raywatch/result.pkl"
