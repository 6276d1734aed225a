"""On the path of every process that the tests start, to spare it most of the time that its imports take.

A Ray worker or a test's driver hands itself over to `testbed.fork_server`, if there is one, and stays as a stand-in
for the forked process: it passes signals on, and ends as that one does. So this file imports next to nothing.
"""

import gc
import os
import sys

# Parts of a command line. Any other program starts in the ordinary way.
_FORKED = (
    "/ray/_private/workers/",
    "/bin/ray start ",
    "/examples/",
    " -m tests.",
    " -m testbed.gcs_relay",
    " -m benchmarks.jobs.on_ray",
    "import ray",
)


def _hand_over(address):
    """Returns only if the server declines."""
    import _signal
    import _socket
    import marshal

    server = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    # The listing's own descriptor is closed by now, and the socket is not for the new process.
    listed = [int(name) for name in os.listdir("/proc/self/fd")]
    descriptors = [each for each in listed if os.path.lexists(f"/proc/self/fd/{each}") and each != server.fileno()]
    packed = b"".join(each.to_bytes(4, sys.byteorder) for each in descriptors)
    request = marshal.dumps((sys.prefix, sys.orig_argv, dict(os.environ), os.getcwd(), descriptors))
    try:
        server.connect(address)
        server.sendmsg([request], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)])
        pid = int(server.recv(32))
    except (OSError, ValueError):
        server.close()
        return
    for number in (_signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP, _signal.SIGUSR1, _signal.SIGUSR2):
        _signal.signal(number, lambda number, _: os.kill(pid, number))
    code = int(server.recv(32) or 1)
    if code < 0:
        if code != -_signal.SIGKILL:
            _signal.signal(-code, _signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


_WEIGHED = "TESTBED_USUAL_MEMORY" in os.environ
"""Set by the soak, which watches each process's memory."""
if not _WEIGHED:
    gc.set_threshold(500_000)  # Collecting garbage less often nearly halves the imports.
elif "MALLOC_ARENA_MAX" in os.environ:  # A store. glibc reads its settings only as a process starts.
    os.environ["TESTBED_FORK_SERVER"] = ""

# multiprocessing's helpers quote their parent's command line, and must stay its descendants.
_COMMAND = "" if "from multiprocessing." in " ".join(sys.orig_argv) else " ".join(sys.orig_argv)
if os.environ.get("TESTBED_FORK_SERVER") and any(part in _COMMAND for part in _FORKED):
    _hand_over(os.environ["TESTBED_FORK_SERVER"])
