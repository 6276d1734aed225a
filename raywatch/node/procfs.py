"""Reads of /proc. A process may end at any moment, so each gives an empty answer where it would raise.

psutil lacks the exit status of a zombie, the process group and the scheduler's counters, and finds children only
by reading every process on the machine.
"""

import os
from typing import NamedTuple

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")


class Stat(NamedTuple):
    pid: int
    state: str
    parent: int
    group: int
    cpu_s: float
    """With that of the children it has reaped."""
    threads: int
    started: int
    """In ticks since boot. Together with `pid` it names one process for good."""
    wait_status: int

    @property
    def ended(self) -> bool:
        """Whether all its threads have ended. A zombie's other threads may still hold its memory and its GPU."""
        return self.state in "ZX" and self.threads <= 1


def read(path: str) -> bytes:
    try:
        fd = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        return b"".join(iter(lambda: os.read(fd, 16384), b""))
    except OSError:
        return b""
    finally:
        os.close(fd)


def field(text: bytes, name: bytes, base: int = 10) -> int | None:
    """The number after `name` in a file that has one name and one value on each line."""
    _, found, rest = (b"\n" + text).partition(b"\n" + name)
    return int(rest.split(None, 1)[0], base) if found else None


def stat(pid: int) -> Stat | None:
    # The command's name comes second, and may itself hold spaces and brackets.
    fields = read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if len(fields) < 50:
        return None
    cpu_s = sum(map(int, fields[11:15])) / _TICKS_PER_S
    parent, group, threads, started, wait_status = (int(fields[i]) for i in (1, 2, 17, 19, 49))
    return Stat(pid, fields[0].decode(), parent, group, cpu_s, threads, started, wait_status)


def numbers_in(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]
    except OSError:
        return []


def all_processes() -> list[Stat]:
    return [found for pid in numbers_in("/proc") if (found := stat(pid))]


def children(pid: int) -> list[Stat]:
    if os.path.exists("/proc/thread-self/children"):
        lists = (read(f"/proc/{pid}/task/{thread}/children") for thread in numbers_in(f"/proc/{pid}/task"))
        candidates = [found for child in b" ".join(lists).split() if (found := stat(int(child)))]
    else:
        candidates = all_processes()
    return [candidate for candidate in candidates if candidate.parent == pid]


def io_bytes(pid: int) -> int | None:
    text = read(f"/proc/{pid}/io")
    # Only read_bytes shows the pages of a memory-mapped data set coming in.
    return sum(field(text, name) or 0 for name in (b"rchar:", b"wchar:", b"read_bytes:")) if text else None


def open_files(pid: int) -> set[str]:
    """Paths, and names such as `socket:[123]`."""
    names = set()
    for fd in numbers_in(f"/proc/{pid}/fd"):
        try:
            names.add(os.readlink(f"/proc/{pid}/fd/{fd}"))
        except OSError:
            continue
    return names


def oom_counter_path(pid: int) -> str:
    """The narrowest file whose `oom_kill` line would count this process: its cgroup's, or else the machine's."""
    for line in os.fsdecode(read(f"/proc/{pid}/cgroup")).splitlines():
        _, controllers, group = line.split(":", 2)
        if "memory" in controllers.split(","):
            path = f"/sys/fs/cgroup/memory{group}/memory.oom_control"
        elif not controllers:
            path = f"/sys/fs/cgroup{group}/memory.events"
        else:
            continue
        if b"oom_kill " in read(path):
            return path
    return "/proc/vmstat"


def libraries() -> set[str]:
    """The paths of the shared libraries that this process has loaded."""
    with open("/proc/self/maps") as maps:
        return {line.split(maxsplit=5)[-1].strip() for line in maps if ".so" in line}
