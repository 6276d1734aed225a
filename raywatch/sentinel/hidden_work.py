"""Work that a process's own totals do not show: waiting for a CPU, and TCP traffic.

Both cost a few milliseconds to read, so they are counted only while a run is stalled. Each counter's first reading
is a baseline, and later ones return what has been added since.
"""

import logging
import socket
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from raywatch.node import procfs

logger = logging.getLogger(__name__)


class _Thread(NamedTuple):
    run_ns: int
    queued_ns: int
    sleeps: int


class QueueTime:
    """Time that working threads spent ready to run while others had the CPUs.

    Ray's background threads wake often, run for microseconds and sleep again. On a loaded machine they queue at
    each waking, which would add up to more than a core. So only a thread that runs long between sleeps counts.
    """

    _WORKING_BURST_NS = 1_000_000

    def __init__(self) -> None:
        self._threads: dict[int, _Thread] = {}

    def added_s(self, pids: Iterable[int]) -> float:
        before, self._threads = self._threads, {}
        queued_ns = 0
        for pid in pids:
            for tid in procfs.numbers_in(f"/proc/{pid}/task"):
                old = before.get(tid)
                new = _read_thread(f"/proc/{pid}/task/{tid}", old)
                if new is None:
                    continue
                self._threads[tid] = new
                if old and new.run_ns - old.run_ns >= self._WORKING_BURST_NS * (new.sleeps - old.sleeps + 0.5):
                    queued_ns += max(0, new.queued_ns - old.queued_ns)
        return queued_ns / 1e9


def _read_thread(folder: str, old: _Thread | None) -> _Thread | None:
    fields = procfs.read(f"{folder}/schedstat").split()
    if len(fields) < 2:
        return None
    if old and old.run_ns == int(fields[0]):
        return old
    sleeps = procfs.field(procfs.read(f"{folder}/status"), b"voluntary_ctxt_switches:")
    return None if sleeps is None else _Thread(int(fields[0]), int(fields[1]), sleeps)


class TcpTraffic:
    """Bytes that the processes' TCP sockets moved. /proc/pid/io leaves out `send` and `recv`, and so most uploads."""

    def __init__(self) -> None:
        self._sockets: dict[int, int] | None = None

    def added_bytes(self, pids: Iterable[int]) -> int:
        inodes = {int(name[8:-1]) for pid in pids for name in procfs.open_files(pid) if name.startswith("socket:[")}
        before, self._sockets = self._sockets, {}
        for family in (socket.AF_INET, socket.AF_INET6) if inodes else ():
            try:
                self._sockets.update(_bytes_by_socket(family, inodes))
            except OSError as error:
                logger.debug("The kernel gave no TCP counters for %s: %s", family, error)
                # Sockets that come back in the next reading must not count as new.
                self._sockets = {**(before or {}), **self._sockets}
        if before is None:
            return 0
        return sum(max(0, moved - before.get(inode, 0)) for inode, moved in self._sockets.items())


# From linux/netlink.h, linux/sock_diag.h, linux/inet_diag.h and linux/tcp.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_DUMP_REQUEST = 0x301
_INET_DIAG_INFO = 2
_CONNECTED_STATES = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8  # ESTABLISHED, FIN_WAIT1, FIN_WAIT2, CLOSE_WAIT
_REQUEST = struct.Struct("=IHH8xBBBxI48x")
_HEADER = struct.Struct("=IH10x")
_SOCKET = struct.Struct("=68xI")  # inet_diag_msg, which ends with the inode
_ATTRIBUTE = struct.Struct("=HH")
_TCP_INFO = struct.Struct("=120xQQ")  # bytes_acked, bytes_received


def _bytes_by_socket(family: int, inodes: set[int]) -> Iterator[tuple[int, int]]:
    """Ask the kernel as `ss` does. No packet leaves the machine."""
    query = (family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), _CONNECTED_STATES)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(0.1)
        kernel.send(_REQUEST.pack(_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, *query))
        while True:
            reply, start = kernel.recv(65536), 0
            while start < len(reply):
                length, kind = _HEADER.unpack_from(reply, start)
                if kind != _SOCK_DIAG_BY_FAMILY:
                    return
                (inode,) = _SOCKET.unpack_from(reply, start + _HEADER.size)
                if inode in inodes:
                    yield inode, _bytes_moved(reply[start + _HEADER.size + _SOCKET.size : start + length])
                start += _aligned(length)


def _bytes_moved(attributes: bytes) -> int:
    start = 0
    while start + _ATTRIBUTE.size <= len(attributes):
        length, kind = _ATTRIBUTE.unpack_from(attributes, start)
        if kind == _INET_DIAG_INFO and length >= _ATTRIBUTE.size + _TCP_INFO.size:
            return sum(_TCP_INFO.unpack_from(attributes, start + _ATTRIBUTE.size))
        start += _aligned(length)
    return 0


def _aligned(length: int) -> int:
    return max(4, (length + 3) & ~3)
