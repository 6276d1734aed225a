"""The last resort for a run that ends with state which storage has not taken: the driver's own disk."""

import asyncio
from dataclasses import replace
from typing import Any

from pyarrow.fs import LocalFileSystem

from raywatch.checkpoint.snapshot import Snapshot
from raywatch.journal.registry import unsaved_folder
from raywatch.supervisor.snapshots.archive import Archive
from raywatch.supervisor.snapshots.waiting import now
from raywatch.supervisor.snapshots.writer import CheckpointWriter


async def insist(writer: CheckpointWriter, archive: Archive, snapshot: Snapshot, patience_s: float) -> bool:
    """Tries storage for `patience_s`, and at least once. Says whether the snapshot is there."""

    def is_saved() -> bool:
        stored = archive.final if snapshot.position.final else archive.newest
        return stored is not None and stored.position.key >= snapshot.position.key

    idle, deadline = await writer.flush(), now() + patience_s
    while idle and not is_saved():
        writer.submit(snapshot, "rescue", lambda: None)
        idle = await writer.flush()
        if is_saved() or now() >= deadline:
            break
        await asyncio.sleep(min(5.0, patience_s / 10))
    return is_saved()


async def set_aside(
    writer: CheckpointWriter, archive: Archive, snapshot: Snapshot, node: str, result: tuple[Any, Any] | None
) -> str:
    """Writes the snapshot on the driver's `node`, in a folder like the run's own. Returns what to tell the user."""
    run_path = archive.storage.path.rstrip("/")
    problem = f"The state of step {snapshot.position.step:,} is not in storage: {writer.failure or 'it is silent'}."
    folder = unsaved_folder(run_path)
    local = archive.elsewhere(replace(archive.storage, filesystem=LocalFileSystem(), path=str(folder)))
    try:
        manifest = await writer.write(snapshot, "rescue", local, on=node)
        if result is not None:
            await local.confirm_final(*result)
    except Exception as error:
        return f"{problem} Writing it to {folder} failed too ({error})."
    path = local.folders.path(manifest.name)
    return (
        f"{problem} It is on the driver's disk, in {path}. To go on from it, copy all that is in {folder} to {run_path}"
    )
