"""Step time and reported metrics over a run's life, in constant memory."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from raywatch.journal.events import clip

MOST_POINTS = 400
MOST_METRICS = 16


class Series:
    """Points of [time, step, mean]. When they are too many, neighbours merge and each covers twice the time."""

    def __init__(self, stored: Mapping[str, Any] | None = None) -> None:
        self._points: list[list[float]] = [list(point) for point in stored["points"]] if stored else []
        self._span_s: float = stored["span_s"] if stored else 0.05
        self._samples = 0

    def add(self, now: float, step: int, value: float) -> None:
        if self._samples and now - self._points[-1][0] < self._span_s:
            self._samples += 1
            self._points[-1][2] += value / self._samples - self._points[-1][2] / self._samples
            return
        if len(self._points) >= MOST_POINTS:
            pairs = zip(self._points[::2], self._points[1::2], strict=False)
            self._points = [[first[0], first[1], first[2] / 2 + second[2] / 2] for first, second in pairs]
            gaps = sorted(later[0] - earlier[0] for earlier, later in zip(self._points, self._points[1:], strict=False))
            self._span_s = max(self._span_s, gaps[len(gaps) // 2])
        self._points.append([now, step, value])
        self._samples = 1

    def to_dict(self) -> dict[str, Any]:
        return {"span_s": self._span_s, "points": [[round(at, 2), step, value] for at, step, value in self._points]}


class Charts:
    """The series of one run."""

    def __init__(self, stored: Mapping[str, Any] | None = None, latest: Mapping[str, Any] | None = None) -> None:
        self.step_s = Series(stored["step_s"] if stored else None)
        self._metrics = {name: Series(series) for name, series in stored["metrics"].items()} if stored else {}
        self.latest: dict[str, float | None] = dict(latest or {})
        """Each metric's last value, or None if that was not finite."""

    def report(self, now: float, step: int, metrics: Mapping[Any, Any]) -> None:
        for key, raw in metrics.items():
            name, value = clip(str(key), 200), _number(raw)
            if value is None or not self._has_room(name):
                continue
            if name not in self._metrics:
                self._metrics[name] = Series()
            self.latest[name] = value if math.isfinite(value) else None
            if math.isfinite(value):
                self._metrics[name].add(now, step, value)

    def to_dict(self) -> dict[str, Any]:
        return {
            "step_s": self.step_s.to_dict(),
            "metrics": {name: series.to_dict() for name, series in self._metrics.items()},
        }

    def _has_room(self, name: str) -> bool:
        # The loss is what the panel shows first, so other metrics must not crowd it out.
        return name in self._metrics or len(self._metrics) < MOST_METRICS + (4 if "loss" in name.lower() else 0)


def _number(value: Any) -> float | None:
    """A plain, NumPy or torch scalar as a float."""
    try:
        if getattr(value, "ndim", None) == 0:
            value = value.item()
        return float(value) if isinstance(value, Real) and not isinstance(value, bool) else None
    except Exception:  # The user's own object: whatever it raises, it is not a number to chart.
        return None
