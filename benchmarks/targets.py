"""Each target beside what was measured."""

from collections.abc import Iterable
from pathlib import Path
from statistics import median

from benchmarks.results import Results
from benchmarks.tables import FAULT_TITLES, Row, cell, downtimes, overhead, table

TIMES_LESS_THAN_TUNED_RAY = {"crash": 12, "vanish": 8, "freeze": 6, "deadlock": 2.5, "notice": 10}
AHEAD_OF_TORCHFT = {"crash": "raywatch", "vanish": "raywatch", "deadlock": "raywatch-1s"}


def targets(folder: Path) -> str:
    rows = [*_downtime_targets(folder), *_speed_targets(folder), *_size_targets(folder), *_soak_targets(folder)]
    return table(["", "target", "measured", "met"], [[*row[:3], "yes" if row[3] else "**no**"] for row in rows])


def _downtime_targets(folder: Path) -> Iterable[Row]:
    def typical(contender: str, fault: str) -> float | None:
        """A fault that was never recovered from counts as endless."""
        times = [sample.get("downtime_s", float("inf")) for sample in cell(folder, contender, fault)]
        return median(times) if times else None

    for fault, wanted in TIMES_LESS_THAN_TUNED_RAY.items():
        if (ours := typical("raywatch", fault)) and (theirs := typical("ray-tuned", fault)):
            ratio = theirs / ours
            yield (
                f"{FAULT_TITLES[fault]}, against tuned Ray Train",
                f"{wanted} times less",
                f"{ratio:.1f}",
                ratio >= wanted,
            )
    if ours := typical("raywatch", "double"):
        yield "second loss during the restart", "within 10 s", f"{ours:.1f} s", ours <= 10
    for fault, name in AHEAD_OF_TORCHFT.items():
        if (ours := typical(name, fault)) and (theirs := typical("torchft-tuned", fault)):
            what = f"{FAULT_TITLES[fault]}{' with a 1 s timeout' * (name != 'raywatch')}, against tuned torchft"
            yield what, "ahead", f"{ours:.1f} s against {theirs:.1f} s", ours < theirs
    spreads = {
        title: max(times) / median(times)
        for fault, title in FAULT_TITLES.items()
        if len(times := downtimes(cell(folder, "raywatch", fault))) > 1
    }
    if spreads:
        title, spread = max(spreads.items(), key=lambda item: item[1])
        yield "worst downtime over the median", "at most 2", f"{spread:.1f} ({title})", spread <= 2


def _speed_targets(folder: Path) -> Iterable[Row]:
    for sample in Results(folder, "goodput").samples(contender="raywatch")[-1:]:
        measured = f"{sample['goodput']:.1%} over {sample['minutes']} min"
        yield "goodput", "95% over 15 min", measured, sample["goodput"] >= 0.95 and sample["minutes"] >= 15
    for name, what, limit in (("step_s", "step time", 0.01), ("first_step_s", "time to the first step", 0.1)):
        if (extra := overhead(folder, "tracked", name)) is not None:
            yield f"{what}, against TorchTrainer", f"under {limit:+.0%}", f"{extra:+.1%}", extra < limit
    for sample in Results(folder, "step_cost").samples():
        added_us = sample["added_us"]
        yield f"added to a small step: {sample['tracked']}", "under 100 µs", f"{added_us:.0f} µs", added_us < 100


def _size_targets(folder: Path) -> Iterable[Row]:
    for sample in Results(folder, "state_size").samples():
        share = sample["stall_s"] / sample["torch_save_s"]
        yield f"stall at {sample['state_mb']:,} MB, against torch.save", "at most 20%", f"{share:.0%}", share <= 0.2
    for sample in Results(folder, "scale").samples(ranks=4096):
        yield "a tick at 4,096 ranks", "under 100 ms", f"{sample['tick_ms']:.0f} ms", sample["tick_ms"] < 100
    for sample in Results(folder, "week").samples():
        first, *_, last = sample["megabytes_after_each_day"]
        yield "memory, from a week's first day to its last", "within 1 MB", f"{last - first:+.1f} MB", last - first < 1


def _soak_targets(folder: Path) -> Iterable[Row]:
    runs = Results(folder, "soak").samples()
    if verdicts := [fault["right"] for run in runs for fault in run["faults"]]:
        met = len(verdicts) >= 100 and sum(verdicts) >= 0.98 * len(verdicts)
        yield "soak: right verdicts", "98 of 100", f"{sum(verdicts)} of {len(verdicts)}", met
        exact = sum(run["same_weights"] and not run["leftovers"] for run in runs)
        yield "soak: runs with the right weights and nothing left", "all", f"{exact} of {len(runs)}", exact == len(runs)
    for sample in Results(folder, "calm").samples()[-1:]:
        met = sample["minutes"] >= 30 and not sample["restarts"] and not sample["ended_early"]
        yield "restarts of a healthy run", "0 in 30 min", f"{sample['restarts']} in {sample['minutes']:.0f} min", met
