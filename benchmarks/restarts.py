"""What a crash, a notice and a vanished node cost four jobs with 1 GB of state, and one with 1 MB.

It needs root and an idle machine. Cells that this sitting has measured are skipped.
"""

import argparse
import sys
import time
import traceback
from collections import deque
from typing import NamedTuple

from benchmarks.peers import install_torchft
from benchmarks.restart_figures import CONTENDERS, FAULTS, JOBS
from benchmarks.restart_runs import Trials, running
from benchmarks.restart_tables import restart_gains, restarts
from benchmarks.results import FOLDER, SITTING, Results, Sample, parser

RUNS = (
    *((job, contender) for job in ("ddp", "huggingface") for contender in ("ray-train", "raywatch", "ahead")),
    *(("ddp", "torchft"), ("small", "ray-train"), ("small", "raywatch")),
    *((job, contender) for job in ("fsdp", "compiled") for contender in ("ray-train", "raywatch")),
    *(("compiled", "ahead"), ("fsdp", "ahead"), ("small", "torchft"), ("compiled", "torchft")),
)
"""The most important first. torchft has no hook in a `Trainer`, and needs four workers for FSDP."""
_LEAST_S, _MOST_S = 60, 720
"""The time that must be left to begin a run, and the most that one may take from the others."""


class Plan(NamedTuple):
    job: str
    contender: str
    faults: list[str]


def measure(plan: Plan, results: Results, trial: bool, seconds: float) -> list[str]:
    """Records each cell as it comes. Returns the faults that are not done, of which the first went wrong."""
    job, contender, left = plan.job, plan.contender, list(plan.faults)
    began = time.monotonic()

    def record(kind: str, sample: Sample) -> None:
        results.record({"cell": f"{job} {contender} {kind}", **sample, "after_s": time.monotonic() - began}, "cell")

    print(f"{job} under {contender}:", flush=True)
    try:
        if contender == "torchft":
            install_torchft()
        with running(job, contender, len(set(left) - {"crash"}), trial) as run:
            run.deadline, trials = began + seconds, Trials(run, trial)
            try:
                record("start", trials.start(contender, job))
                while left:
                    record(left[0], trials.suffer(left[0]))
                    del left[0]
            finally:
                if left or trial:
                    results.keep_evidence(run.folder)
    except Exception:
        traceback.print_exc()
    return left


def make_plans(options: argparse.Namespace, results: Results) -> list[Plan]:
    """First drops what is to be measured afresh, and the chosen jobs' cells from other sittings."""
    runs = [run for run in RUNS if run[0] in options.jobs and run[1] in options.contenders]
    faults = [fault for fault in FAULTS if fault in options.faults]
    results.drop(lambda old: old["cell"].split()[0] in options.jobs and old["sitting"] != SITTING)
    if options.fresh:
        cells = {f"{job} {contender} {fault}" for job, contender in runs for fault in faults}
        results.drop(lambda old: old["cell"] in cells)
    done = {sample["cell"] for sample in results.samples()}
    plans = (Plan(*run, [fault for fault in faults if " ".join((*run, fault)) not in done]) for run in runs)
    return [plan for plan in plans if plan.faults]


def main(argv: list[str] | None = None) -> int:
    flags = parser(__doc__)
    flags.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    flags.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    flags.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS))
    flags.add_argument("--minutes", type=float, default=100, help="runs for which this leaves no time are left out")
    flags.add_argument("--trial", action="store_true", help="try it out with a small model, and keep the results apart")
    options = flags.parse_args(argv)
    folder = options.results / "trial" if options.trial and options.results == FOLDER else options.results
    results, end = Results(folder, "restarts"), time.monotonic() + 60 * options.minutes
    plans, undone = deque(make_plans(options, results)), []
    while plans:
        plan, seconds = plans.popleft(), min(end - time.monotonic(), _MOST_S * (3 if options.trial else 1))
        if seconds < _LEAST_S:
            undone.append(plan)
        elif left := measure(plan, results, options.trial, seconds):
            undone.append(plan._replace(faults=left[:1]))
            if left[1:] and not options.trial:
                plans.append(plan._replace(faults=left[1:]))
    print(restarts(folder), restart_gains(folder), sep="\n\n")
    for job, contender, left in undone:
        print(f"Not done: python -m benchmarks.restarts --jobs {job} --contenders {contender} --faults", *left)
    return int(bool(undone))


if __name__ == "__main__":
    sys.exit(main())
