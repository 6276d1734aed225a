"""The last resort for a run that ends with state which storage has not taken: the driver's own disk."""

import time
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

from pyarrow.fs import LocalFileSystem

from raywatch.checkpoint.snapshot import Snapshot
from raywatch.journal.registry import home
from raywatch.supervisor.snapshots.archive import FLUSH_TIMEOUT_S, Archive


def insist(archive: Archive, snapshot: Snapshot, patience_s: float, result: tuple[Any, Any] | None) -> str | None:
    """Blocks. Tries storage for `patience_s`. If that fails, returns a message that says where the state is instead."""

    def is_saved() -> bool:
        return any(each and each.position.key >= snapshot.position.key for each in (archive.final, archive.newest))

    def write() -> None:
        if not is_saved():
            archive.commit(archive.store.write(snapshot, "rescue"), snapshot.ranks)

    deadline = time.monotonic() + patience_s
    while not is_saved():
        archive.later(write)
        if not archive.flush(FLUSH_TIMEOUT_S) or is_saved() or time.monotonic() > deadline:
            break
        time.sleep(min(5.0, patience_s / 10))
    if is_saved():
        return None
    run_path = archive.storage.path.rstrip("/")
    problem = f"The state of step {snapshot.position.step:,} is not in storage: {archive.failure or 'it is silent'}."
    folder = home() / "unsaved" / f"{run_path.rpartition('/')[2]}-{uuid.uuid4().hex[:6]}"
    try:
        path = _set_aside(archive, snapshot, folder, result)
    except Exception as error:
        return f"{problem} Writing it to {folder} failed too ({error})."
    return (
        f"{problem} It is on the driver's disk, in {path}. To go on from it, copy all that is in {folder} to {run_path}"
    )


def _set_aside(archive: Archive, snapshot: Snapshot, folder: Path, result: tuple[Any, Any] | None) -> str:
    """`folder` is laid out as the run's own is."""
    storage = replace(archive.storage, filesystem=LocalFileSystem(), path=str(folder))
    local = Archive(storage, archive.config, lambda *_, **__: None)
    local.serial = archive.serial
    written = local.store.write(snapshot, "rescue")
    local.commit(written, snapshot.ranks)
    if result is not None:
        local.newest = local.final
        local.write_result(*result)
    return local.store.path(written.name)
