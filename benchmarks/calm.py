"""A healthy but uneven run on a loaded machine. Any restart is a failure."""

import contextlib
import os
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator

from benchmarks.growth import Growth, is_steady
from benchmarks.results import Results, Sample, parser
from benchmarks.runs import RayRun, fill
from testbed import Cluster, Node
from testbed.network import ADDRESSES

CUT_EVERY_S = 40


@contextlib.contextmanager
def load(processes: int) -> Iterator[None]:
    """The spinners also end if this process is killed."""
    spin = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"
    spinners = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(processes)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


class Cutter:
    """Cuts a node off for a second, by routing its traffic through a machine that does not exist.

    `Node.cut` and `Node.mend` each start a process, which under load stretches one second to several.
    """

    def __init__(self, nodes: list[Node]) -> None:
        self._shells = {node: node.popen(["ip", "-batch", "-"], stdin=subprocess.PIPE, text=True) for node in nodes}
        self.lengths_s: list[float] = []

    def cut(self, node: Node) -> None:
        began = time.monotonic()
        self._route("add", node)
        time.sleep(1)
        self._route("delete", node)
        self.lengths_s.append(time.monotonic() - began)

    def _route(self, verb: str, node: Node) -> None:
        for peer in self._shells.keys() - {node}:
            for source, target in ((node, peer), (peer, node)):
                command = f"route {verb} {target.address} via {ADDRESSES[-1]}"
                print(command, file=self._shells[source].stdin, flush=True)


def describe(run: RayRun, began: float, cuts: list[float], loads: list[float]) -> Sample:
    status = run.status()
    return {
        "began": round(began),
        "minutes": (time.time() - began) / 60,
        "steps": run.step(),
        "restarts": len(status["attempts"]) - 1,
        "incidents": [incident["summary"] for incident in status["incidents"]],
        "warnings": [warning["message"] for warning in status["warnings"]],
        "trials": {**Counter(event.note for event in run.log.read("trial")), "network cut for 1 s": len(cuts)},
        "longest_cut_s": max(cuts),
        "load": round(statistics.fmean(loads), 1),
        "worst_load": round(max(loads), 1),
        "ended_early": run.ended(),
    }


def main(argv: list[str] | None = None) -> int:
    flags = parser(__doc__)
    flags.add_argument("--minutes", type=float, default=60, help="how long to train")
    flags.add_argument("--seed", type=int, default=0, help="for the network cuts")
    flags.add_argument("--no-load", action="store_true", help="add no load: the machine has enough of its own")
    options = flags.parse_args(argv)
    results, chance = Results(options.results, "calm"), random.Random(options.seed)
    if options.fresh:
        results.drop()
    spinners = 0 if options.no_load else 2 * len(os.sched_getaffinity(0))
    with Cluster(nodes=0) as cluster:
        fill(cluster, 3)
        nodes = [cluster.head, *cluster.nodes]
        cutter = Cutter(nodes)
        # With a spare, a tracked run has the shortest timeouts.
        run = RayRun(cluster, "ddp", watch={"spares": 1}, uneven=True)
        run.wait_for_steps()
        began, loads, growth = time.time(), [], Growth(cluster)
        with load(spinners):
            while True:
                time.sleep(chance.uniform(0.5, 1.5) * CUT_EVERY_S)
                cutter.cut(chance.choice(nodes))
                time.sleep(5)  # for a false alarm to show
                loads.append(os.getloadavg()[0])
                growth.look()
                sample = describe(run, began, cutter.lengths_s, loads)
                sample |= {"spinners": spinners, "growth_mb": growth.megabytes()}
                results.add(sample, replacing="began")
                print(f"{sample['minutes']:.1f} min: step {sample['steps']}, {sample['restarts']} restarts", flush=True)
                if sample["minutes"] >= options.minutes or sample["ended_early"]:
                    break
        grew = not is_steady(sample["growth_mb"])
        failed = bool(sample["restarts"] or sample["incidents"] or sample["ended_early"] or grew)
        if failed:
            print("FAILED:", *sample["incidents"], sep="\n  ")
            results.keep_evidence(run.folder)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
