"""Notices damage to the checkpoints that the user reports, by the sizes of their files."""

import hashlib
import json
import posixpath

from pyarrow.fs import FileSystem

from raywatch import files

FORMAT = 1


def record_sizes(filesystem: FileSystem, run_path: str, checkpoint_path: str) -> None:
    """Call once every rank has uploaded its part. Raises OSError if storage fails."""
    record = {"format": FORMAT, "files": files.sizes(filesystem, checkpoint_path)}
    files.write(filesystem, _record_path(run_path, checkpoint_path), json.dumps(record).encode())


def find_damage(filesystem: FileSystem, run_path: str, checkpoint_path: str) -> str | None:
    """What is wrong with the checkpoint, or None. Raises OSError if storage fails: that is no damage."""
    found = files.sizes(filesystem, checkpoint_path)
    try:
        recorded = dict(json.loads(files.read(filesystem, _record_path(run_path, checkpoint_path)))["files"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None if found else "it has no files"
    for name, size in recorded.items():
        if name not in found:
            return f"{name} is missing"
        if found[name] != size:
            return f"{name} has {found[name]:,} bytes instead of {size:,}"
    return None


def _record_path(run_path: str, checkpoint_path: str) -> str:
    # By the relative path, so that the record still fits after the run's folder is moved.
    relative = posixpath.relpath(checkpoint_path, run_path)
    digest = hashlib.sha256(relative.encode()).hexdigest()[:8]
    return f"{run_path}/raywatch/reported/{posixpath.basename(relative)[:200]}-{digest}.json"
