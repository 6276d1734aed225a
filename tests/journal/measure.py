"""Prints the CPU time of the journal's work by the number of ranks: `python -m tests.journal.measure`."""

import os
import statistics
import tempfile
import time
from functools import partial

from raywatch.journal.metrics import samples
from raywatch.journal.objects import encode
from raywatch.journal.reader import find_run
from tests.journal.simulated import SimulatedRun


def median_ms(work):
    times = []
    for _ in range(21):
        start = time.thread_time()
        work()
        times.append(time.thread_time() - start)
    return statistics.median(times) * 1000


def measure(path, workers):
    run = SimulatedRun(path, workers, gpus=True, per_node=8)
    journal = run.journal
    costs = {
        "observe": median_ms(partial(run.observe, run.ranks())),
        "report": median_ms(lambda: journal.report(1, {"loss": 1.0, "accuracy": 0.5})),
        "a line from every rank": median_ms(lambda: [journal.output(1, n, "x" * 99 + "\n") for n in range(workers)]),
        "status and metrics": median_ms(lambda: samples(journal.status())),
        "encode the status": median_ms(lambda: encode(journal.status())),
    }
    run.end()
    costs["answer the panel"] = median_ms(lambda: encode(find_run(run.name).snapshot()))
    print(f"{workers} ranks:", ", ".join(f"{name} {ms:.3f} ms" for name, ms in costs.items()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["RAYWATCH_HOME"] = f"{scratch}/home"
        for count in (64, 512, 4096):
            measure(f"{scratch}/run{count}", count)
