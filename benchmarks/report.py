"""Writes the results into docs/benchmarks.md, between its marker comments, and draws docs/downtime.svg."""

import argparse
import re
import sys
from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import tables
from benchmarks.contenders import CONTENDERS
from benchmarks.results import FOLDER, ROOT
from benchmarks.targets import targets

SECTIONS = (
    *(tables.hardware, targets, tables.downtime, tables.split, tables.goodput, tables.healthy, tables.step_cost),
    *(tables.understudy, tables.state_size, tables.scale, tables.soak, tables.calm),
)
_OURS, _PEERS = "#1f6feb", "#8c959f"


def fill_in(page: str, folder: Path) -> str:
    for render in SECTIONS:
        opening, closing = f"<!-- {render.__name__} -->", f"<!-- /{render.__name__} -->"
        if block := re.search(f"{opening}.*?{closing}", page, re.DOTALL):
            page = page.replace(block[0], f"{opening}\n{render(folder)}\n{closing}")
    return page


def plot(folder: Path, path: Path) -> None:
    names = [name for name in CONTENDERS if any(tables.cell(folder, name, fault) for fault in tables.FAULT_TITLES)]
    if not names:
        return
    figure = Figure(figsize=(12, 2 + 0.5 * len(names)), layout="constrained")
    panels = figure.subplots(2, 3, sharey=True).flatten()
    for axes, (fault, title) in zip(panels, tables.FAULT_TITLES.items(), strict=True):
        _draw(axes, folder, fault, names)
        axes.set_title(title, loc="left", fontweight="bold")
    panels[0].set_yticks(range(len(names)), [CONTENDERS[name].title for name in names])
    panels[0].set_ylim(len(names) - 0.4, -0.6)
    figure.supxlabel("Seconds lost: the median, with a line to the worst. Two CPU workers on Gloo.", fontsize=10)
    # So that the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "raywatch"}):
        figure.savefig(path, metadata={"Date": None})


def _draw(axes: Axes, folder: Path, fault: str, names: list[str]) -> None:
    longest = 1.0
    for row, name in enumerate(names):
        samples = tables.cell(folder, name, fault)
        times, words = tables.downtimes(samples), tables.failures(samples)
        if times:
            axes.barh(row, median(times), color=_OURS if CONTENDERS[name].title.startswith("raywatch") else _PEERS)
            axes.plot([median(times), max(times)], [row, row], color="black", linewidth=1)
            words.insert(0, f"{median(times):.1f}")
            longest = max(longest, *times)
        axes.text(max(times, default=0), row, " " + "; ".join(words), va="center", fontsize=9)
    axes.set_xlim(0, 1.2 * longest)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(left=False)


def main(argv: list[str] | None = None) -> int:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--results", type=Path, default=FOLDER, help="the folder of results")
    flags.add_argument("--page", type=Path, default=ROOT / "docs" / "benchmarks.md", help="the plot goes beside it")
    options = flags.parse_args(argv)
    options.page.write_text(fill_in(options.page.read_text(), options.results))
    plot(options.results, options.page.with_name("downtime.svg"))
    print(targets(options.results))
    return 0


if __name__ == "__main__":
    sys.exit(main())
