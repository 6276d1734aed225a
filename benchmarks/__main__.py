"""Takes every measurement anew, then writes the report. It needs root and about four hours."""

import argparse
import sys

from benchmarks import calm, downtime, goodput, healthy, report, scale, soak, state_size, step_cost, understudy
from benchmarks.results import FOLDER


def main() -> int:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--results", default=FOLDER, help="the folder of results")
    where = ["--results", str(flags.parse_args().results)]
    benchmarks = (state_size, step_cost, scale, understudy, downtime, goodput, healthy, soak, calm)
    failures = [benchmark.main([*where, "--fresh"]) for benchmark in benchmarks]
    return max(*failures, report.main(where))


if __name__ == "__main__":
    sys.exit(main())
