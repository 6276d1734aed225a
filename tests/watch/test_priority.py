import os
import subprocess
import sys

import pytest

from raywatch.node import priority

UNDERSTUDY = """
import os, sys, threading
from raywatch.node import priority
if sys.argv[1] == "unprivileged" and os.getuid() == 0:
    os.setuid(65534)
priority.lower()
threading.Thread(target=threading.Event().wait, daemon=True).start()
print(flush=True)
if input() == "by itself":
    priority.restore(os.getpid())
print(flush=True)
input()
"""


@pytest.mark.parametrize(("user", "restored"), [("any", "by its sentinel"), ("unprivileged", "by itself")])
def test_an_understudy_gives_way_and_all_its_threads_come_back(user, restored):
    argv = [sys.executable, "-c", UNDERSTUDY, user]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def policies():
            process.stdout.readline()
            return {os.sched_getscheduler(int(thread)) for thread in os.listdir(f"/proc/{process.pid}/task")}

        assert policies() & {os.SCHED_IDLE, os.SCHED_BATCH}
        if restored == "by its sentinel":
            priority.restore(process.pid)
        print(restored, file=process.stdin, flush=True)
        assert policies() == {os.SCHED_OTHER}
        print(file=process.stdin, flush=True)
