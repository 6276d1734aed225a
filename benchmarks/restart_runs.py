"""One run of `benchmarks.restarts`: a job under a contender, which takes its faults in a row."""

import contextlib
import time
from collections.abc import Iterator
from functools import partial
from statistics import median

from benchmarks import pace
from benchmarks.contenders import tuned_ray
from benchmarks.faults import NOTICE_S, VICTIM
from benchmarks.peers import TorchftRun
from benchmarks.results import Sample
from benchmarks.runs import RayRun, Run, fill
from benchmarks.shapes import SHAPES, TRIAL
from benchmarks.sitting import journalled
from benchmarks.steps import WORKERS
from testbed import Cluster

SAVES = (3, 5)
"""The steps after which Ray Train's job saves."""
_QUIET_STEPS, _QUIET_S = 3, 3.0
_REST_S = 100.0
"""Well over the minute for which raywatch prepares an attempt at the lowest priority."""
_STUCK_S = 150.0
"""With no step for so long, a run must not take more time from the others."""
# Each node has its own /tmp/ray. torch keeps some of what it compiles in the temporary folder, whatever its cache is.
_OWN_CACHE = {"TORCHINDUCTOR_CACHE_DIR": "/tmp/ray/inductor", "TMPDIR": "/tmp/ray", "RAY_TMPDIR": "/tmp"}


@contextlib.contextmanager
def running(job: str, contender: str, free_nodes: int, trial: bool) -> Iterator[Run]:
    """The free nodes are there from the start, since starting Ray on one would take from training."""
    config = {"kind": job, "sleep_s": 0.3 * trial, **(TRIAL if trial else SHAPES["1gb"])._asdict()}
    with Cluster(nodes=0, start_ray=contender != "torchft") as cluster:
        fill(cluster, WORKERS + free_nodes, _OWN_CACHE, gently=trial)
        if contender == "torchft":
            yield TorchftRun(cluster, 5 if trial else 1, None if job == "small" else config)
        elif contender == "ray-train":
            # One rank may wait for the other to compile.
            settings = tuned_ray(slack=3 if trial else 1) | {"torch": {"timeout_s": 300}}
            yield RayRun(cluster, "restarts", **settings, watched=False, saves=SAVES, **config)
        else:
            watch = {"spares": min(free_nodes, 1), "prepare_ahead": contender == "ahead"}
            watch |= {"heartbeat_timeout_s": 15} if trial else {}
            yield RayRun(cluster, "restarts", watch, watched=True, **config)


