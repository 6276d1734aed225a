"""Works out a rank's own state when it was not saved at the snapshot's step: the rank failed, or it is new."""

import contextlib
import reprlib
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from raywatch.checkpoint.snapshot import Own, Position
from raywatch.checkpoint.tensors import Path, byte_view, from_bytes, is_dense, label
from raywatch.diagnose.words import format_ranks
from raywatch.worker.objects.basic import TrackedDict, TrackedModule
from raywatch.worker.objects.group import Group
from raywatch.worker.objects.optimizers import TrackedOptimizer
from raywatch.worker.objects.pickles import Dump, Elsewhere, fill, loads
from raywatch.worker.saved_chunks import SavedObject

_MOST_NAMED = 6


@dataclass(frozen=True)
class Values:
    """A `Snapshot` as one rank has opened it. Its tensors are views of the store's memory."""

    position: Position
    states: dict[str, Any]
    """By tracked name, the state as `<name>.pt` has it."""
    optimizers: dict[str, str]
    common: bytes
    ranks: Mapping[int, Own]
    exact: bytes | None
    metrics: Mapping[str, Any] | None
    updated: bool
    large: Mapping[str, memoryview]
    """This rank's own large values, by their labels."""
    sharded: Mapping[str, SavedObject]


class _Absent:
    """A key that is not there."""


class _Lost:
    """A large tensor whose values never left the node."""


class _Different:
    """A large tensor that is one rank's own, where only its being so matters."""


def own_state(group: Group, snapshot: Values, rank: int) -> tuple[dict[str, Any], str]:
    """The rank's own part of each tracked object, and what the user must be told of it."""
    own = snapshot.ranks.get(rank)
    if own is not None and own.state is not None and own.older is None:
        return _load(own, snapshot.large), ""
    tree, now = loads(snapshot.common), _current_ranks(snapshot)
    if own is None or own.state is None or own.older is None:
        # A model's statistics and an optimizer's settings are better copied than begun again.
        for path in _differing(list(now.values())):
            value = _get({path[0]: group.objects[path[0]].own()} if path[0] in group.objects else {}, path)
            needed = value is _Absent and all(_get(other, path) is not _Absent for other in now.values())
            if not _is_copied(group, path) and not needed:
                _put(tree, path, value)
        lost = rank < snapshot.position.world_size
        return tree, f"rank {rank}'s own values were lost, so it has those that were alike on the others" * lost
    then = [_outline(own), loads(own.older.peer, on_device=False)]
    paths, mine = list(dict.fromkeys([*_differing(then), *_differing(list(now.values()))])), _load(own, snapshot.large)
    # Sums that were reset a moment ago look alike too, so the user hears of what has changed since.
    in_dicts = (path for path in _differing([tree, then[1]]) if isinstance(group.objects.get(path[0]), TrackedDict))
    taken = [path for path in in_dicts if not any(path[: len(each)] == each for each in paths)]
    for path in paths:
        value = _get(mine, path)
        _put(tree, path, _get({path[0]: group.objects[path[0]].own()}, path) if _has_lost_part(value) else value)
    large = any(label(path) in own.large for path in paths)
    parts = [f"its own {_listed(paths)} of then{' (large values as last saved)' * large}"] * bool(paths)
    parts += [f"a peer's {_listed(taken)}, alike until then"] * bool(taken)
    return tree, f"rank {rank} left no state after step {own.older.step:,}: it has {', and '.join(parts)}" * bool(parts)


