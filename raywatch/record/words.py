"""Numbers as people read them."""

from collections.abc import Iterable


def duration(seconds: float) -> str:
    """Such as `11.2 s`, `43 min` or `2 h 5 min`."""
    seconds = max(seconds, 0.0)
    if seconds < 120:
        return f"{seconds:.1f} s"
    minutes = round(seconds / 60)
    if minutes < 120:
        return f"{minutes} min"
    if minutes < 48 * 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes // 1440} d {minutes % 1440 // 60} h"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def rank_list(ranks: Iterable[int], most_spans: int = 6) -> str:
    """Such as `rank 3` or `ranks 0-7, 12`."""
    ordered = sorted(set(ranks))
    spans: list[list[int]] = []
    for rank in ordered:
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    if not spans:
        return ""
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans[:most_spans])
    if hidden := sum(last - first + 1 for first, last in spans[most_spans:]):
        text += f" and {hidden:,} more"
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"
