"""Linux's process descriptors. Pythons built for an old libc, as conda's and uv's are, lack the calls in `os`."""

import ctypes
import os

_SEND_SIGNAL, _OPEN = 424, 434  # The same on x86-64, Arm and POWER.
_libc = ctypes.CDLL(None, use_errno=True)


def open_process(pid: int) -> int:
    return _call(_OPEN, pid, 0)


def send_signal(descriptor: int, number: int) -> None:
    _call(_SEND_SIGNAL, descriptor, number, 0, 0)


def _call(*arguments: int) -> int:
    result = _libc.syscall(*map(ctypes.c_long, arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
