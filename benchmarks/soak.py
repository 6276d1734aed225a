"""Seeded random faults of every kind, at random moments. Checks the weights, the verdicts and what is left over."""

import contextlib
import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

from benchmarks import chaos
from benchmarks.results import Results, Sample, parser
from benchmarks.runs import RayRun, RunEnded, fill
from testbed import Cluster, wait_until

NODES = 4
"""One more than the workers and the spare need, so that few faults wait for a new node."""


def shared_memory(cluster: Cluster) -> list[str]:
    nodes = (cluster.head, *cluster.nodes)
    return [f"/dev/shm/{path.name} on {node.address}" for node in nodes for path in (node.root / "dev/shm").iterdir()]


def leftovers(cluster: Cluster) -> list[str]:
    cluster.forget_vanished()
    with contextlib.suppress(TimeoutError):
        wait_until(lambda: not cluster.leftovers() + shared_memory(cluster), 60)
    return cluster.leftovers() + shared_memory(cluster)


def judge(burst: list[chaos.Fault], incidents: list[Sample]) -> tuple[list[Sample], list[str]]:
    """Pairs each fault with an incident that names it. Also returns the incidents that name none."""
    others, records = list(incidents), []
    for fault in burst:
        match = next((incident for incident in others if chaos.names_it(incident, fault)), None)
        if match:
            others.remove(match)
        figures = {name: match and match[name] for name in ("downtime_s", "steps_redone")}
        records.append({**asdict(fault), "right": bool(match), **figures})
    return records, [f"{incident['cause']} {incident['ranks']}: {incident['summary']}" for incident in others]


def suffer(run: RayRun, bursts: list[list[chaos.Fault]], sample: Sample, timeout_s: float) -> None:
    """Plays the bursts, taking each off the list, and then lets the run finish."""
    with ThreadPoolExecutor(1) as cloud:
        run.wait_for_steps()
        seen = 0
        while bursts:
            burst = bursts.pop(0)
            try:
                chaos.play(run, burst, lambda: cloud.submit(fill, run.cluster, NODES), timeout_s)
                run.wait(lambda: _settled(run), "the journal", timeout_s)
            finally:
                incidents = run.incidents()
                records, strays = judge(burst, incidents[seen:])
                seen = len(incidents)
                sample["faults"] += records
                sample["stray_verdicts"] += strays
                print(*records, *(f"STRAY {stray}" for stray in strays), sep="\n", flush=True)
        sample["weights"] = run.finish()
        sample["epoch"] = run.log.read("epoch")[-1].step


def _settled(run: RayRun) -> bool:
    """The journal has caught up with the workers that now train."""
    time.sleep(0.1)
    status = run.status()
    journalled = {(rank["node"], rank["pid"]) for rank in status["ranks"]}
    training = {(worker.address, worker.pid) for worker in run.workers().values()}
    return journalled == training and all(incident["downtime_s"] is not None for incident in status["incidents"])


def reference_weights(cluster: Cluster, last_epoch: int) -> dict[int, str]:
    """After each epoch of a run with no fault, and no sleep in its steps."""
    run = RayRun(cluster, "epochs", watch={}, sleep_s=0)
    run.finish(last_epoch)
    if incidents := run.incidents():
        raise RuntimeError(f"the run with no fault had incidents: {incidents}")
    return {event.step: event.note for event in run.log.read("epoch")}


def is_clean(sample: Sample) -> bool:
    verdicts_right = all(fault["right"] for fault in sample["faults"]) and not sample["stray_verdicts"]
    return verdicts_right and sample["same_weights"] and not sample["leftovers"]


def main(argv: list[str] | None = None) -> int:
    flags = parser(__doc__)
    flags.add_argument("--faults", type=int, default=100, help="in all")
    flags.add_argument("--seed", type=int, default=0, help="for the kinds, ranks and moments")
    flags.add_argument("--per-run", type=int, default=34, help="faults in one training run")
    flags.add_argument("--timeout-s", type=float, default=120, help="the longest wait for a recovery")
    options = flags.parse_args(argv)
    results, bursts = Results(options.results, "soak"), chaos.draw(options.seed, options.faults)
    if options.fresh:
        results.drop()
    reference: dict[int, str] = {}
    clean = True
    while bursts:
        sizes = itertools.accumulate(len(burst) for burst in bursts)
        count = max(sum(size <= options.per_run for size in sizes), 1)
        batch, bursts, began = bursts[:count], bursts[count:], time.time()
        sample: Sample = {"seed": options.seed, "faults": [], "stray_verdicts": [], "leftovers": [], "error": None}
        with Cluster(nodes=0) as cluster:
            fill(cluster, NODES)
            run = RayRun(cluster, "epochs", watch={"spares": 1})
            try:
                suffer(run, batch, sample, options.timeout_s)
            except (RunEnded, TimeoutError, ProcessLookupError) as error:
                sample.update(error=repr(error), same_weights=False)
                bursts = batch + bursts if sample["faults"] else []
            else:
                sample["leftovers"] = leftovers(cluster)
                if sample["epoch"] not in reference:
                    # With some to spare, so that it serves the next runs too.
                    reference = reference_weights(cluster, sample["epoch"] * (3 if bursts else 2) // 2)
                sample["same_weights"] = sample["weights"] == reference[sample["epoch"]]
            if not is_clean(sample):
                clean = False
                results.keep_evidence(run.folder)
        results.add({**sample, "minutes": (time.time() - began) / 60})
        print({**sample, "faults": f"{sum(f['right'] for f in sample['faults'])} of {len(sample['faults'])} named"})
    return int(not clean)


if __name__ == "__main__":
    sys.exit(main())
