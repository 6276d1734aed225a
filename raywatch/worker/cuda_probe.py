"""Asks CUDA about the training thread's GPUs from another thread, without disturbing it or hanging with it."""

import contextlib
import ctypes
import logging
import queue
import sys
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any

logger = logging.getLogger(__name__)

_RELAXED_CAPTURE = 2
_WATCH_S = 0.1


def probe(name: str, function: Callable[[], None], timeout_s: float) -> bool:
    """Runs `function` in a thread that may call CUDA, and says whether it ended in time.

    While an earlier probe of this name is stuck, no other is started.
    """
    return _thread(name).run(function, timeout_s)


class _ProbeThread:
    """It stays, because glibc would give each new thread another heap, and keep a dump's megabytes in every one."""

    def __init__(self, name: str) -> None:
        self._jobs = queue.SimpleQueue[tuple[Callable[[], None], threading.Event]]()
        self._busy = threading.Lock()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def run(self, function: Callable[[], None], timeout_s: float) -> bool:
        if not self._busy.acquire(blocking=False):
            return False
        self._jobs.put((function, done := threading.Event()))
        return done.wait(timeout_s)

    def _serve(self) -> None:
        while True:
            function, done = self._jobs.get()
            _run(function)
            self._busy.release()
            done.set()


_thread = cache(_ProbeThread)


def queue_stands(timeout_s: float = 0.4) -> bool:
    """Whether a default stream holds work throughout a short look, or CUDA does not even answer."""
    cuda, stands = _cuda(), []
    if cuda is None:
        return False

    def watch() -> None:
        waiting, until = [cuda.default_stream(device) for device in _devices()], time.monotonic() + _WATCH_S
        while (waiting := [stream for stream in waiting if not stream.query()]) and time.monotonic() < until:
            time.sleep(0.001)
        stands.extend(waiting)

    return not probe("raywatch-cuda-queue", watch, timeout_s) or bool(stands)


def _run(function: Callable[[], None]) -> None:
    # A GPU with a sticky error raises on every call. The training thread reports that, and a dump may still work.
    with contextlib.suppress(RuntimeError, OSError, AttributeError):
        if devices := _devices():
            _cuda().set_device(devices[0])  # Or this thread would open a context on GPU 0.
            # Or a query from this thread would spoil a CUDA graph that the training thread is capturing.
            mode = ctypes.c_int(_RELAXED_CAPTURE)
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        function()
    except Exception:
        logger.debug("%s failed", threading.current_thread().name, exc_info=True)


def _cuda() -> Any:
    """`torch.cuda`, if this process has begun to use it."""
    cuda = sys.modules.get("torch.cuda")
    return cuda if cuda is not None and cuda.is_initialized() else None


def _devices() -> list[int]:
    """The GPUs on which this process has a context."""
    count = cuda.device_count() if (cuda := _cuda()) else 0
    return [device for device in range(count) if sys.modules["torch._C"]._cuda_hasPrimaryContext(device)]
