"""Ray's label selectors: matching them, and narrowing them by node."""

from collections.abc import Collection, Mapping

from raywatch.supervisor.cluster import NODE_ID_LABEL

Selector = tuple[tuple[str, str], ...]
"""A label selector's items, in a form that can be a key."""


def _parse(condition: str) -> tuple[bool, set[str]]:
    negated, values = condition.startswith("!"), condition.removeprefix("!")
    if values.startswith("in(") and values.endswith(")"):
        return negated, {value.strip() for value in values[3:-1].split(",")}
    return negated, {values}


def matches(selector: Selector, labels: Mapping[str, str]) -> bool:
    conditions = ((labels.get(key), *_parse(condition)) for key, condition in selector)
    return all((value in values) != negated for value, negated, values in conditions)


def narrow(selector: Selector, avoid: Collection[str], only: str | None = None) -> dict[str, str]:
    """The user's selector, kept away from the node ids in `avoid`, and held to the node `only` if given."""
    result = dict(selector)
    negated, values = _parse(result[NODE_ID_LABEL]) if NODE_ID_LABEL in result else (True, set())
    if only is not None:
        negated, values = False, {only} if (only in values) != negated else set()
    values = values | set(avoid) if negated else values - set(avoid)
    if values or not negated:
        # An empty list is not allowed. One that names no node waits, as it should.
        result[NODE_ID_LABEL] = f"{'!' if negated else ''}in({','.join(sorted(values)) or 'none'})"
    return result
