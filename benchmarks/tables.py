"""The results as Markdown tables. What has no samples is shown as not measured."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median

from benchmarks.chaos import DURING_RESTART
from benchmarks.contenders import CONTENDERS, FAULTS
from benchmarks.results import Results, Sample

NOTHING = "Not measured."
FAULT_TITLES = dict(
    zip(FAULTS, ("crash", "vanished node", "freeze", "deadlock", "30 s notice", "second loss"), strict=True)
)
TIMES_LESS_THAN_TUNED_RAY = {"crash": 12, "vanish": 8, "freeze": 6, "deadlock": 2.5, "notice": 10}
AHEAD_OF_TORCHFT = {"crash": "raywatch", "vanish": "raywatch", "deadlock": "raywatch-1s"}

Row = Sequence[object]


def table(head: Row, rows: Iterable[Row]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]]) if lines[1:] else NOTHING


def cell(folder: Path, contender: str, fault: str) -> list[Sample]:
    return Results(folder, "downtime").samples(contender=contender, fault=fault, rehearsal=False)


def downtimes(samples: list[Sample]) -> list[float]:
    return [sample["downtime_s"] for sample in samples if sample["outcome"] == "recovered"]


def failures(samples: list[Sample]) -> list[str]:
    """Such as "still stuck after 200 s (1 of 1)"."""
    counts = Counter(
        f"still stuck after {sample['after_s']:.0f} s" if sample["outcome"] == "still stuck" else sample["outcome"]
        for sample in samples
        if sample["outcome"] != "recovered"
    )
    return [f"{outcome} ({count} of {len(samples)})" for outcome, count in counts.items()]


def downtime(folder: Path) -> str:
    def summary(samples: list[Sample]) -> str:
        times = downtimes(samples)
        figures = [f"**{median(times):.1f}** / {max(times):.1f} (n={len(times)})"] if times else []
        return "; ".join(figures + failures(samples))

    rows = [
        [each.title, *(summary(cell(folder, name, fault)) for fault in FAULTS)] for name, each in CONTENDERS.items()
    ]
    text = table(["median / worst, in seconds", *FAULT_TITLES.values()], [row for row in rows if any(row[1:])])
    crowded = {s["contender"] for s in Results(folder, "downtime").samples(rehearsal=False) if s["parallel"] > 1}
    if crowded:
        titles = "; ".join(each.title for name, each in CONTENDERS.items() if name in crowded)
        text += f"\n\nMeasured, at least in part, beside another cluster on the same cores: {titles}."
    return text


def split(folder: Path) -> str:
    def middle(samples: list[Sample], name: str, digits: int) -> str:
        values = [sample[name] for sample in samples if sample.get(name) is not None]
        return f"{median(values):.{digits}f}" if values else ""

    digits = {
        "detection_s": 1,
        "restart_s": 1,
        "redo_s": 1,
        "first_worker_s": 1,
        "steps_redone": 0,
        "batches_missed": 0,
    }
    rows = [
        [title, each.title, *(middle(samples, *column) for column in digits.items())]
        for fault, title in FAULT_TITLES.items()
        for name, each in CONTENDERS.items()
        if downtimes(samples := cell(folder, name, fault))
    ]
    seconds = ("detection (s)", "restart (s)", "redone work (s)", "until one worker is past (s)")
    return table(["fault", "medians", *seconds, "steps redone", "batches never trained on"], rows)


def goodput(folder: Path) -> str:
    rows = [
        [
            CONTENDERS[s["contender"]].title,
            f"{s['goodput']:.1%}" + (" (the run ended early)" if s["ended_early"] else ""),
            *(s[name] for name in ("minutes", "faults", "seed", "parallel")),
        ]
        for s in Results(folder, "goodput").samples()
    ]
    return table(["", "goodput", "minutes", "faults", "seed", "clusters at once"], rows)


def overhead(folder: Path, variant: str, name: str) -> float | None:
    """The share by which the variant's median exceeds TorchTrainer's."""
    results = Results(folder, "healthy")
    ours, plain = ([sample[name] for sample in results.samples(variant=each)] for each in (variant, "TorchTrainer"))
    return median(ours) / median(plain) - 1 if ours and plain else None


def healthy(folder: Path) -> str:
    def summary(variant: str, name: str, unit: int) -> str:
        values = [sample[name] * unit for sample in samples if sample["variant"] == variant]
        extra = None if variant == "TorchTrainer" else overhead(folder, variant, name)
        spread = f"**{median(values):.2f}** ({min(values):.2f} to {max(values):.2f})"
        return spread if extra is None else f"{spread}, {extra:+.1%}"

    samples = Results(folder, "healthy").samples()
    units = {"step_s": 1000, "settling_step_s": 1000, "first_step_s": 1}
    runs = Counter(sample["variant"] for sample in samples)
    rows = [[variant, count, *(summary(variant, *unit) for unit in units.items())] for variant, count in runs.items()]
    return table(
        ["median (range)", "runs", "step (ms)", "one of the first 80 steps (ms)", "first step after (s)"], rows
    )


def soak(folder: Path) -> str:
    runs = Results(folder, "soak").samples()
    faults = [fault for run in runs for fault in run["faults"]]
    kinds = Counter(fault["kind"] for fault in faults)
    rows: list[Row] = [
        ["faults", f"{len(faults)}: " + ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())],
        ["during a restart", sum(fault["moment"] in DURING_RESTART for fault in faults)],
        ["as a checkpoint was being written", sum(fault["moment"] == "checkpoint" for fault in faults)],
        ["verdicts with the right cause and rank", sum(fault["right"] for fault in faults)],
        ["other verdicts", sum(len(run["stray_verdicts"]) for run in runs)],
        [
            "runs that ended on the weights of a run with no fault",
            f"{sum(r['same_weights'] for r in runs)} of {len(runs)}",
        ],
        ["processes, actors, placement groups and shared memory left over", sum(len(r["leftovers"]) for r in runs)],
    ]
    return table(["", "count"], rows if runs else [])


def calm(folder: Path) -> str:
    rows = [
        [
            f"{s['minutes']:.0f}",
            f"{s['load']:g} (worst {s['worst_load']:g})",
            s["steps"],
            "; ".join(f"{trial}: {count}" for trial, count in s["trials"].items()),
            f"{s['restarts']}" + (", and the run ended" if s["ended_early"] else ""),
        ]
        for s in Results(folder, "calm").samples()
    ]
    return table(["minutes", "load average", "steps", "what it met, and how often", "restarts"], rows)


def targets(folder: Path) -> str:
    rows = [*_downtime_targets(folder), *_other_targets(folder)]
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


def _other_targets(folder: Path) -> Iterable[Row]:
    for sample in Results(folder, "goodput").samples(contender="raywatch")[-1:]:
        measured = f"{sample['goodput']:.1%} over {sample['minutes']} min"
        yield "goodput", "95% over 15 min", measured, sample["goodput"] >= 0.95 and sample["minutes"] >= 15
    for name, what, limit in (("step_s", "step time", 0.01), ("first_step_s", "time to the first step", 0.1)):
        if (extra := overhead(folder, "tracked", name)) is not None:
            yield f"{what}, against TorchTrainer", f"under {limit:+.0%}", f"{extra:+.1%}", extra < limit
    runs = Results(folder, "soak").samples()
    if verdicts := [fault["right"] for run in runs for fault in run["faults"]]:
        met = len(verdicts) >= 100 and sum(verdicts) >= 0.98 * len(verdicts)
        yield "soak: right verdicts", "98 of 100", f"{sum(verdicts)} of {len(verdicts)}", met
        exact = sum(run["same_weights"] and not run["leftovers"] for run in runs)
        yield "soak: runs with the right weights and nothing left", "all", f"{exact} of {len(runs)}", exact == len(runs)
    for sample in Results(folder, "calm").samples()[-1:]:
        met = sample["minutes"] >= 30 and not sample["restarts"] and not sample["ended_early"]
        yield "restarts of a healthy run", "0 in 30 min", f"{sample['restarts']} in {sample['minutes']:.0f} min", met


def hardware(folder: Path) -> str:
    machines = {Results(folder, name).machine() for name in ("downtime", "goodput", "healthy", "soak", "calm")}
    return "\n".join(f"- {machine}" for machine in sorted(filter(None, machines))) or NOTHING


SECTIONS = {each.__name__: each for each in (hardware, targets, downtime, split, goodput, healthy, soak, calm)}
