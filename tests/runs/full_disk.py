"""Storage that is full for as long as a file named `full` exists in the launch's folder."""

import errno
import os
from pathlib import Path

from fsspec.implementations.local import LocalFileSystem
from pyarrow.fs import FSSpecHandler, PyFileSystem


class _Fillable(FSSpecHandler):
    def __init__(self, folder):
        super().__init__(LocalFileSystem())
        self.folder = Path(folder)

    def open_output_stream(self, path, metadata):
        if (self.folder / "full").exists():
            (self.folder / "refused").touch()
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return super().open_output_stream(path, metadata)


def fillable(folder):
    return PyFileSystem(_Fillable(folder))
