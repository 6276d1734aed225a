"""The soak's faults: which kinds there are, when they come, and what raywatch should say of each."""

import random
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.runs import RayRun
from benchmarks.steps import Event

CAUSES = {
    "crash": "process_killed",
    "segfault": "process_killed",
    "freeze": "hang",
    "deadlock": "hang",
    "vanish": "node_lost",
    "notice": "preemption",
    "cut": "network",
}
_SIGNALS = {"crash": signal.SIGKILL, "segfault": signal.SIGSEGV, "freeze": signal.SIGSTOP}
# The kinds that take long to judge come less often.
_WEIGHTS = {"crash": 6, "segfault": 2, "freeze": 4, "deadlock": 2, "vanish": 5, "notice": 2, "cut": 1}
_SUDDEN = ("crash", "freeze", "vanish")
DURING_RESTART = ("rendezvous", "setup")


@dataclass(frozen=True)
class Fault:
    kind: str
    rank: int
    moment: str
    """It is "any", "checkpoint", or a point of the restart after the fault before."""
    delay_s: float


def draw(seed: int, count: int) -> list[list[Fault]]:
    """Bursts of faults. A burst's second fault comes during the restart after its first."""
    chance, bursts = random.Random(seed), []
    while count:
        kind = chance.choices(list(_WEIGHTS), list(_WEIGHTS.values()))[0]
        moment = "checkpoint" if kind in _SUDDEN and chance.random() < 0.25 else "any"
        burst = [Fault(kind, chance.randrange(2), moment, round(chance.uniform(0, 2.5), 3))]
        if count > 1 and kind in _SUDDEN and chance.random() < 0.3:
            burst.append(Fault(chance.choice(_SUDDEN), chance.randrange(2), chance.choice(DURING_RESTART), 0))
        bursts.append(burst)
        count -= len(burst)
    return bursts


def names_it(incident: dict[str, Any], fault: Fault) -> bool:
    """Either end of a cut link may be blamed."""
    blamed = bool(incident["ranks"]) if fault.kind == "cut" else incident["ranks"] == [fault.rank]
    return blamed and incident["cause"] == CAUSES[fault.kind]


def play(run: RayRun, burst: list[Fault], replace_node: Callable[[], object], timeout_s: float) -> None:
    """Returns when all of the burst has happened and the run trains again."""
    first = burst[0]
    run.wait_until_time(time.time() + first.delay_s)
    workers, began = run.workers(), time.time()
    for fault in burst[1:]:
        run.order(fault.kind, fault.moment, fault.rank)
    if first.moment == "checkpoint":
        _await_write(run)
    _strike(run, first, workers, timeout_s)
    replace_node()
    for fault in burst[1:]:
        fired = run.wait(lambda: run.log.read("fault", began), "the restart", timeout_s)[0]
        if fault.kind == "vanish":
            run.vanish(fired.address)
            replace_node()
    old = {(worker.address, worker.pid) for worker in workers.values()}
    run.wait(lambda: all((w.address, w.pid) not in old for w in run.workers().values()), "training to go on", timeout_s)
    if first.kind == "cut":
        run.cluster.mend_between(*(run.cluster.node_at(worker.address) for worker in workers.values()))


def _strike(run: RayRun, fault: Fault, workers: dict[int, Event], timeout_s: float) -> None:
    victim, now = workers[fault.rank], time.time()
    node = run.cluster.node_at(victim.address)
    if fault.kind in _SIGNALS:
        node.signal(victim.pid, _SIGNALS[fault.kind])
    elif fault.kind == "deadlock":
        run.order("deadlock", "step", fault.rank)
        run.wait(lambda: run.log.read("fault", now), "the deadlock", timeout_s)
    elif fault.kind == "cut":
        run.cluster.cut_between(node, run.cluster.node_at(workers[1 - fault.rank].address))
    elif fault.kind == "notice":
        # The node goes at the notice's end, or sooner if the run has left it.
        seconds = 8 + 4 * fault.delay_s
        run.give_notice(node, seconds)
        run.wait(lambda: time.time() > now + seconds or run.workers()[fault.rank].address != node.address, "the move")
        node.vanish()
    else:
        # Stopped first, since unplugging a node takes longer than writing a checkpoint.
        node.signal(victim.pid, signal.SIGSTOP)
        node.vanish()


def _await_write(run: RayRun) -> None:
    """Until a new checkpoint's folder appears. One is written after each epoch."""
    folder, deadline = run.folder / "run" / "raywatch" / "checkpoints", time.monotonic() + 60
    known = set(folder.glob("step-*"))
    while known.issuperset(folder.glob("step-*")):
        if time.monotonic() > deadline:
            raise TimeoutError("waited 60 s for a checkpoint")
        time.sleep(0.002)