def describe_resize(group: Group, snapshot: Values, world_size: int) -> str:
    """What became of the values that a sum over the ranks may rest on. Call it before the group is restored."""
    before = snapshot.position.world_size
    if world_size == before:
        return ""
    trees = {rank: _outline(own) for rank, own in snapshot.ranks.items() if own.state and rank < before}
    differing = _differing(list(_current_ranks(snapshot).values()))
    common = loads(snapshot.common, on_device=False)
    dicts = {name: each.own() for name, each in group.objects.items() if isinstance(each, TrackedDict)}
    changed = [path for path in _differing([{name: common[name] for name in dicts}, dicts]) if path not in differing]
    own = [path for path in differing if not _is_copied(group, path)]
    if world_size < before:
        gone = range(world_size, before)
        differing = _differing([*trees.values(), common])
        paths = [*(path for path in differing if not _is_copied(group, path)), *changed]
        values = [label(path) + _numbers([_get(trees.get(rank, common), path) for rank in gone]) for path in paths]
        values = list(dict.fromkeys(values))
        return f"{format_ranks(gone)} left, and a sum over the ranks no longer has its {_joined(values)}" * bool(paths)
    copied = [*changed, *(path for path in differing if path not in own)]
    parts = [f"its initial {_listed(own)}, which differed between the ranks"] * bool(own)
    parts += [f"a copy of {_listed(copied)}, which a sum over the ranks now counts again"] * bool(copied)
    return f"each new rank starts with {', and with '.join(parts)}" * bool(parts)


def _is_copied(group: Group, path: Path) -> bool:
    return isinstance(group.objects.get(path[0]), (TrackedModule, TrackedOptimizer))


def _current_ranks(snapshot: Values) -> dict[int, Any]:
    """The own states that are of the snapshot's step. Equal ones are there once."""
    current = {(own.state, *own.large): rank for rank, own in snapshot.ranks.items() if own.state and not own.older}
    return {rank: _outline(snapshot.ranks[rank]) for rank in current.values()}


def _load(own: Own, large: Mapping[str, memoryview]) -> dict[str, Any]:
    def place(path: Path, tensor: Elsewhere) -> Any:
        if label(path) not in own.large or tensor.kind is None:
            return tensor
        data, (dtype, shape) = large.get(label(path)), tensor.kind
        if data is None or len(data) != torch.Size(shape).numel() * getattr(torch, dtype).itemsize:
            return _Lost
        return tensor.place(from_bytes(data, dtype, shape))

    return fill(loads(own.state or b""), place)


def _outline(own: Own) -> dict[str, Any]:
    tree = loads(own.state or b"", on_device=False)
    return fill(tree, lambda path, tensor: _Different() if label(path) in own.large else tensor)


def _differing(trees: list[Any]) -> list[Path]:
    return list(_walk_differences(trees, ()))


def _walk_differences(trees: list[Any], path: Path) -> Iterator[Path]:
    if all(isinstance(tree, dict) for tree in trees):
        for key in dict.fromkeys(key for tree in trees for key in tree):
            yield from _walk_differences([tree.get(key, _Absent) for tree in trees], (*path, key))
    elif not all(_same(trees[0], other) for other in trees[1:] or trees):
        yield path


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other) or isinstance(one, _Different):
        return False
    if isinstance(one, Elsewhere):
        return True
    if isinstance(one, Tensor) and is_dense(one):
        return (one.shape, one.dtype) == (other.shape, other.dtype) and byte_view(one).cpu().equal(
            byte_view(other).cpu()
        )
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_same(value, other[key]) for key, value in one.items())
    if isinstance(one, (list, tuple, deque)):
        return len(one) == len(other) and all(map(_same, one, other))
    with contextlib.suppress(Exception):  # the user's own object
        if one == other:
            return True
    return Dump(one).finish() == Dump(other).finish()


def _has_lost_part(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple, deque)) else ()
    return value is _Lost or any(map(_has_lost_part, items))


def _get(tree: Any, path: Path) -> Any:
    for key in path:
        tree = tree.get(key, _Absent) if isinstance(tree, dict) else _Absent
    return tree


def _put(tree: Any, path: Path, value: Any) -> None:
    parent = _get(tree, path[:-1])
    if isinstance(parent, dict) and value is _Absent:
        parent.pop(path[-1], None)
    elif isinstance(parent, dict):
        parent[path[-1]] = value


def _numbers(values: list[Any]) -> str:
    """Text may be a secret, so only numbers are shown."""
    items = [value.item() if isinstance(value, Tensor) and value.numel() == 1 else value for value in values]
    return f" ({reprlib.repr(items)[1:-1]})" if all(type(item) in (int, float) for item in items) else ""


def _listed(paths: list[Path]) -> str:
    return _joined([label(path) for path in paths])


def _joined(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else "")
