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
from raywatch.state.link import Storage
from raywatch.state.messages import Written
from raywatch.state.snapshot import Own, Snapshot
from raywatch.state.store import Damaged, Manifest, Store

logger = logging.getLogger(__name__)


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
        self._storage, self._config, self._emit = storage, config, emit
        self.store = Store(storage)
        self.newest: Manifest | None = None
        """The newest checkpoint that the run could resume from, as far as is known without asking storage."""
        self.last_write_s: float | None = None
        self.unfit: set[str] = set()
        """Checkpoints that are damaged, or that the run has fallen back from."""
        self.final: Manifest | None = None
        """Rank 0's last checkpoint. Until every rank has finished too, nothing may resume from it."""
        self._finished_with: str | None = None
        self._serial = 0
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
                message = f"writing a checkpoint to {self._storage.path} failed ({error}). The earlier ones are kept"
                self._emit("warning", key="checkpoint_write", message=message)
            with self._idle:
                self._open_jobs -= 1
                if not self._open_jobs:
                    self._idle.notify_all()
                    return

    def commit(self, written: Written, ranks: dict[int, Own]) -> None:
        began = time.monotonic()
        self._serial += 1
        manifest = self.store.commit(written, ranks, self._config, self._serial)
        if written.position.final:
            self.final = manifest
        else:
            self.newest = manifest
        self.last_write_s = written.write_s + time.monotonic() - began
        self._emit(
            "checkpoint",
            step=written.position.step,
            epoch=written.position.epoch,
            path=self.store.path(written.name),
            bytes=manifest.size,
            write_s=self.last_write_s,
        )

    def prune(self, attempt: str) -> None:
        try:
            if self.final is None:
                self.store.prune(attempt, set(self.unfit))
        except OSError:
            logger.debug("Could not delete old checkpoints", exc_info=True)

    def choose(self, room: int) -> tuple[Manifest, Snapshot | None] | None:
        """The newest checkpoint that passes its manifest, loaded if it fits in `room`."""
        manifests = self.store.manifests(self._damaged)
        self._serial = max([self._serial, *(manifest.serial for manifest in manifests)])
        # A last checkpoint that no result names is from a run that ended before all its ranks had returned.
        for manifest in sorted(manifests, key=lambda each: each.position.final and each.name != self._finished_with):
            if manifest.name in self.unfit:
                continue
            try:
                if manifest.size <= room:
                    return manifest, self.store.load(manifest)
                self.store.verify(manifest)
                return manifest, None
            except Damaged as damage:
                self._damaged(manifest.name, str(damage))
        return None

    def _damaged(self, name: str, damage: str) -> None:
        if name not in self.unfit:
            self.unfit.add(name)
            self._emit("warning", key=f"damaged:{name}", message=f"skipping {self.store.path(name)}: {damage}")

    def write_result(self, metrics: Any, return_value: Any) -> None:
        parts: dict[str, Any] = {"format": 1, "checkpoint": self.newest and self.newest.name}
        for name, value in (("metrics", metrics), ("return_value", return_value)):
            try:
                parts[name] = pickle.dumps(value, protocol=4)
            except Exception as error:
                message = f"the run's {name} cannot be pickled ({error}), so a repeated fit() will return None for it"
                self._emit("warning", key=f"result:{name}", message=message)
        files.write(self._storage.filesystem, self._result_path, pickle.dumps(parts, protocol=4))

    def read_result(self) -> tuple[Any, Any] | None:
        try:
            parts = pickle.loads(files.read(self._storage.filesystem, self._result_path))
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
        return f"{self._storage.path.rstrip('/')}/raywatch/result.pkl"
