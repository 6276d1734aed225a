"""A framework's script under raywatch and under Ray Train: its healthy steps."""

import contextlib
import json
import signal
import sys
import time
from collections.abc import Iterator
from statistics import mean, median

from benchmarks import pace
from benchmarks.results import FOLDER, Results, Sample, parser
from benchmarks.runs import Run, fill
from benchmarks.steps import WORKERS
from benchmarks.turns import Turns, advance, standard_error
from testbed import Cluster

_START_S, _REST_S, _STEPS_S = 180, 400, 600
_QUIET_STEPS = 20


class ScriptRun(Run):
    """`module` takes its config as JSON, and passes it to `benchmarks.jobs.script.launch`."""

    def __init__(self, cluster: Cluster, module: str, **config: object) -> None:
        super().__init__(cluster)
        config["folder"] = str(self.folder)
        self.driver = self.start(cluster.head, [sys.executable, "-m", module, json.dumps(config)])

    def ended(self) -> bool:
        return self.driver.poll() is not None


@contextlib.contextmanager
def workers_stopped(run: Run) -> Iterator[None]:
    """Ray Train's health checks allow minutes for this."""
    workers = [(run.cluster.node_at(address), pid) for address, pid in run.worker_processes()]
    for node, pid in workers:
        node.signal(pid, signal.SIGSTOP)
    yield
    for node, pid in workers:
        node.signal(pid, signal.SIGCONT)


def settle(run: Run, trial: bool) -> Sample:
    """Waits until the understudies have imported. Returns how long that took, and how much slower steps were."""
    began = time.time()
    run.wait_for_steps(_QUIET_STEPS)
    if not trial:
        run.wait_for_rest(_REST_S)
    rested = time.time()
    run.wait_for_steps(_QUIET_STEPS)
    before, after = (median(pace.waits(run.steps(), *span)) for span in ((began, rested), (rested, time.time())))
    return {"settling_s": rested - began, "settling_slowdown": before / after - 1}


def time_steps(both: list[Turns], count: int) -> tuple[list[float], float]:
    """Returns each run's mean over its next `count` steps, and the standard error of their ratio."""
    firsts = {each: each.run.step() + 2 for each in both}
    advance({each: first + count for each, first in firsts.items()}, _STEPS_S)
    error = standard_error(*(each.medians(first, first + count) for each, first in firsts.items()))
    return [mean(each.step_times(first, first + count)) for each, first in firsts.items()], error


def main(
    name: str,
    description: str | None,
    save_every: int,
    intervals: int,
    argv: list[str] | None = None,
    nodes: int = WORKERS,
) -> int:
    """Runs `benchmarks.jobs.<name>`, which saves in the framework's own way every `save_every` steps."""
    flags = parser(description)
    flags.add_argument("--intervals", type=int, default=intervals, help="between saves, over which steps are timed")
    flags.add_argument("--trial", action="store_true", help="try it out with few steps")
    options = flags.parse_args(argv)
    results = Results(
        options.results / "trial" if options.trial and options.results == FOLDER else options.results, name
    )
    save_every = 20 if options.trial else save_every
    with contextlib.ExitStack() as stack:

        def start(watched: bool) -> Run:
            fill(cluster := stack.enter_context(Cluster(nodes=0)), nodes, gently=options.trial)
            run = ScriptRun(cluster, f"benchmarks.jobs.{name}", watched=watched, save_every=save_every)
            stack.push(lambda failure, *_: failure and results.keep_evidence(run.folder) and False)
            run.wait_for_steps(timeout_s=_START_S * (5 if options.trial else 1))
            return run

        (theirs := start(watched=False)).wait_for_steps(_QUIET_STEPS)
        with workers_stopped(theirs):
            ours = start(watched=True)
            settling = settle(ours, options.trial)
        theirs.wait_for_steps(2)
        both = [Turns(ours), Turns(theirs)]
        for each in both:
            each.stop()
            stack.callback(each.go_on)
        (ours_s, theirs_s), error = time_steps(both, save_every * options.intervals)
        sample = {"kind": "by turns", "save_every": save_every, "slowdown": ours_s / theirs_s - 1, "error": error}
        results.record(sample | settling | {"raywatch_s": ours_s, "ray_train_s": theirs_s}, "kind")
    return 0
