"""Questions to Ray's control store, put through a process on the head so that the caller never joins Ray."""

import json
import select
import subprocess
import sys
import threading
from collections.abc import Iterable
from typing import Any

from testbed.host import Host

_RAY_PROCESSES = (
    "/ray/core/src/ray/",  # gcs_server and raylet
    "/ray/autoscaler/",
    "/ray/dashboard/",
    "/ray/_private/",  # the log monitor, the agents, and workers that are still starting
    "ray.util.client.server",
    "ray-dashboard-",
    "ray::DashboardAgent",
    "ray::RuntimeEnvAgent",
    "ray::IDLE",
    "testbed.gcs_relay",
)
# Ray's libraries start these once and leave them for the life of the cluster.
_SERVICE_ACTORS = {
    "TrainStateActor",
    "_StatsActor",
    "_StatsSummaryActor",
    "_UsageCollectionActor",
    "AutoscalingRequester",
    "_AutoscalingCoordinatorActor",
    "ActorLocationTracker",
}


class Gcs:
    def __init__(self) -> None:
        self.relay: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()

    def connect(self, head: Host) -> None:
        argv = [sys.executable, "-m", "testbed.gcs_relay"]
        self.relay = head.popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(self, question: str, *arguments: Any) -> Any:
        """Call the method of that name in `gcs_relay.Relay`."""
        assert self.relay and self.relay.stdin and self.relay.stdout, "Ray has not been started on this cluster"
        with self._lock:
            print(json.dumps([question, *arguments]), file=self.relay.stdin, flush=True)
            if not select.select([self.relay.stdout], [], [], 120)[0]:
                self.relay.kill()  # a late answer would be taken for the next question's
            line = self.relay.stdout.readline()
        reply = json.loads(line) if line else {"error": "no answer"}
        if "error" in reply:
            raise RuntimeError(f"asking Ray for {question} failed: {reply['error']}")
        return reply["answer"]

    def leftovers(self, hosts: Iterable[Host]) -> list[str]:
        actors = self.ask("actors")
        found = [f"actor {a['class']} on {a['address']}" for a in actors if a["class"] not in _SERVICE_ACTORS]
        found += [f"placement group {group}" for group in self.ask("placement_groups")]
        services = {(a["address"], a["pid"]) for a in actors if a["class"] in _SERVICE_ACTORS}
        for host in hosts:
            found += [
                f"process {pid} on {host.address}: {line[:200]}"
                for pid, line in host.processes().items()
                if (host.address, pid) not in services and not any(mark in line for mark in _RAY_PROCESSES)
            ]
        return found

    def close(self) -> None:
        if self.relay:
            self.relay.kill()
            self.relay.communicate()
