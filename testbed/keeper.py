"""Runs a command, and kills all of its descendants once standard input closes.

It stands in for a PID namespace where there is no root. Each line of input names one more process to kill then.
"""

import contextlib
import ctypes
import signal
import subprocess
import sys

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    # Orphans become our children, so Ray's daemons can still be found after `ray start` has returned.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for sig in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(sig, lambda *_: sys.exit())
    named = []
    try:
        print(subprocess.call(sys.argv[1:], stdin=subprocess.DEVNULL, stdout=sys.stderr, timeout=300), flush=True)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps for us
        for line in sys.stdin:
            with contextlib.suppress(psutil.NoSuchProcess):
                named.append(psutil.Process(int(line)))
    finally:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        for process in named:
            with contextlib.suppress(psutil.NoSuchProcess):
                _kill([*process.children(recursive=True), process])
        while _kill(psutil.Process().children(recursive=True)):
            pass


def _kill(processes: list[psutil.Process]) -> bool:
    """Whether any of them was still alive."""
    alive = False
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            alive |= process.status() != psutil.STATUS_ZOMBIE
            process.kill()
    return alive


if __name__ == "__main__":
    main()
