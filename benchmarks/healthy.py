"""What raywatch costs a run in which nothing goes wrong: runs in turn with TorchTrainer's, on one cluster."""

import statistics
import sys
from typing import Any

from benchmarks.results import Results, Sample, parser
from benchmarks.runs import RayRun, fill
from benchmarks.steps import all_past, step_times
from testbed import Cluster, wait_until

VARIANTS: dict[str, tuple[str, dict[str, Any] | None]] = {
    "TorchTrainer": ("untracked", None),
    "tracked": ("tracked", {"spares": 1, "checkpoint_every_s": 10}),
    "drop-in": ("untracked", {"spares": 1}),
}
SETTLING_STEPS = 130
"""Understudies import torch during these steps, so they are measured apart."""


def measure(cluster: Cluster, variant: str, count: int) -> Sample:
    job, watch = VARIANTS[variant]
    run = RayRun(cluster, job, watch, steps=SETTLING_STEPS + count, heed_notices=False)
    if run.driver.wait(600):
        raise RuntimeError(f"the {variant} run failed:\n{(run.folder / 'output.txt').read_text()}")
    wait_until(lambda: not cluster.leftovers(), 90, "the clean-up")
    steps = run.steps()
    steady = step_times([event for event in steps if event.step >= SETTLING_STEPS])
    return {
        "first_step_s": (all_past(steps, 0) or 0) - run.log.read("fit")[0].time,
        "step_s": statistics.fmean(steady),
        "median_step_s": statistics.median(steady),
        "settling_step_s": statistics.fmean(step_times([event for event in steps if event.step <= SETTLING_STEPS])),
    }


def main(argv: list[str] | None = None) -> int:
    flags = parser(__doc__)
    flags.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    flags.add_argument("--repeats", type=int, default=5, help="runs of each variant, about 35 s each")
    flags.add_argument("--steps", type=int, default=100, help="steps measured in each run; 100 hold one checkpoint")
    options = flags.parse_args(argv)
    results = Results(options.results, "healthy")
    if options.fresh:
        results.drop(lambda old: old["variant"] in options.variants)
    with Cluster(nodes=0) as cluster:
        fill(cluster, 3)
        # A cluster's first run also starts Ray Train's lasting actors.
        RayRun(cluster, "untracked", steps=1).driver.wait(600)
        for turn in range(options.repeats):
            first = turn % len(options.variants)
            for variant in options.variants[first:] + options.variants[:first]:
                sample = measure(cluster, variant, options.steps)
                results.add({"variant": variant, **sample, "steps": options.steps})
                print(variant, {name: round(value, 4) for name, value in sample.items()}, flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
