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
        "lost_s": 1,
        "steps_redone": 0,
        "batches_missed": 0,
    }
    rows = [
        [title, each.title, *(middle(samples, *column) for column in digits.items())]
        for fault, title in FAULT_TITLES.items()
        for name, each in CONTENDERS.items()
        if downtimes(samples := cell(folder, name, fault))
    ]
    seconds = ("detection (s)", "restart (s)", "redone work (s)", "until one worker is past (s)", "lost in all (s)")
    return table(["fault", "medians", *seconds, "steps redone", "batches never trained on"], rows)


def goodput(folder: Path) -> str:
    rows = [
        [
            CONTENDERS[s["contender"]].title,
            f"{s['goodput']:.1%}" + (" (the run ended early)" if s["ended_early"] else ""),
            f"{s['paused_s']:.0f}",
            *(s[name] for name in ("minutes", "faults", "seed", "parallel")),
        ]
        for s in Results(folder, "goodput").samples()
    ]
    return table(["", "goodput", "paused (s)", "minutes", "faults", "seed", "clusters at once"], rows)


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
        ["median (range)", "runs", "step (ms)", "one of the first 130 steps (ms)", "first step after (s)"], rows
    )


def step_cost(folder: Path) -> str:
    rows = [
        [s["tracked"], *(f"{s[name]:.0f}" for name in ("plain_us", "added_us"))]
        for s in Results(folder, "step_cost").samples()
    ]
    return table(["what is tracked", "plain step (µs)", "added (µs)"], rows)


def understudy(folder: Path) -> str:
    rows = [[s["resident_mb"], s["private_mb"], f"{s['cores']:.1%}"] for s in Results(folder, "understudy").samples()]
    return table(["resident (MB)", "of that, not shared with other processes (MB)", "share of a core"], rows)


def state_size(folder: Path) -> str:
    times = ("stall_s", "torch_save_s", "rescue_s")
    rows = [
        [f"{s['state_mb']:,}", *(f"{1000 * s[name]:,.0f}" for name in times), f"{s['extra_memory_mb']:,.0f}"]
        for s in Results(folder, "state_size").samples()
    ]
    return table(["state (MB)", "stall (ms)", "torch.save (ms)", "rescue (ms)", "extra memory (MB)"], rows)


def scale(folder: Path) -> str:
    rows = [
        [f"{s['ranks']:,}", *(s[name] for name in ("tick_ms", "worst_tick_ms", "cores", "panel_ms", "restart_s"))]
        for s in Results(folder, "scale").samples()
    ]
    text = table(["ranks", "tick (ms)", "worst tick (ms)", "cores", "panel's reply (ms)", "restart (s)"], rows)
    for week in Results(folder, "week").samples():
        days = ", ".join(f"{megabytes:.1f}" for megabytes in week["megabytes_after_each_day"])
        text += f"\n\nPython's heap after each day of a week with {week['faults']} faults: {days} MB."
    return text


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


def hardware(folder: Path) -> str:
    machines = {Results(folder, path.stem).machine() for path in folder.glob("*.json")}
    return "\n".join(f"- {machine}" for machine in sorted(filter(None, machines))) or NOTHING
