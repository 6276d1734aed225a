"""Folders that a worker needs only while it lives. It may be killed at any moment, so its sentinel deletes them."""

import contextlib
import json
import os
import shutil
import uuid
from pathlib import Path

from raywatch.node import progress


class Scratch:
    """Has `folder` deleted when this worker has ended, unless it is released before.

    Where later workers may write a folder of the same name, give a `marker` file: the claim ends when that is gone.
    """

    def __init__(self, folder: Path, marker: Path | None = None) -> None:
        self._claim: Path | None = None
        if (node_folder := progress.published_in()) is not None:
            self._claim = node_folder / f"scratch-{uuid.uuid4().hex}-{os.getpid()}"
            with contextlib.suppress(OSError):  # A folder left behind is better than a run that fails.
                self._claim.write_text(json.dumps([str(folder.absolute()), marker and str(marker.absolute())]))

    def release(self) -> None:
        if self._claim is not None:
            self._claim.unlink(missing_ok=True)


def claims_of(node_folder: Path, pid: int) -> list[tuple[str, str | None]]:
    """The folders that a worker has not released, each with its marker."""
    claims = []
    for path in node_folder.glob(f"scratch-*-{pid}"):
        with contextlib.suppress(OSError, ValueError):
            folder, marker = json.loads(path.read_text())
            claims.append((folder, marker))
    return claims


def delete_claimed(claims: list[tuple[str, str | None]]) -> None:
    for folder, marker in claims:
        if marker is None or os.path.exists(marker):
            # Renamed first, so that no later worker finds half of it, or loses files to a slow deletion.
            doomed = Path(folder).with_name(f".raywatch-deleting-{uuid.uuid4().hex}")
            with contextlib.suppress(OSError):
                os.rename(folder, doomed)
            if marker is not None:
                with contextlib.suppress(OSError):
                    os.unlink(marker)
            shutil.rmtree(doomed, ignore_errors=True)
