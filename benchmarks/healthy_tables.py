"""What raywatch costs healthy steps with the frameworks, Ray Data and a GPU, as Markdown tables."""

from pathlib import Path

from benchmarks.results import Results, Sample
from benchmarks.tables import Row, marked, origin, shown, table
from benchmarks.turns import standard_error

FRAMEWORKS = {"huggingface": "Hugging Face", "lightning": "Lightning"}
READINGS = {"parquet": "reading Parquet", "memory": "reading memory", "training": "also training"}
_MOST_FRAMEWORK, _MOST_READING, _MOST_LOOP = 0.015, 0.03, 0.01


def _row(title: str, ours_s: float, theirs_s: float, difference: str) -> Row:
    return [title, shown(ours_s, 1, 1e-3), shown(theirs_s, 1, 1e-3), difference]


def _difference(slowdown: float, error: float, most: float) -> str:
    return marked(f"{slowdown:+.1%} ±{error:.1%}", slowdown < most)


def _reading(sample: Sample) -> Row:
    error = standard_error(sample["rounds_s"]["raywatch"], sample["rounds_s"]["ray"])
    difference = _difference(sample["slowdown"], error, _MOST_READING)
    return _row(READINGS[sample["case"]], sample["raywatch_s"], sample["ray_s"], difference)


def frameworks(folder: Path) -> str:
    rows = [
        _row(title, s["raywatch_s"], s["ray_train_s"], _difference(s["slowdown"], s["error"], _MOST_FRAMEWORK))
        for name, title in FRAMEWORKS.items()
        for s in Results(folder, name).samples()
    ]
    data = Results(folder, "ray_data").samples()
    rows += [_reading(sample) for sample in data if sample["case"] in READINGS]
    text = table(["ms", "raywatch", "Ray Train", "difference"], rows)
    settling = [
        f"{title} {s['settling_slowdown']:+.0%} for {s['settling_s']:.0f} s"
        for name, title in FRAMEWORKS.items()
        for s in Results(folder, name).samples()
    ]
    text += f"\n\nWhile the understudies imported, the median step was: {', '.join(settling)}." if settling else ""
    if positions := [sample for sample in data if "position_bytes" in sample]:
        sizes, ranks = ("/".join(f"{s[name]:,}" for s in positions) for name in ("position_bytes", "ranks"))
        text += f"\n\nAt 100 million rows, the saved position takes {sizes} bytes for {ranks} ranks."
    return text + origin(folder, *FRAMEWORKS, "ray_data")


def gpu(folder: Path) -> str:
    cells, rows = {sample["cell"]: sample for sample in Results(folder, "gpu").samples()}, []
    for job, title in {"loop": "hand-written loop", **FRAMEWORKS}.items():
        if (ours := cells.get(f"{job} raywatch")) and (theirs := cells.get(f"{job} ray-train")):
            slowdown, most = ours["step_s"] / theirs["step_s"] - 1, _MOST_LOOP if job == "loop" else _MOST_FRAMEWORK
            rows.append(_row(title, ours["step_s"], theirs["step_s"], marked(f"{slowdown:+.1%}", slowdown < most)))
    runs = " and ".join(dict.fromkeys(f"{each['steps']} steps on one {each['gpu']}" for each in cells.values()))
    return table(["ms", "raywatch", "Ray Train", "difference"], rows) + (f"\n\nThe mean of {runs}." if rows else "")