class Trials:
    """Each fault finds the run at rest. A `trial` waits little for that, since its machine may never be quiet."""

    def __init__(self, run: Run, trial: bool) -> None:
        self._run, self._trial = run, trial
        self._watched = isinstance(run, RayRun) and run.watched
        self._quiet: list[float] = []
        self._rested = True
        self._stuck_s = _STUCK_S * (4 if trial else 1)

    def start(self, contender: str, job: str) -> Sample:
        """Brings the run to rest. Returns the times of its first set-up, and what saving costs it."""
        run = self._run
        self._take_steps(2, 0)
        sample, saved = self._set_up(0), {}
        if contender == "ray-train":
            for step in SAVES:
                saved[step] = run.wait(lambda step=step: self._saved_at(step), f"the save after step {step}")
            self._take_steps(1, max(saved.values()))
        self._come_to_rest()
        if saved:
            sample |= min((self._save_cost(*each) for each in saved.items()), key=lambda cost: cost["save_s"])
        elif (job, contender) == ("fsdp", "raywatch"):
            sample |= self._snapshot_cost()
        return sample | {"step_s": median(self._quiet)}

    def suffer(self, fault: str) -> Sample:
        """What follows a crash is not waited for, so a crash must come last."""
        run, before, rested = self._run, self._quiet, self._rested
        known, prepared = (len(run.incidents()), run.next_attempt()) if self._watched else (0, None)
        victim, began = run.cluster.node_at(run.workers()[VICTIM].address), time.time()
        if fault == "notice":
            run.give_notice(victim, NOTICE_S)
            run.when(lambda: time.time() > began + NOTICE_S, lambda: run.vanish(victim.address))
        else:
            run.order(fault, "step", VICTIM)
            began = run.wait(lambda: run.log.read("fault", began), "the fault")[0].time
            if fault == "vanish":
                run.vanish(victim.address)
        ended = run.wait(lambda: pace.moved_at(run.steps(), VICTIM, began), "training to go on", self._stuck_s)
        sample = self._set_up(began)
        if fault != "crash":
            self._come_to_rest()
            ended = time.time()
            if victim.address in {event.address for event in run.workers().values()}:
                raise RuntimeError("the run has not left the node")
            run.vanish(victim.address)
            run.tidy()
        sample |= pace.fault_cost(run.steps(), began, ended, before if fault == "crash" else before + self._quiet)
        sample["rested"] = rested and self._rested
        sample |= {"next_attempt": prepared, **journalled(run, known)} if self._watched else {}
        if fault == "notice":  # The node's end must not fall into the next fault.
            self._take_steps(2, time.time())
        return sample

    def _take_steps(self, count: int, since: float, at_least_s: float = 0.0) -> None:
        def taken() -> bool:
            times = [each for each in pace.joint_steps(self._run.steps()) if each >= since]
            return len(times) >= count and times[-1] - times[0] >= at_least_s

        self._run.wait(taken, f"{count} steps", self._stuck_s)

    def _come_to_rest(self) -> None:
        """Waits until only the workers have worked for some steps, and keeps the lengths of those."""
        run, limit = self._run, time.time() + _REST_S / (5 if self._trial else 1)
        while True:
            # Seldom, since looking takes CPU time from the workers.
            while not (rested := run.at_rest()) and time.time() < limit:
                run.wait_until_time(time.time() + 0.5)
            since = time.time() - 1
            rested &= run.only_workers_work(partial(self._take_steps, _QUIET_STEPS + 1, since, _QUIET_S))
            if rested or time.time() > limit:
                break
        self._rested = rested
        if rested or not self._quiet:  # Disturbed steps would hide what the others lose.
            self._quiet = pace.waits(run.steps(), since, time.time())

    def _set_up(self, since: float) -> Sample:
        """The slower rank's time for the job's own imports, and for compiling."""
        parts = {name: self._run.log.read(name, since) for name in ("imports", "compile")}
        return {f"{name}_s": max(float(event.note) for event in events) for name, events in parts.items() if events}

    def _saved_at(self, step: int) -> float | None:
        times = [event.time for event in self._run.log.read("saved") if event.step == step]
        return max(times) if len(times) == WORKERS else None

    def _ended_at(self, step: int) -> float:
        return max(event.time for event in self._run.steps() if event.step == step)

    def _beyond_usual_s(self, began: float, ended: float) -> float:
        waits = pace.waits(self._run.steps(), began, ended)
        return max(0.0, sum(waits) - len(waits) * median(self._quiet))

    def _save_cost(self, step: int, saved_at: float) -> Sample:
        """Until the end of the step in which the checkpoint was complete."""
        began = self._ended_at(step)
        cost_s = self._beyond_usual_s(began, min(t for t in pace.joint_steps(self._run.steps()) if t > saved_at))
        return {"save_s": cost_s, "background_s": max(0.0, saved_at - began - cost_s)}

    def _snapshot_cost(self) -> Sample:
        """Waits for a routine snapshot, whose mirror may take from the two steps that follow it."""
        run, now = self._run, time.time()

        def due() -> list[tuple[int, int]]:
            strides = ((event.step, int(event.note)) for event in run.log.read("stride", now))
            return [(step, stride) for step, stride in strides if stride]

        step, stride = run.wait(due, "a snapshot")[0]
        run.wait(lambda: sum(event.step == step + 2 for event in run.steps()) == WORKERS, "the snapshot's mirror")
        began, ended = self._ended_at(step), self._ended_at(step + 2)
        self._quiet += pace.waits(run.steps(), now, began)
        return {"save_s": self._beyond_usual_s(began, ended), "interval_s": stride * median(self._quiet)}
