"""Each target beside what was measured."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.figures import OWN_PARTS, SIZES, Figures, ratio
from benchmarks.tables import FAULT_TITLES, TINY, table


class Target(NamedTuple):
    what: str
    measured: float | None
    limit: float
    form: str


def targets(folder: Path) -> str:
    figures = Figures(folder)
    return verdicts([*_at_size(figures), *_small(figures)])


def verdicts(each: Iterable[Target]) -> str:
    rows = []
    for what, measured, limit, form in each:
        verdict = (
            ["not measured", ""]
            if measured is None
            else [form.format(measured), "met" if measured <= limit else "**missed**"]
        )
        rows.append([what, form.format(limit), *verdict])
    return table(["", "at most", "measured", ""], rows)


def _at_size(figures: Figures) -> Iterator[Target]:
    for fault in ("crash", "vanish"):
        worst_s = max(figures.split_s("large", OWN_PARTS, fault=fault), default=None)
        yield Target(f"{FAULT_TITLES[fault]}: rescue, start and restore", worst_s, 2, "{:.2f} s")
    redone = [sample.get("steps_redone", float("inf")) for sample in figures.samples("large", "fault")]
    yield Target("steps redone, in the worst fault", max(redone, default=None), 0, "{:.0f}")
    for part, size in SIZES.items():
        pause = ratio(figures.pause_s(part, "snapshots"), figures.copy_s(part))
        yield Target(f"a snapshot's pause at {size}, over a plain copy", pause, 1.5, "{:.2f}x")
    for part, size in SIZES.items():
        rescue = ratio(figures.rescue_s(part), figures.copy_s(part))
        yield Target(f"a rescue at {size}, over a plain copy", rescue, 1.5, "{:.2f}x")
    for how, limit in (("torch.save", 0.1), ("async_save", 1)):
        share = ratio(figures.pause_s("large", "saves"), figures.pause_s("large-ray", "saves", how=how))
        yield Target(f"a checkpoint's pause, over that of `{how}`", share, limit, "{:.2f}x")
    buffers = ratio(figures.value("large", "memory", "buffer_bytes"), figures.value("large", "copy", "state_bytes"))
    # Rounded, since buffers are whole pages and the state also has a few counters.
    yield Target("a store's buffers, over its node's share", buffers and round(buffers, 1), 2, "{:.1f}x")
    for name, what in (("worker_bytes", "a worker's"), ("controller_bytes", "the controller's")):
        yield Target(f"{what} extra memory", ratio(figures.extra_bytes(name), 1e6), 100, "{:.0f} MB")
    yield Target("healthy steps, slower by", figures.slowdown("large", "large-ray"), 0.01, "{:.1%}")


def _small(figures: Figures) -> Iterator[Target]:
    yield Target("small model: healthy steps, slower by", figures.slowdown("small", "small-plain"), 0.01, "{:.1%}")
    for part in ("tiny", "tiny-extras"):
        yield Target(f"added to a tiny step: {TINY[part]}", figures.value(part, "tiny", "added_us"), 100, "{:.0f} µs")
    second_s = figures.value("small", "fault", "downtime_s", fault="double")
    yield Target("small model: a second loss during the restart", second_s, 6, "{:.1f} s")
    lost_s = figures.value("small", "fault", "lost_s", fault="notice")
    yield Target("small model: all time lost to a notice", lost_s, 1, "{:.1f} s")
    for fault in ("crash", "vanish", "freeze", "notice", "double"):
        now, released = (figures.value(part, "fault", "downtime_s", fault=fault) for part in ("small", "small-release"))
        yield Target(f"small model: {FAULT_TITLES[fault]}, over 0.1.0's downtime", ratio(now, released), 1, "{:.2f}x")
