"""Whether any of a run's processes grows as it lives."""

import statistics
from collections import defaultdict

from benchmarks.memory import memfds, status_bytes
from testbed import Cluster

_MOST_MB = 10.0
_LEAST_LOOKS = 12
_ROLES = {
    "driver": "benchmarks.jobs.on_ray",
    "controller": "ray::WatchedController",
    "sentinel": "ray::Sentinel",
    "store": "ray::StoreActor",
    "worker": "ray::WatchedWorker",
}


def is_steady(growth_mb: dict[str, float]) -> bool:
    return max(growth_mb.values(), default=0) <= _MOST_MB


class Growth:
    """A process's size is its private resident memory, and for a store its shared buffers too."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._sizes: dict[tuple[str, str, int], list[int]] = defaultdict(list)

    def look(self) -> None:
        for node in (self._cluster.head, *self._cluster.nodes):
            for pid, line in node.processes().items():
                role = next((role for role, name in _ROLES.items() if name in line), None)
                if role and (size := status_bytes(node, pid, "RssAnon")):
                    buffers = sum(memfds(node, pid).values()) if role == "store" else 0
                    self._sizes[role, node.address, pid].append(size + buffers)

    def megabytes(self) -> dict[str, float]:
        """For each role, the most that a process gained from the second quarter of its life to the last, by medians."""
        found: dict[str, float] = {}
        for (role, _, _), sizes in self._sizes.items():
            if len(sizes) >= _LEAST_LOOKS:
                quarter = len(sizes) // 4
                gained = (statistics.median(sizes[-quarter:]) - statistics.median(sizes[quarter : 2 * quarter])) / 1e6
                found[role] = round(max(gained, found.get(role, gained)), 1)
        return found
