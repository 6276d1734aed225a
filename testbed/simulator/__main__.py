"""Runs seeded schedules of faults against the real supervisor."""

import argparse
import dataclasses
import sys
import time
import traceback
from enum import Enum

from testbed.simulator import World, run_seed, schedule


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m testbed.simulator", description=__doc__)
    parser.add_argument("--seeds", type=_seeds, default="0:2000", help="A:B for A up to B - 1, or one to see its trace")
    seeds = parser.parse_args(argv).seeds
    if len(seeds) == 1:
        return _replay(seeds[0])
    began, failed, simulated_s = time.process_time(), [], 0.0
    for seed in seeds:
        try:
            simulated_s += run_seed(seed).loop.now
        except Exception as error:
            failed.append(seed)
            print("".join(traceback.format_exception_only(error)) if len(failed) <= 3 else f"Seed {seed}: {error}")
    took = f"{simulated_s / 3600:.1f} simulated hours in {time.process_time() - began:.0f} s of CPU"
    print(f"{len(seeds):,} schedules, {len(failed)} failed; {took}")
    return bool(failed)


def _seeds(text: str) -> range:
    first, colon, end = text.partition(":")
    seeds = range(int(first), int(end) if colon else int(first) + 1)
    if not seeds:
        raise argparse.ArgumentTypeError(f"there is no seed in {text}")
    return seeds


def _describe(value: object) -> str:
    """As `repr`, without the fields that have their defaults."""
    if isinstance(value, tuple) and value and dataclasses.is_dataclass(value[0]):
        return "(" + "".join(f"\n    {_describe(each)}," for each in value) + "\n)"
    if not dataclasses.is_dataclass(value):
        return str(value) if isinstance(value, Enum) else repr(value)
    changed = (each.name for each in dataclasses.fields(value) if getattr(value, each.name) != each.default)
    return f"{type(value).__name__}({', '.join(f'{name}={_describe(getattr(value, name))}' for name in changed)})"


def _replay(seed: int) -> int:
    world = World(schedule(seed))
    print(_describe(world.scenario))
    try:
        world.run()
    finally:
        print(world.format_trace())
    return 0


if __name__ == "__main__":
    sys.exit(main())
