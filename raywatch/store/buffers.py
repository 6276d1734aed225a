"""The two kinds of memory that a large shard can lie in: shared memory, and a file on the node's disk."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import secrets
import tempfile
import time
import weakref
from pathlib import Path

# Pythons built for an old libc, as conda's and uv's are, lack `os.memfd_create` and `fcntl.F_GET_SEALS`.
_libc = ctypes.CDLL(None, use_errno=True)
_CLOSE_ON_EXEC, _GET_SEALS = 1, 1034
_fallocate = _libc.fallocate
_fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
_PUNCH_HOLE = 3
_OTHER_DISK = Path("/var/tmp")


class Buffer:
    def __init__(self, descriptor: int, size: int, on_disk: bool) -> None:
        weakref.finalize(self, os.close, descriptor)
        if on_disk:
            os.posix_fallocate(descriptor, 0, size)  # or a full disk would end a worker with SIGBUS
        else:
            os.ftruncate(descriptor, size)
        self.descriptor, self.size, self.on_disk = descriptor, size, on_disk
        self.memory = mmap.mmap(descriptor, size)
        self.id = secrets.randbits(63)
        """Unlike any that an earlier store of this node gave out."""
        self.touched = 0
        self.used_at = time.monotonic()
        self.shard = ""
        """Set while a worker fills it."""
        self.attempt = ""
        """Set while it is one of the two that a rank of that attempt takes turns with."""
        self.mirror = False
        """It was last lent for a mirror."""

    @classmethod
    def in_memory(cls, size: int) -> "Buffer":
        descriptor = _libc.memfd_create(b"raywatch-shard", _CLOSE_ON_EXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return cls(descriptor, size, on_disk=False)

    @classmethod
    def in_file(cls, size: int, folder: Path) -> "Buffer":
        """Makes a buffer on the node's disk. The file has no name, so it cannot be left behind."""
        failure = OSError(errno.ENOSPC, f"{folder} is itself in memory")
        for place in (folder, _OTHER_DISK):
            try:
                with tempfile.TemporaryFile(dir=place) as file:
                    if not _is_in_memory(file.fileno()):
                        return cls(os.dup(file.fileno()), size, on_disk=True)
            except OSError as error:
                failure = error
        raise OSError(errno.ENOSPC, f"the node has no room for {size:,} bytes in memory or on disk ({failure})")

    @property
    def ready(self) -> bool:
        return self.touched >= self.size

    def untouched(self) -> int:
        """The memory that it is still going to take."""
        return 0 if self.ready else max(0, self.size - 512 * os.fstat(self.descriptor).st_blocks)

    def write(self, offset: int, data: memoryview) -> None:
        while len(data):
            done = os.pwrite(self.descriptor, data, offset)
            offset, data = offset + done, data[done:]

    def release(self) -> None:
        """Frees its pages at once, though workers may still have it mapped."""
        _fallocate(self.descriptor, _PUNCH_HOLE, 0, self.size)


def _is_in_memory(descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        fcntl.fcntl(descriptor, _GET_SEALS)  # only tmpfs knows seals
        return True
    return False
