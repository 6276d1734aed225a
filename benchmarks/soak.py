"""Seeded random faults at random moments. Checks the weights, the verdicts, memory, and what is left over."""

import contextlib
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

from benchmarks import chaos
from benchmarks.growth import Growth, is_steady
from benchmarks.results import ROOT, Results, Sample, parser
from benchmarks.runs import RayRun, RunEnded, fill
from testbed import Cluster, wait_until
from testbed.fork_server import fork_server

JOBS = ("ddp", "fsdp2", "ray-data", "huggingface")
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
        seen, growth = 0, Growth(run.cluster)
        while bursts:
            burst = bursts.pop(0)
            try:
                chaos.play(run, burst, lambda: cloud.submit(fill, run.cluster, NODES), timeout_s)
                run.wait(lambda: _settled(run), "the journal", timeout_s)
                # raywatch gives up on a run that fails three times with no new step in between.
                run.wait_for_steps(2, timeout_s)
                growth.look()
            finally:
                incidents = run.incidents()
                records, strays = judge(burst, incidents[seen:])
                seen = len(incidents)
                sample["faults"] += records
                sample["stray_verdicts"] += strays
                print(*records, *(f"STRAY {stray}" for stray in strays), sep="\n", flush=True)
        sample["growth_mb"], sample["weights"] = growth.megabytes(), run.finish()
        sample["stray_verdicts"] += judge([], run.incidents()[seen:])[1]
        sample["epoch"] = run.log.read("epoch")[-1].step


def _settled(run: RayRun) -> bool:
    """The journal has caught up with the workers that now train."""
    time.sleep(0.1)
    status = run.status()
    journalled = {(rank["node"], rank["pid"]) for rank in status["ranks"]}
    training = {(worker.address, worker.pid) for worker in run.workers().values()}
    return journalled == training and all(incident["downtime_s"] is not None for incident in status["incidents"])


def reference_weights(cluster: Cluster, job: str, last_epoch: int) -> str:
    """Of a run with no fault, and no sleep in its steps."""
    run = RayRun(cluster, job, watch={}, sleep_s=0)
    weights = run.finish(last_epoch)
    if incidents := run.incidents():
        raise RuntimeError(f"the run with no fault had incidents: {incidents}")
    return weights


def is_clean(sample: Sample) -> bool:
    verdicts_right = all(fault["right"] for fault in sample["faults"]) and not sample["stray_verdicts"]
    return verdicts_right and is_steady(sample["growth_mb"]) and sample["same_weights"] and not sample["leftovers"]


def soak(job: str, seed: int, faults: int, timeout_s: float, results: Results) -> bool:
    """One run, on a cluster of its own. Returns whether all was well."""
    began, bursts = time.time(), chaos.draw(seed, faults)
    sample: Sample = {"job": job, "seed": seed, "faults": [], "stray_verdicts": [], "leftovers": [], "growth_mb": {}}
    with Cluster(nodes=0) as cluster:
        fill(cluster, NODES)
        run = RayRun(cluster, job, watch={"spares": 1})
        try:
            suffer(run, bursts, sample, timeout_s)
        except (RunEnded, TimeoutError, ProcessLookupError) as error:
            sample.update(error=repr(error), same_weights=False)
        else:
            sample["leftovers"] = leftovers(cluster)
            sample["same_weights"] = sample["weights"] == reference_weights(cluster, job, sample["epoch"])
        if not is_clean(sample):
            results.keep_evidence(run.folder)
    results.add({**sample, "minutes": (time.time() - began) / 60}, replacing="job")
    print({**sample, "faults": f"{sum(f['right'] for f in sample['faults'])} of {len(sample['faults'])} named"})
    return is_clean(sample)


def main(argv: list[str] | None = None) -> int:
    flags = parser(__doc__)
    flags.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    flags.add_argument("--faults", type=int, default=50, help="for each job")
    flags.add_argument("--seed", type=int, default=0, help="for the kinds, ranks and moments")
    flags.add_argument("--timeout-s", type=float, default=120, help="the longest wait for a recovery")
    flags.add_argument("--forked", action="store_true", help="fork processes that have imported torch, as the tests do")
    options = flags.parse_args(argv)
    results = Results(options.results, "soak")
    if options.fresh:
        results.drop()
    if options.forked:
        os.environ.update(PYTHONPATH=str(ROOT / "tests" / "quick_start"), TESTBED_USUAL_MEMORY="1")
    with fork_server() if options.forked else contextlib.nullcontext():
        seeds = {job: options.seed * len(JOBS) + JOBS.index(job) for job in options.jobs}
        clean = [soak(job, seed, options.faults, options.timeout_s, results) for job, seed in seeds.items()]
    return int(not all(clean))


if __name__ == "__main__":
    sys.exit(main())
