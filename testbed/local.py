"""A Ray of one node, which needs no root."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from testbed.cluster import Cluster
from testbed.gcs import Gcs
from testbed.host import Env, Host, command_line, head_arguments, node_arguments
from testbed.namespaces import why_no_namespaces
from testbed.waiting import wait_until

_LOOPBACK = "127.0.0.1"


class LocalRay:
    """The head of a `Cluster` where namespaces can be had, else a Ray on loopback. Use it in a `with` statement."""

    head: Host
    shared: Path
    gcs: Gcs

    def __init__(self, cpus: int = 4, gpus: int = 0) -> None:
        self._cpus, self._gpus = cpus, gpus

    def __enter__(self) -> "LocalRay":
        with contextlib.ExitStack() as stack:
            if why_no_namespaces():
                self._start_on_loopback(stack)
            else:
                cluster = stack.enter_context(Cluster(nodes=0, head_cpus=self._cpus, head_gpus=self._gpus))
                self.head, self.shared, self.gcs = cluster.head, cluster.shared, cluster.gcs
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def leftovers(self) -> list[str]:
        """Actors, placement groups and processes that an idle Ray would not have."""
        return self.gcs.leftovers([self.head])

    def _start_on_loopback(self, stack: contextlib.ExitStack) -> None:
        # Not under TMPDIR: the paths of Ray's sockets must stay below 108 bytes.
        scratch = Path(tempfile.mkdtemp(prefix="testbed-", dir="/tmp"))
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        self.shared = scratch / "shared"
        self.shared.mkdir()
        port = _free_port()
        env = {
            "RAY_ADDRESS": f"{_LOOPBACK}:{port}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": str(scratch),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # otherwise Ray trades loopback for the machine's own address
            "GLOO_SOCKET_IFNAME": "lo",
        }
        self.head = head = _LoopbackHost(_LOOPBACK, scratch / "home", env)
        stack.callback(head.close)
        # Other Rays may run on this machine, so no port is left at its fixed default.
        ports = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
        ports.append(f"--ray-client-server-port={_free_port()}")
        head.start_ray([*node_arguments(_LOOPBACK, self._cpus, self._gpus), *head_arguments(port, False, ports)])
        self.gcs = Gcs()
        self.gcs.connect(head)
        stack.callback(self.gcs.close)
        head.node_id = wait_until(lambda: self.gcs.ask("nodes").get(_LOOPBACK), 120, "Ray to know its own node")


class _LoopbackHost(Host):
    _keeper: subprocess.Popen[str]

    def start_ray(self, arguments: Sequence[str]) -> None:
        log = self.home / "ray-start.log"
        with log.open("w") as output:
            argv = [sys.executable, "-m", "testbed.keeper", "ray", "start", *arguments]
            self._keeper = subprocess.Popen(
                argv, env=self.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=output, text=True
            )
        assert self._keeper.stdout
        if self._keeper.stdout.readline() != "0\n":
            raise RuntimeError(f"Ray did not start:\n{log.read_text()}")

    def signal(self, pid: int, sig: int) -> None:
        os.kill(pid, sig)

    def processes(self) -> dict[int, str]:
        pids = []
        for root in (self._keeper, *self.started):
            if root.poll() is None:
                with contextlib.suppress(psutil.NoSuchProcess):
                    pids += [root.pid, *(child.pid for child in psutil.Process(root.pid).children(recursive=True))]
        return {pid: line for pid in pids if pid != self._keeper.pid and (line := command_line(Path(f"/proc/{pid}")))}

    def close(self) -> None:
        self._keeper.terminate()
        self._keeper.communicate(timeout=120)
        self.end_started()

    def _spawn(self, argv: list[str], env: Env, options: dict[str, Any]) -> subprocess.Popen[Any]:
        process = subprocess.Popen(argv, env=env, **options)
        print(process.pid, file=self._keeper.stdin, flush=True)
        return process


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        return probe.getsockname()[1]
