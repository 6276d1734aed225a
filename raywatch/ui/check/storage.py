"""The check's folders in the user's storage."""

import contextlib
import hashlib
import os
import posixpath
import time
import uuid
from functools import partial

from pyarrow.fs import FileSelector, FileSystem, FileType, LocalFileSystem

from raywatch import files
from raywatch.checkpoint.reach import check_reach, leave_marker
from raywatch.ui.check.report import Finding, failed, passed

SAMPLE_BYTES = 16 << 20
ADVICE = "Give --storage a bucket that every node may write, or a folder that all nodes share."


class Scratch:
    """Made on the driver, and sent to each node."""

    def __init__(self, storage: str) -> None:
        self.name = f"raywatch-check-{uuid.uuid4().hex[:8]}"
        self.calm_run, self.drilled_run = f"{self.name}-calm", f"{self.name}-drills"
        self.filesystem: FileSystem
        if "://" in storage:
            self.location = storage
            filesystem, self.root = FileSystem.from_uri(storage)
            self.filesystem = files.with_short_retries(filesystem)
        else:
            self.filesystem = LocalFileSystem()
            self.location = self.root = os.path.abspath(os.path.expanduser(storage))
        self.folder = posixpath.join(self.root, self.name)
        self._new_parents: list[str] = []

    def prepare(self) -> None:
        """Leaves a sample for the nodes to read."""
        parent = self.root.rstrip("/")
        while "/" in parent and self.filesystem.get_file_info(parent).type == FileType.NotFound:
            self._new_parents.append(parent)
            parent = parent.rpartition("/")[0]
        self._marker, sample = leave_marker(self.filesystem, self.folder), os.urandom(SAMPLE_BYTES)
        self._digest = hashlib.sha256(sample).digest()
        files.write(self.filesystem, f"{self.folder}/sample", sample)

    def probe(self) -> Finding:
        """Runs on a node. It reads what another machine wrote, so that no cache answers."""
        if problem := check_reach(self.filesystem, self.folder, self._marker):
            return failed("storage", problem.partition(". Set RunConfig")[0].replace(self.folder, self.root), ADVICE)
        began = time.monotonic()
        sample = files.read(self.filesystem, f"{self.folder}/sample")
        read_at, copy = time.monotonic(), f"{self.folder}/{uuid.uuid4().hex}"
        files.write(self.filesystem, copy, sample)
        write, read = SAMPLE_BYTES / (time.monotonic() - read_at), SAMPLE_BYTES / (read_at - began)
        if hashlib.sha256(files.read(self.filesystem, copy)).digest() != self._digest:
            return failed("storage", "a file came back different from what was written", "Do not use this storage.")
        detail = f"writes {write / 1e6:,.0f} MB/s, reads {read / 1e6:,.0f} MB/s"
        return passed("storage", detail, write_bytes_per_s=round(write), read_bytes_per_s=round(read))

    def remove(self) -> None:
        """Deletes the check's own folders, and the empty ones that it made above them."""
        # In this order: on Azure, pyarrow does not find a folder `a` while there is an `a-b` beside it.
        for name in (self.calm_run, self.drilled_run, self.name):
            files.with_retries(partial(self._remove_folder, posixpath.join(self.root, name)))
        for parent in self._new_parents:
            with contextlib.suppress(OSError):
                if self.filesystem.get_file_info(FileSelector(parent)):
                    return
                self.filesystem.delete_dir(parent)

    def _remove_folder(self, path: str) -> None:
        # On GCS, pyarrow deletes all that is inside, and then may miss the folder's own marker.
        with contextlib.suppress(FileNotFoundError):
            if self.filesystem.get_file_info(path).type != FileType.NotFound:
                self.filesystem.delete_dir(path)
        if files.sizes(self.filesystem, path):
            raise OSError(f"{path} still has files")
