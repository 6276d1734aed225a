"""What a cluster's processes hold, read from outside them."""

import contextlib
import os

from benchmarks.runs import Run
from testbed import Node


def status_bytes(node: Node, pid: int, field: str) -> int:
    with contextlib.suppress(OSError):
        for line in (node.root / f"proc/{pid}/status").read_text().splitlines():
            if line.startswith(f"{field}:"):
                return int(line.split()[1]) * 1024
    return 0


def memfds(node: Node, pid: int) -> dict[int, int]:
    """The bytes that each of the process's memfds has in memory, by inode."""
    found = {}
    with contextlib.suppress(OSError):
        for path in list((node.root / f"proc/{pid}/fd").iterdir()):
            with contextlib.suppress(OSError):
                if os.readlink(path).startswith("/memfd:"):
                    stat = path.stat()
                    found[stat.st_ino] = stat.st_blocks * 512
    return found


def network_bytes(node: Node) -> int:
    """All that the node has received from and sent to other nodes."""
    rows = [line.replace(":", " ").split() for line in (node.root / "proc/1/net/dev").read_text().splitlines()[2:]]
    return sum(int(row[1]) + int(row[9]) for row in rows if row[0] != "lo")


class Peaks:
    """The most that was seen at any `look`, on any one node."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._head_bytes = network_bytes(run.cluster.head)
        self.figures: dict[str, int] = {}

    def look(self) -> None:
        head = self._run.cluster.head
        self._raise("head_network_bytes", network_bytes(head) - self._head_bytes)
        for pid, line in head.processes().items():
            if line.startswith("ray::") and "Controller" in line:
                self._raise("controller_bytes", status_bytes(head, pid, "VmHWM"))
        workers = {(event.address, event.pid) for event in self._run.workers().values()}
        for node in self._run.cluster.nodes:
            held = {pid: memfds(node, pid) for pid in node.processes()}
            buffers = {inode: size for each in held.values() for inode, size in each.items()}
            self._raise("buffer_bytes", sum(buffers.values()))
            others = {pid: status_bytes(node, pid, "RssAnon") for pid in held if (node.address, pid) not in workers}
            self._raise("store_process_bytes", sum(size for pid, size in others.items() if held[pid]))
            if len(others) < len(held):
                self._raise("other_process_bytes", sum(size for pid, size in others.items() if not held[pid]))

    def _raise(self, name: str, value: int) -> None:
        self.figures[name] = max(self.figures.get(name, 0), value)
