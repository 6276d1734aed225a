"""Fire drills: real faults, on request."""

import signal
import time

from raywatch.recover.attempt import Attempt

NOTICE_S = 30.0
_SIGNALS = {"crash": signal.SIGKILL, "freeze": signal.SIGSTOP}


def run_drill(attempt: Attempt, kind: str, rank: int) -> str:
    """Returns what was done."""
    worker = attempt.workers[rank]
    where = f"rank {rank} ({worker.node.address})"
    if kind == "notice":
        # Only the run hears of it. Ray cannot take back a real drain, which would cost the node.
        worker.node.drill_until = time.time() + NOTICE_S
        return f"drill: {where} got a {NOTICE_S:.0f} s preemption notice"
    worker.node.sentinel.signal.remote(worker.pid, int(_SIGNALS[kind]))
    return f"drill: {where} got {_SIGNALS[kind].name}"
