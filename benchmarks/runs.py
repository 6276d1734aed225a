"""One training run on a test cluster, as the benchmarks handle it whoever the contender is."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from tenacity import retry, retry_if_exception_type, stop_after_attempt

from benchmarks.results import ROOT
from benchmarks.steps import WORKERS, Event, Log, all_past, reached
from raywatch.journal import reader, registry
from raywatch.node import procfs
from testbed import Cluster, Node

T = TypeVar("T")

PATIENCE_S = 400.0
# The test cluster turns these off to start sooner, which would slow Ray Train's restarts.
_RAY_DEFAULTS = {"RAY_enable_worker_prestart": "1", "RAY_prestart_worker_first_driver": "1"}


class RunEnded(Exception):
    pass


class OutOfTime(Exception):
    pass


def fill(cluster: Cluster, nodes: int, env: Mapping[str, str] | None = None, gently: bool = False) -> None:
    """Start worker nodes until there are that many. `gently` is for a busy machine: one by one, with no prestart."""

    # On a loaded machine `ray start` may run out of time, which must not end a long benchmark.
    @retry(retry=retry_if_exception_type(RuntimeError), stop=stop_after_attempt(3), reraise=True)
    def add(_: int) -> None:
        cluster.add_node(env={**({} if gently else _RAY_DEFAULTS), **(env or {})})

    with ThreadPoolExecutor(1 if gently else None) as pool:
        list(pool.map(add, range(nodes - len(cluster.nodes))))


class Run:
    """Subclasses start the job, and do for it what its users' own scripts would."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.folder = Path(tempfile.mkdtemp(dir=cluster.shared))
        self.log = Log(self.folder)
        self.deadline = math.inf
        """By `time.monotonic`. After it, any wait raises `OutOfTime`."""
        self._chores: list[tuple[Callable[[], object], Callable[[], object]]] = []

    def ended(self) -> bool:
        raise NotImplementedError

    def replace(self, node: Node) -> None:
        """Called as soon as a worker's node has vanished."""

    def give_notice(self, node: Node, seconds: float) -> None:
        raise NotImplementedError

    def warm(self) -> bool:
        return True

    def tidy(self) -> None:
        """Called between faults, to clear away what the last one left."""

    def start(
        self, node: Node, argv: list[Any], env: Mapping[str, str] | None = None, cwd: Path = ROOT
    ) -> subprocess.Popen[Any]:
        with (self.folder / "output.txt").open("a") as output:
            return node.popen(argv, env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.STDOUT)

    def steps(self, since: float = 0.0) -> list[Event]:
        return self.log.read("step", since)

    def step(self) -> int:
        return reached(self.steps(), time.time())

    def workers(self) -> dict[int, Event]:
        """Each rank's latest step."""
        return {event.rank: event for event in self.steps()}

    def write(self, name: str, value: Any) -> None:
        (self.folder / f"{name}.part").write_text(json.dumps(value))
        (self.folder / f"{name}.part").rename(self.folder / name)

    def order(self, action: str, point: str, rank: int | None, step: int = 0, except_on: str = "") -> None:
        """Have a worker meet a fault when it next comes to `point`, at `step` or later."""
        self.write(f"order-{point}", {"action": action, "rank": rank, "step": step, "except_on": except_on})

    def vanish(self, address: str) -> None:
        node = self.cluster.node_at(address)
        node.vanish()
        self.replace(node)

    def when(self, condition: Callable[[], object], action: Callable[[], object]) -> None:
        """Act once, during whichever `wait` finds the condition true."""
        self._chores.append((condition, action))

    def wait(self, condition: Callable[[], T | None], what: str, timeout_s: float = PATIENCE_S) -> T:
        deadline = time.monotonic() + timeout_s
        while True:
            for chore in [chore for chore in self._chores if chore[0]()]:
                self._chores.remove(chore)
                chore[1]()
            ended = self.ended()
            if value := condition():
                return value
            if ended:
                raise RunEnded(f"the run ended before {what}")
            if time.monotonic() > self.deadline:
                raise OutOfTime(f"the time was up before {what}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"waited {timeout_s:g} s for {what}")
            time.sleep(0.025)

    def wait_until_time(self, moment: float) -> None:
        self.wait(lambda: time.time() >= moment, "its time was up", moment - time.time() + PATIENCE_S)

    def wait_for_steps(self, count: int = 1, timeout_s: float = PATIENCE_S) -> None:
        """Until all workers are that many steps beyond the furthest so far."""
        goal, now = self.step() + count - 1, time.time()
        self.wait(lambda: all_past(self.steps(now), goal), f"step {goal + 1}", timeout_s)

    def wait_for_rest(self, timeout_s: float = PATIENCE_S) -> None:
        """Until both workers train, and nothing else on their nodes or the free ones is still starting."""
        self.wait_for_steps()
        # An understudy idles for a moment between the trial of its imports and the imports themselves.
        self.wait(lambda: all(self.at_rest() for _ in range(3)), "the cluster to come to rest", timeout_s)

    def at_rest(self) -> bool:
        """It takes a second or two to see that only the workers work."""
        return self.warm() and self.only_workers_work(lambda: time.sleep(1)) and not self._others_are_runnable()

    def only_workers_work(self, during: Callable[[], object]) -> bool:
        began, before = time.monotonic(), self._cpu_seconds()
        during()
        most_s = 0.15 * (time.monotonic() - began)
        busy = {key for key, used in self._cpu_seconds().items() if used - before.get(key, 0) > most_s}
        return busy <= self.worker_processes()

    def _others_are_runnable(self) -> bool:
        """Beside workers that fill the cores, an understudy that is still importing gets hardly any CPU time."""
        workers = self.worker_processes()
        runnable = [thread for thread in self._threads() if (thread[0].address, thread[1]) not in workers]
        for _ in range(10):
            if not (runnable := list(filter(_is_runnable, runnable))):
                return False
            time.sleep(0.05)
        return True

    def worker_processes(self) -> set[tuple[str, int]]:
        return {(event.address, event.pid) for event in self.workers().values()}

    def _threads(self) -> list[tuple[Node, int, int]]:
        processes = [(node, pid) for node in self.cluster.nodes for pid in node.processes()]
        return [
            (node, pid, thread)
            for node, pid in processes
            for thread in procfs.numbers_in(f"{node.root}/proc/{pid}/task")
        ]

    def _cpu_seconds(self) -> dict[tuple[str, int], float]:
        return {(node.address, pid): cpu_seconds(node, pid) for node in self.cluster.nodes for pid in node.processes()}


def cpu_seconds(node: Node, pid: int) -> float:
    return sum(map(int, process_stat(node, pid)[11:13])) / os.sysconf("SC_CLK_TCK")


def _is_runnable(thread: tuple[Node, int, int]) -> bool:
    node, pid, number = thread
    return process_stat(node, f"{pid}/task/{number}")[:1] == ["R"]


def process_stat(node: Node, pid: int | str) -> list[str]:
    """The fields of /proc/PID/stat after the name. Empty if the process has ended."""
    try:
        fields = (node.root / f"proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []
    return [] if fields[:1] == ["Z"] else fields


class RayRun(Run):
    """Under `FaultTolerantTrainer` with `watch` as its settings, or under `TorchTrainer` if that is None.

    `source` has the raywatch to use. The driver runs there, and Ray puts that folder first on its workers' paths.
    """

    def __init__(
        self,
        cluster: Cluster,
        job: str,
        watch: Mapping[str, Any] | None = None,
        env: Mapping[str, str] | None = None,
        torch: Mapping[str, Any] | None = None,
        source: Path = ROOT,
        **config: Any,
    ) -> None:
        super().__init__(cluster)
        self.watched = watch is not None
        self._spares = (watch or {}).get("spares", 0)
        config["folder"] = str(self.folder)
        spec = {"job": job, "watch": watch, "env": env, "torch": torch or {}, "config": config}
        argv = [sys.executable, "-m", "benchmarks.jobs.on_ray", json.dumps(spec)]
        self.driver = self.start(cluster.head, argv, env, source)

    def ended(self) -> bool:
        return self.driver.poll() is not None

    def give_notice(self, node: Node, seconds: float) -> None:
        """Ray is told of a deadline a little before the real one, so that it can stop its workers while they answer."""
        node.drain(seconds * 0.9)

    def warm(self) -> bool:
        if not self.watched:
            return True
        status, spares = self.status(), min(self._spares, sum(not n.drained for n in self.cluster.nodes) - WORKERS)
        return status.get("spares_ready", 0) >= spares and self.next_attempt(status) != "preparing"

    def next_attempt(self, status: dict[str, Any] | None = None) -> str | None:
        return ((status or self.status()).get("next_attempt") or {}).get("state")

    def tidy(self) -> None:
        self.cluster.forget_vanished()

    def status(self) -> dict[str, Any]:
        """From the head's own copy where there is one, since that in storage may be 15 s old."""
        location = str(self.folder / "run")
        copy = self.cluster.head.home / ".raywatch" / "runs" / reader.Run("run", location).id
        try:
            return reader.Run("run", location, registry.Mirror(copy) if copy.exists() else None).status()
        except reader.RunNotFound:
            return {}

    def incidents(self) -> list[dict[str, Any]]:
        return self.status().get("incidents", [])

    def finish(self, last_epoch: int | None = None) -> str:
        """End the `epochs` job, by default in a moment. Returns the fingerprint of its weights."""
        if last_epoch is None:
            last_epoch = max((event.step for event in self.log.read("epoch")), default=0) + 2
        self.write("last_epoch", last_epoch)
        result = self.wait(lambda: self.log.read("result"), "its result")
        self.wait(self.ended, "the driver's exit")
        return result[0].note
