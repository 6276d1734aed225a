"""Lets an understudy import with only the CPU time that training leaves over."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

_NO_PRIORITY = os.sched_param(0)


def lower() -> None:
    """For the calling thread, and the threads that it starts."""
    with contextlib.suppress(OSError), ThreadPoolExecutor(1) as scratch:
        # Only a privileged process can come back from SCHED_IDLE. SCHED_BATCH at least interrupts nobody.
        policy = os.SCHED_BATCH if scratch.submit(_go_idle_and_back).exception() else os.SCHED_IDLE
        os.sched_setscheduler(0, policy, _NO_PRIORITY)


def restore(pid: int) -> None:
    """For all threads of a process."""
    with contextlib.suppress(OSError):
        for thread in map(int, os.listdir(f"/proc/{pid}/task")):
            with contextlib.suppress(OSError):
                if os.sched_getscheduler(thread) in (os.SCHED_IDLE, os.SCHED_BATCH):
                    os.sched_setscheduler(thread, os.SCHED_OTHER, _NO_PRIORITY)


def _go_idle_and_back() -> None:
    os.sched_setscheduler(0, os.SCHED_IDLE, _NO_PRIORITY)
    os.sched_setscheduler(0, os.SCHED_OTHER, _NO_PRIORITY)
