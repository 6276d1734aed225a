"""The real supervisor, verdicts, journal and panel, fed simulated heartbeats."""

import asyncio
import contextlib
import gc
import os
import statistics
import sys
import tempfile
import time
import tracemalloc
from unittest import mock

from pyarrow.fs import LocalFileSystem
from raywatch.supervisor.snapshots.keeper import Keeper
from raywatch.supervisor.supervisor import Plan, Supervisor

from benchmarks.results import Results, parser
from benchmarks.simulated import SimulatedCluster
from raywatch import WatchConfig
from raywatch.checkpoint.storage import Storage
from raywatch.diagnose.retries import Allowance
from raywatch.journal.objects import encode
from raywatch.journal.reader import find_run
from raywatch.supervisor.announcer import Announcer
from raywatch.supervisor.seats import Demand

FAULTS_A_DAY = 48


class TimedSupervisor(Supervisor):
    ticks_s: list

    async def _tick(self):
        began = time.thread_time()
        pause_s = await super()._tick()
        self.ticks_s.append(time.thread_time() - began)
        return pause_s


@contextlib.asynccontextmanager
async def simulated_run(folder, ranks, pace=1.0):
    name, filesystem = f"ranks-{ranks}-{pace}", LocalFileSystem()
    path = f"{folder}/{name}"
    with SimulatedCluster(ranks, pace).in_place_of_ray() as cluster:
        announcer = Announcer(filesystem, path, name)
        announcer.journal.emit("run_started", min_workers=ranks, max_workers=ranks)
        plan = Plan(name, name, WatchConfig(), Demand({"GPU": 1}, "PACK", ranks, ((),) * ranks, 0), Allowance(), 60, 0)
        supervisor = TimedSupervisor(
            plan, cluster, announcer, Keeper(Storage(filesystem, path, 3, 300), None, announcer.emit), print
        )
        supervisor.ticks_s = []
        try:
            yield supervisor, cluster, announcer
        finally:
            await supervisor.leave_seats(rescue=False)
            await supervisor.close("finished", "")
            announcer.journal.close()


async def start(supervisor, cluster):
    cluster.first_step = supervisor.attempt.step if supervisor.attempt else 0
    attempt = await supervisor.begin_attempt()
    await attempt.gather(lambda: list(range(len(attempt.workers))), print)
    cluster.began = time.monotonic()
    await supervisor.launched(attempt, cluster.first_step)
    while attempt.first_step_at is None:
        await asyncio.sleep(0.002)
    return attempt


async def crash(supervisor, cluster, attempt):
    rank = attempt.number % len(attempt.workers)
    cluster.dead.add(attempt.workers[rank].pid)
    verdict, reason = await supervisor.recover(await asyncio.wrap_future(attempt.verdict))
    assert (verdict.ranks, reason) == ((rank,), None), (verdict, reason)


async def measure_ticks(folder, ranks, seconds=10):
    async with simulated_run(folder, ranks) as (supervisor, cluster, announcer):
        attempt = await start(supervisor, cluster)
        await asyncio.sleep(3)  # Understudies are started once, after the first step.
        supervisor.ticks_s, cpu_s = [], time.process_time() - cluster.own_cpu_s
        await asyncio.sleep(seconds)
        ticks_s, cpu_s = list(supervisor.ticks_s), time.process_time() - cluster.own_cpu_s - cpu_s
        began = time.thread_time()
        encode(find_run(announcer.journal.status()["name"]).snapshot())
        panel_s, began = time.thread_time() - began, time.monotonic()
        await crash(supervisor, cluster, attempt)
        await start(supervisor, cluster)
        return {
            "ranks": ranks,
            "tick_ms": round(1000 * statistics.median(ticks_s), 1),
            "worst_tick_ms": round(1000 * max(ticks_s), 1),
            "cores": round(cpu_s / seconds, 2),
            "panel_ms": round(1000 * panel_s, 1),
            "restart_s": round(time.monotonic() - began, 2),
        }


async def measure_week(folder, ranks=64, days=7):
    """A fault each half hour. The wall clock jumps from one to the next."""
    real_time, skipped_s, megabytes = time.time, 0.0, []
    tracemalloc.start()
    with mock.patch("time.time", lambda: real_time() + skipped_s):
        async with simulated_run(folder, ranks, pace=0.02) as (supervisor, cluster, announcer):
            for _ in range(days):
                for _ in range(FAULTS_A_DAY):
                    attempt = await start(supervisor, cluster)
                    skipped_s += 86400 / FAULTS_A_DAY
                    await crash(supervisor, cluster, attempt)
                    announcer.collect(0)
                supervisor.ticks_s.clear()
                await asyncio.sleep(2.5)  # The journal writes what it holds.
                gc.collect()
                megabytes.append(round(tracemalloc.get_traced_memory()[0] / 1e6, 2))
    tracemalloc.stop()
    return {"ranks": ranks, "faults": days * FAULTS_A_DAY, "megabytes_after_each_day": megabytes}


def main(argv: list[str] | None = None) -> int:
    options = parser(__doc__).parse_args(argv)
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, RAYWATCH_HOME=f"{folder}/home"):
        for ranks in (64, 512, 4096):
            Results(options.results, "scale").record(asyncio.run(measure_ticks(folder, ranks)), "ranks")
        Results(options.results, "week").record(asyncio.run(measure_week(folder)), "ranks")
    return 0


if __name__ == "__main__":
    sys.exit(main())
