"""Brings one fault upon a run at rest, and measures what it costs."""

import time

from benchmarks import steps
from benchmarks.results import Sample
from benchmarks.runs import Run, RunEnded, process_stat

VICTIM, SURVIVOR = 1, 0
NOTICE_S = 30


def measure(run: Run, fault: str, at_step: int, cap_s: float, notice_s: float, point: str = "step") -> Sample:
    """The sample's `outcome` is "recovered", "still stuck" or "run ended"."""
    if fault == "notice":
        run.wait(lambda: run.step() >= at_step, "the step of the notice")
    else:
        fired = _strike(run, fault, point, at_step)
    began = time.time()
    try:
        figures = _sit_out_notice(run, notice_s, cap_s) if fault == "notice" else _recover(run, fault, fired, cap_s)
    except TimeoutError:
        return {"outcome": "still stuck", "after_s": cap_s}
    except RunEnded:
        return {"outcome": "run ended", "after_s": time.time() - began}
    return {"outcome": "recovered", **figures}


def step_for_fault(run: Run, redoes_work: bool) -> int:
    """50 steps after a regular checkpoint if that matters, and otherwise as soon as possible."""
    soonest = run.step() + 4
    if not redoes_work:
        return soonest
    soonest = max([soonest, *(event.step + 50 for event in run.log.read("saved"))])
    return soonest + (60 - soonest) % 100


def _strike(run: Run, fault: str, point: str, at_step: int) -> steps.Event:
    now = time.time()
    run.order(fault, point, VICTIM, at_step)
    fired = run.wait(lambda: run.log.read("fault", now), "the fault")[0]
    if fault == "double":
        run.order("vanish", "rendezvous", None, except_on=run.workers()[SURVIVOR].address)
        run.when(lambda: run.log.read("fault", fired.time), lambda: run.vanish(run.log.read("fault")[-1].address))
    if fault in ("vanish", "double"):
        run.vanish(fired.address)
    return fired


def _recover(run: Run, fault: str, fired: steps.Event, cap_s: float) -> Sample:
    """A contender shows that it has noticed by ending the surviving worker. torchft never does."""
    survivor = {event.rank: event for event in run.steps() if event.time <= fired.time}[SURVIVOR]
    node, noticed_at = run.cluster.node_at(survivor.address), None

    def recovered() -> float | None:
        nonlocal noticed_at
        if noticed_at is None and not process_stat(node, survivor.pid):
            noticed_at = time.time()
        return steps.all_past(run.steps(fired.time), fired.step)

    run.wait(recovered, "training to go on", cap_s)
    assert fault != "double" or run.log.read("fault", fired.time), "the second fault did not fire"
    return steps.downtime(run.steps(), fired, noticed_at) or {}


def _sit_out_notice(run: Run, notice_s: float, cap_s: float) -> Sample:
    address, notice_at = run.workers()[VICTIM].address, time.time()
    run.give_notice(run.cluster.node_at(address), notice_s)
    run.wait_until_time(notice_at + notice_s)
    run.vanish(address)
    # A step that was in flight must not pass for a recovery.
    gone_at = time.time() + 0.3
    run.wait_until_time(gone_at)
    run.wait_for_steps(timeout_s=cap_s)
    return steps.lost_over_notice(run.steps(), notice_at, gone_at) or {}
