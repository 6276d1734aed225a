"""How much more memory this node can spare."""

import os
from collections.abc import Iterator
from pathlib import Path

from raywatch.node import procfs

RESERVE = 0.1
"""The share of each limit that the store leaves alone. Ray kills workers when only half of that is left."""

_V1 = ("memory.limit_in_bytes",), "memory.usage_in_bytes", (b"total_inactive_file ", b"total_active_file ")
_V2 = ("memory.max", "memory.high"), "memory.current", (b"inactive_file ", b"active_file ")


def free_memory(root: Path = Path("/")) -> int:
    """The bytes that can be taken under the machine's limit and every cgroup's. Negative within the reserve."""
    info = procfs.read(f"{root}/proc/meminfo")
    total, available = ((procfs.field(info, name) or 0) << 10 for name in (b"MemTotal:", b"MemAvailable:"))
    return min(int(free - RESERVE * limit) for limit, free in [(total, available), *_cgroups(root, total)])


def _cgroups(root: Path, total: int) -> Iterator[tuple[int, int]]:
    """The limit of each cgroup that this process is in, and what is free under it. File cache counts as free."""
    for line in os.fsdecode(procfs.read(f"{root}/proc/self/cgroup")).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, (limits, usage, caches) = ("sys/fs/cgroup/memory", _V1) if controllers else ("sys/fs/cgroup", _V2)
        # A container may have its own cgroup mounted at the top, so the levels that do not exist are passed over.
        for level in (Path(group), *Path(group).parents):
            folder = f"{root}/{mount}{level}"
            limit = min(_number(f"{folder}/{name}", total) for name in limits)
            if limit < total:
                stat = procfs.read(f"{folder}/memory.stat")
                cache = sum(procfs.field(stat, name) or 0 for name in caches)
                yield limit, limit - _number(f"{folder}/{usage}", 0) + cache


def _number(path: str, default: int) -> int:
    text = procfs.read(path).strip()
    return int(text) if text.isdigit() else default
