"""A framework's script under raywatch and under Ray Train: its healthy steps, and what one crash costs."""

import json
import sys

from benchmarks import faults
from benchmarks.results import FOLDER, Results, Sample, parser
from benchmarks.runs import Run, fill
from benchmarks.steps import WORKERS
from testbed import Cluster

CONTENDERS = ("raywatch", "ray-train")
_RECOVERY_S = 150


class ScriptRun(Run):
    """`module` takes its config as JSON, and passes it to `benchmarks.jobs.script.launch`."""

    def __init__(self, cluster: Cluster, module: str, **config: object) -> None:
        super().__init__(cluster)
        config["folder"] = str(self.folder)
        self.driver = self.start(cluster.head, [sys.executable, "-m", module, json.dumps(config)])

    def ended(self) -> bool:
        return self.driver.poll() is not None


def measure(run: Run, save_every: int) -> Sample:
    """Times the steps from halfway to the first save until halfway to the second, and has a worker crash there."""
    first, last = save_every // 2, save_every + save_every // 2
    crash = faults.measure(run, "crash", last, _RECOVERY_S, 0)
    if crash["outcome"] != "recovered":
        raise RuntimeError(f"after the crash: {crash['outcome']}")
    ends = {event.step: event.time for event in reversed(run.steps()) if event.rank == 0}
    times = sorted(ends[step + 1] - ends[step] for step in range(first, last - 1))
    return {"step_s": sum(times) / len(times), "median_step_s": times[len(times) // 2], **crash}


def main(
    name: str, description: str | None, save_every: int, argv: list[str] | None = None, nodes: int = WORKERS
) -> int:
    """Runs `benchmarks.jobs.<name>`, which saves in the framework's own way every `save_every` steps."""
    flags = parser(description)
    flags.add_argument("--trial", action="store_true", help="try it out with few steps")
    options = flags.parse_args(argv)
    results = Results(
        options.results / "trial" if options.trial and options.results == FOLDER else options.results, name
    )
    results.drop() if options.fresh else results.drop_other_sittings()
    save_every, samples = 10 if options.trial else save_every, {}
    for contender in CONTENDERS:
        with Cluster(nodes=0) as cluster:
            fill(cluster, nodes)
            run = ScriptRun(cluster, f"benchmarks.jobs.{name}", watched=contender == "raywatch", save_every=save_every)
            try:
                samples[contender] = measure(run, save_every)
            except Exception:
                results.keep_evidence(run.folder)
                raise
        results.record({"contender": contender, "save_every": save_every, **samples[contender]}, key="contender")
    ours, theirs = samples.values()
    print(f"healthy steps: {ours['step_s'] / theirs['step_s'] - 1:+.2%} of Ray Train's {theirs['step_s']:.4f} s")
    print(f"a crash: {ours['downtime_s']:.1f} s, and {theirs['downtime_s']:.1f} s under Ray Train")
    return 0
