"""The memory and CPU that an idle understudy takes."""

import sys
import time

from benchmarks.contenders import CONTENDERS
from benchmarks.results import Results, parser
from benchmarks.runs import cpu_seconds
from testbed import Node

SECONDS = 20


def memory_mb(node: Node, pid: int, *fields: str) -> float:
    lines = (node.root / f"proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(fields)) * 1024 / 1e6


def main(argv: list[str] | None = None) -> int:
    options = parser(__doc__).parse_args(argv)
    with CONTENDERS["raywatch"].running() as run:
        run.wait_for_rest()
        taken = {worker.address for worker in run.workers().values()}
        spare = next(node for node in run.cluster.nodes if node.address not in taken)
        pid = next(pid for pid in spare.processes() if "libtorch" in (spare.root / f"proc/{pid}/maps").read_text())
        before_s = cpu_seconds(spare, pid)
        time.sleep(SECONDS)
        sample = {
            "seconds": SECONDS,
            "cores": (cpu_seconds(spare, pid) - before_s) / SECONDS,
            "resident_mb": round(memory_mb(spare, pid, "Rss:")),
            "private_mb": round(memory_mb(spare, pid, "Private_")),
        }
    Results(options.results, "understudy").record(sample, "seconds")
    return 0


if __name__ == "__main__":
    sys.exit(main())
