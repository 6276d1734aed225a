"""The share of the time spent in steps that count, with one random crash or lost node a minute."""

import argparse
import contextlib
import os
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil

from benchmarks import steps
from benchmarks.contenders import CONTENDERS, for_each
from benchmarks.results import Results, parser
from benchmarks.runs import Run, RunEnded, fill
from raywatch.node import procfs
from testbed import Cluster

_AGENTS_START_S = 3
"""Ray's agents go on importing for so long after `ray start` has returned."""


def schedule(seed: int, minutes: int) -> list[tuple[float, str, int]]:
    """A second, a fault and a rank for each minute. Crashes and lost nodes are equally many."""
    chance = random.Random(seed)
    kinds = [("vanish", "crash")[minute % 2] for minute in range(minutes)]
    chance.shuffle(kinds)
    return [(60 * (minute + chance.random()), kind, chance.randrange(2)) for minute, kind in enumerate(kinds)]


def strike(run: Run, kind: str, rank: int, latest: float) -> bool:
    """A run that is still down meets the fault when it trains again, or not at all if that is after `latest`."""
    try:
        run.wait_for_steps(timeout_s=latest - time.time())
    except TimeoutError:
        return False
    worker = run.workers()[rank]
    if kind == "vanish":
        run.vanish(worker.address)
    else:
        run.cluster.node_at(worker.address).signal(worker.pid, signal.SIGKILL)
    return True


def bring_back(cluster: Cluster) -> None:
    """A real machine boots on cores of its own. So here Ray starts on the CPU time that training leaves over."""
    if len(cluster.nodes) >= 3:
        return
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))  # For this thread, and whatever it starts.
    try:
        fill(cluster, 3)
        time.sleep(_AGENTS_START_S)
    finally:
        while _end_idling():  # Again, for those that were born meanwhile.
            pass


def _end_idling() -> bool:
    found = False
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        for thread in procfs.numbers_in(f"/proc/{process.pid}/task"):
            with contextlib.suppress(ProcessLookupError):
                if os.sched_getscheduler(thread) == os.SCHED_IDLE:
                    os.sched_setscheduler(thread, os.SCHED_OTHER, os.sched_param(0))
                    found = True
    return found


def measure(options: argparse.Namespace, name: str) -> None:
    results, struck = Results(options.results, "goodput"), 0
    with CONTENDERS[name].running() as run, ThreadPoolExecutor(1) as cloud:
        run.wait_for_rest()
        began = time.time()
        ended = began + 60 * options.minutes
        plan = [(began + second, kind, rank) for second, kind, rank in schedule(options.seed, options.minutes)]
        with contextlib.suppress(RunEnded):
            for (at, kind, rank), latest in zip(plan, [*(at for at, _, _ in plan[1:]), ended], strict=True):
                run.wait_until_time(at)
                struck += strike(run, kind, rank, latest)
                # The lost node comes back, a little later so that its start does not take the restart's cores.
                run.when(partial(_is_past, time.time() + 15), partial(cloud.submit, bring_back, run.cluster))
                so_far = steps.goodput(run.steps(), began, time.time())
                print(f"{name}: {kind} of rank {rank} at {at - began:.0f} s, {so_far:.1%} so far", flush=True)
            run.wait_until_time(ended)
        goodput, ended_early = steps.goodput(run.steps(), began, ended), run.ended()
        losses = {"paused_s": steps.paused_s(run.steps(), began, ended)}
        if ended_early:
            results.keep_evidence(run.folder)
    settings = {"minutes": options.minutes, "seed": options.seed, "parallel": options.parallel}
    results.add(
        {"contender": name, "goodput": goodput, **losses, "faults": struck, "ended_early": ended_early, **settings}
    )
    print(f"{name}: {goodput:.1%} with {struck} faults" + ("; the run ended early" if ended_early else ""))


def _is_past(moment: float) -> bool:
    return time.time() >= moment


def main(argv: list[str] | None = None) -> int:
    flags = parser(__doc__)
    flags.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["raywatch", "ray-tuned"])
    flags.add_argument("--minutes", type=int, default=15, help="for each contender")
    flags.add_argument("--seed", type=int, default=0, help="all contenders meet the same faults")
    flags.add_argument("--parallel", type=int, default=1, help="contenders at once, each on its own cluster")
    options = flags.parse_args(argv)
    if options.fresh:
        Results(options.results, "goodput").drop(lambda old: old["contender"] in options.contenders)
    for_each(options.contenders, partial(measure, options), options.parallel)
    return 0


if __name__ == "__main__":
    sys.exit(main())
