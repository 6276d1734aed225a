"""Runs without Ray. The benchmark plays their scheduler, and one that learns of a lost node at once."""

import contextlib
import json
import signal
import subprocess
import sys
import time
from typing import Any

from benchmarks.results import ROOT
from benchmarks.runs import Run
from benchmarks.steps import WORKERS
from testbed import Cluster, Node

TORCHFT = ROOT / ".tools" / "torchft" / "bin"
_PORT = 29400
_HEALING_S = 30
# Ray gives a worker with one CPU one thread.
_ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def install_torchft() -> None:
    subprocess.run(["env", f"PYTHON={sys.executable}", ROOT / "benchmarks" / "setup_torchft.sh"], check=True)


class _ScheduledRun(Run):
    """Keeps one launcher on each of two nodes."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._launchers: dict[Node, tuple[int, subprocess.Popen[Any]]] = {}
        self._succeeded: set[Node] = set()
        """The nodes whose successor has been started, though it may not have joined."""

    def launch(self, node: Node, slot: int) -> subprocess.Popen[Any]:
        raise NotImplementedError

    def ended(self) -> bool:
        return any(process.poll() is not None for _, process in self._launchers.values())

    def replace(self, node: Node) -> None:
        if node in self._launchers:
            slot = self._launchers.pop(node)[0]
            if node not in self._succeeded:
                self._fill(slot, leaving=node)

    def _fill(self, slot: int, leaving: Node | None = None) -> Node:
        free = [node for node in self.cluster.nodes if node not in self._launchers and node is not leaving]
        node = free[0] if free else self.cluster.add_node()
        self._launchers[node] = slot, self.launch(node, slot)
        return node


class TorchrunRun(_ScheduledRun):
    """The rendezvous store is on the head, which never fails, as Ray's control store is."""

    def __init__(self, cluster: Cluster, timeout_s: int) -> None:
        super().__init__(cluster)
        self._timeout_s = timeout_s
        serve = f"store = torch.distributed.TCPStore('localhost', {_PORT}, is_master=True, wait_for_workers=False)"
        self.start(cluster.head, [sys.executable, "-c", f"import signal, torch.distributed; {serve}; signal.pause()"])
        for slot in range(WORKERS):
            self._fill(slot)

    def launch(self, node: Node, slot: int) -> subprocess.Popen[Any]:
        seconds = self._timeout_s
        # A keep-alive may skip one turn, so with fewer than three attempts a healthy agent is dropped.
        rendezvous = f"is_host=0,last_call_timeout={seconds},keep_alive_interval={seconds},keep_alive_max_attempt=3"
        argv = [
            *(sys.executable, "-m", "torch.distributed.run", f"--nnodes={WORKERS}", "--nproc-per-node=1"),
            *("--max-restarts=1000", "--monitor-interval=0.1", f"--shutdown-timeout={seconds}"),
            *("--rdzv-backend=c10d", f"--rdzv-endpoint={self.cluster.head.address}:{_PORT}", "--rdzv-id=run"),
            *(f"--rdzv-conf={rendezvous}", f"--local-addr={node.address}"),
            *("-m", "benchmarks.jobs.on_torchrun", self.folder, str(seconds)),
        ]
        return self.start(node, argv, {**_ONE_THREAD, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})

    def give_notice(self, node: Node, seconds: float) -> None:
        """Save at once, then stop the node's agent and start one on the free node."""

        def move() -> None:
            self._launchers[node][1].terminate()
            self.replace(node)

        now = time.time()
        self.write("notice", seconds)
        self.when(lambda: self.log.read("saved", now), move)


class TorchftRun(_ScheduledRun):
    """`timeout_s=None` leaves torchft's own timeouts, and adds no watchdog.

    With the config of a `transformer`, it is only the heartbeat's. The others must outlast a newcomer's healing.
    """

    def __init__(self, cluster: Cluster, timeout_s: int | None, transformer: dict[str, Any] | None = None) -> None:
        super().__init__(cluster)
        self._transformer = transformer
        self._timeout_s, self._watchdog_s = (_HEALING_S, 0) if transformer else (timeout_s or 60, timeout_s or 0)
        argv = [TORCHFT / "torchft_lighthouse", f"--bind=[::]:{_PORT}", "--min_replicas=1"]
        if timeout_s:
            argv += [f"--join_timeout_ms={self._timeout_s * 1000}", f"--heartbeat_timeout_ms={timeout_s * 1000}"]
        self.start(cluster.head, [*argv, "--quorum_tick_ms=10" if timeout_s else "--quorum_tick_ms=100"])
        self.wait(lambda: f":{_PORT:04X} " in self._head_sockets(), "the lighthouse")
        for slot in range(WORKERS):
            self._fill(slot)

    def launch(self, node: Node, slot: int) -> subprocess.Popen[Any]:
        python, settings = TORCHFT / "python", map(json.dumps, (slot, self._timeout_s, self._transformer))
        replica = [python, "-m", "benchmarks.jobs.on_torchft", self.folder, *settings]
        env = {**_ONE_THREAD, "TORCHFT_LIGHTHOUSE": f"http://{self.cluster.head.address}:{_PORT}", "RUST_LOG": "warn"}
        return self.start(node, [python, "-m", "benchmarks.jobs.restarter", str(self._watchdog_s), *replica], env)

    def give_notice(self, node: Node, seconds: float) -> None:
        """Start a third replica on the free node, and end the doomed one when that has joined."""

        def leave() -> None:
            if node in self._launchers:
                self._launchers.pop(node)[1].kill()
                for pid in node.processes():
                    with contextlib.suppress(ProcessLookupError):
                        node.signal(pid, signal.SIGKILL)

        now, successor = time.time(), self._fill(self._launchers[node][0])
        self._succeeded.add(node)
        self.when(lambda: any(event.address == successor.address for event in self.steps(now)), leave)

    def _head_sockets(self) -> str:
        return (self.cluster.head.root / "proc/1/net/tcp6").read_text()
