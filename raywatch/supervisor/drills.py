"""Fire drills: real faults, on request."""

import signal
import time

from raywatch.supervisor.attempt import Attempt

NOTICE_S = 30.0
_SIGNALS = {"crash": signal.SIGKILL, "freeze": signal.SIGSTOP}


def run_drill(attempt: Attempt, kind: str, rank: int, notice_s: float = NOTICE_S) -> str:
    """Returns what was done."""
    worker = attempt.workers[rank]
    where = f"rank {rank} ({worker.node.address})"
    if kind == "notice":
        # Only the run hears of it. Ray cannot take back a real drain, which would cost the node.
        worker.node.drill_until = time.time() + notice_s
        return f"drill: {where} got a {notice_s:.0f} s preemption notice"
    worker.node.sentinel.signal.remote(worker.pid, int(_SIGNALS[kind]))
    return f"drill: {where} got {_SIGNALS[kind].name}"
