"""Restarts a torchft replica as soon as it ends: python -m benchmarks.jobs.restarter WATCHDOG_S COMMAND...

torchft leaves that to the scheduler. With WATCHDOG_S above 0, a replica that stays so long in its own code is killed.
"""

import select
import subprocess
import sys

WORKING, IN_TORCHFT = b"w", b"t"


def main(watchdog_s: float, command: list[str]) -> None:
    while True:
        with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as replica:
            assert replica.stdout
            mark = IN_TORCHFT
            while mark:
                limit_s = watchdog_s if watchdog_s and mark == WORKING else None
                mark = replica.stdout.read(4096)[-1:] if select.select([replica.stdout], [], [], limit_s)[0] else b""
            replica.kill()


if __name__ == "__main__":
    main(float(sys.argv[1]), sys.argv[2:])
