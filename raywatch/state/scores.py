"""The reported metrics that a tracked checkpoint carries, and how good they make it."""

import json
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

_MOST_VALUE_BYTES = 10_000


class Score(NamedTuple):
    """`CheckpointConfig`'s `checkpoint_score_attribute` and `checkpoint_score_order`."""

    attribute: str
    order: str

    def of(self, metrics: Mapping[str, Any] | None) -> float | None:
        """Higher is better. None if the metrics have no such number. As in Ray, "a/b" reaches into a nested dict."""
        value: Any = metrics or {}
        for key in [self.attribute] if self.attribute in value else self.attribute.split("/"):
            value = value.get(key) if isinstance(value, Mapping) else None
        if not isinstance(value, Real) or math.isnan(value):
            return None
        return float(value) if self.order == "max" else -float(value)


def storable(metrics: Mapping[Any, Any]) -> dict[str, Any]:
    """The metrics that fit into a manifest."""
    kept = {}
    for key, value in metrics.items():
        try:
            text = json.dumps(value, default=lambda number: number.item())
        except Exception:  # the user's own object
            continue
        if len(text) <= _MOST_VALUE_BYTES:
            kept[str(key)] = json.loads(text)
    return kept
