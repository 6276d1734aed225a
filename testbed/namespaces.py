"""Linux namespaces that last no longer than the process that made them."""

import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence

_libc = ctypes.CDLL(None, use_errno=True)

MACHINE = ("--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--mount-proc", "--kill-child")


def why_no_namespaces() -> str | None:
    """The reason that a `Cluster` cannot start here, if there is one."""
    if os.environ.get("RAYWATCH_NO_NAMESPACES") == "1":
        return "RAYWATCH_NO_NAMESPACES=1 is set"
    if os.geteuid() != 0:
        return "a namespace for each node needs root"
    return _why_the_system_refuses()


@functools.cache
def _why_the_system_refuses() -> str | None:
    if missing := [tool for tool in ("ip", "unshare", "nsenter") if not shutil.which(tool)]:
        return f"{', '.join(missing)} not found: install iproute2 and util-linux"
    script = "ip link add name bridge0 type bridge && ip link add name left type veth peer name right"
    trial = subprocess.run(["unshare", *MACHINE, "sh", "-c", script], capture_output=True, text=True, timeout=60)
    return f"this system refuses namespaces: {trial.stderr.strip()}" if trial.returncode else None


class Namespaces:
    """Held open by a shell that waits on a pipe from this process, so they end even if this process is killed."""

    def __init__(self, kinds: Sequence[str], setup: str = "true") -> None:
        self._holder = subprocess.Popen(
            ["unshare", *kinds, "bash", "-ec", f"{setup}\necho ready\nread"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
        )
        self.pid = self._holder.pid
        assert self._holder.stdout
        output = b""
        for line in self._holder.stdout:
            if line == b"ready\n":
                return
            output += line
        self._holder.communicate()
        raise RuntimeError(f"could not set up namespaces: {output.decode(errors='replace')}")

    def ip(self, *commands: str) -> None:
        """Run `ip` commands in this network namespace."""
        argv = ["nsenter", f"--target={self.pid}", "--net", "ip", "-batch", "-"]
        done = subprocess.run(argv, input="\n".join(commands) + "\n", capture_output=True, text=True, timeout=60)
        if done.returncode:
            raise RuntimeError(f"ip failed: {done.stderr}")

    def adopting_children(self) -> contextlib.AbstractContextManager[None]:
        """Processes that this thread starts meanwhile are born in this PID namespace.

        `nsenter --pid` would fork instead, and signals sent to its `Popen` would then miss the real process.
        """
        return children_born_in(f"/proc/{self.pid}/ns/pid_for_children")

    def close(self) -> None:
        """In a PID namespace the shell is process 1, so the kernel kills all the others when it ends."""
        self._holder.communicate(b"\n", timeout=120)


@contextlib.contextmanager
def children_born_in(pid_namespace: str) -> Iterator[None]:
    with open("/proc/self/ns/pid") as ours, open(pid_namespace) as theirs:
        _setns(theirs.fileno())
        parent = os.getpid()
        try:
            yield
        finally:
            if os.getpid() == parent:  # A fork also comes this way, and cannot leave.
                _setns(ours.fileno())


def enter(pid: int, kinds: Sequence[str]) -> None:
    """Move this process into another's namespaces. "mnt" must come last, since it changes /proc."""
    for kind in kinds:
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            _setns(namespace.fileno())


def _setns(descriptor: int) -> None:
    if _libc.setns(descriptor, 0):
        raise OSError(ctypes.get_errno(), "setns failed")
