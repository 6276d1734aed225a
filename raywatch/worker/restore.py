"""Copies a snapshot out of the node's store into the tracked objects."""

import operator
from collections import Counter
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from raywatch.checkpoint.layout import ObjectLayout, SnapshotLayout
from raywatch.checkpoint.pt_pickle import decode
from raywatch.checkpoint.snapshot import Shard, Snapshot
from raywatch.checkpoint.tensors import Path, is_dense, leaves, walk
from raywatch.diagnose.causes import Cause
from raywatch.messages.link import KnownFault, Link
from raywatch.messages.snapshots import Need
from raywatch.node.store_client import open_shards
from raywatch.worker.objects import leftovers
from raywatch.worker.objects.basic import TrackedModule
from raywatch.worker.objects.group import Group
from raywatch.worker.objects.merge import Values, own_state
from raywatch.worker.objects.optimizers import TrackedOptimizer
from raywatch.worker.objects.pickles import Elsewhere, fill, is_plain, loads, write
from raywatch.worker.objects.places import local
from raywatch.worker.objects.sharded import ShardedModule
from raywatch.worker.saved_chunks import SavedPortions


def open_snapshot(link: Link, snapshot: Snapshot) -> Values:
    """Waits for the shards to reach this node. The store keeps them until the last tensor of the result has gone."""
    own = snapshot.ranks.get(link.rank)
    large = {label: shard for label, shard in own.large.items() if shard} if own else {}
    content, *views = _open(link, snapshot, [snapshot.layout, *snapshot.parts, *large.values()])
    portions = SavedPortions(snapshot, link.rank, link.world_size, partial(_ask_for, link, snapshot))

    def record(within: ObjectLayout, key: str) -> memoryview:
        found = within.records[key]
        return memoryview(bytearray(found)) if isinstance(found, bytes) else views[found[0]][found[1] :][: found[2]]

    layout = SnapshotLayout.from_bytes(content)
    with torch.inference_mode(False):
        states = {name: decode(each.pickled, partial(record, each)) for name, each in layout.objects.items()}
    about = snapshot.optimizers, snapshot.common, snapshot.ranks, layout.exact, snapshot.metrics, snapshot.updated
    own_views = dict(zip(large, views[len(snapshot.parts) :], strict=True))
    return Values(snapshot.position, states, *about, own_views, {name: portions.of(name) for name in snapshot.sharded})


def _ask_for(link: Link, snapshot: Snapshot, shards: Sequence[Shard]) -> list[memoryview]:
    link.send(Need(tuple(shards)))
    return _open(link, snapshot, shards)


def _open(link: Link, snapshot: Snapshot, shards: Sequence[Shard]) -> list[memoryview]:
    try:
        return open_shards(link.folder, shards)
    except OSError as error:
        message = f"the state of step {snapshot.position.step:,} did not reach rank {link.rank}'s node: {error}"
        raise KnownFault(message, Cause.NETWORK, lasting=False) from None


def require_alike(group: Group, values: Values) -> None:
    """Raises ValueError if the snapshot is of another model."""
    saved = [name for name in values.states if name != leftovers.NAME]
    found = [f"{name} was not tracked before" for name in group.names if name not in saved]
    found += [f"{name} is no longer tracked" for name in saved if name not in group.names]
    for name in (name for name in group.names if name in saved):
        before, now = values.optimizers.get(name), group.classes.get(name)
        if before != now:
            found.append(f"{name} was {before or 'no optimizer'} and is now {now or 'no optimizer'}")
        elif (name in values.sharded) != (name in group.sharded):
            found.append(f"{name} {'is no longer' if name in values.sharded else 'is now'} sharded")
        elif name in group.sharded:
            found += [f"{name}: {what}" for what in group.sharded[name].differences(values.sharded[name])]
        else:
            found += [f"{name}: {what}" for what in group.objects[name].differences(values.states[name])]
    if found:
        more = f"; and {len(found) - 10} more" if len(found) > 10 else ""
        raise ValueError(
            f"This run's checkpoint (step {values.position.step:,}) is of another model: {'; '.join(found[:10])}"
            f"{more}. Nothing was overwritten. Give the run another name with RunConfig(name=...)"
        )


def restore(group: Group, values: Values, rank: int) -> str:
    """Restores every tracked object. Returns what the user must be told of the rank's own state."""
    own, note = own_state(group, values, rank)
    modules = {name: each for name, each in group.objects.items() if isinstance(each, TrackedModule)}
    recast = any(each.has_other_dtypes(values.states[name]) for name, each in modules.items())
    shared = _shared(group, values)
    for name, each in group.objects.items():
        if name in own:
            mine = fill(own[name], lambda path, tensor: tensor.place(_saved(values, path)), (name,))
            (each.restore_recast if recast else each.restore)(mine, shared.get(name))
    group.refresh()
    return note


def restore_update(group: Group, values: Values, optimizer: str) -> None:
    """Restores only this optimizer's state and the parameters that it steps, in place."""
    stepped = {id(local(each)) for each in group.optimizers[optimizer].parameters()}
    for name, shared in _shared(group, values, only=optimizer).items():
        each = group.objects[name]
        if isinstance(each, ShardedModule):
            shared.fill([chunk for chunk in each.chunks() if id(chunk.tensor) in stepped])
        elif isinstance(each, TrackedModule):
            for key, parameter in each.shared().items():
                if id(parameter) in stepped:
                    write(parameter, shared[key])
        elif name == optimizer:
            groups = list(each.target.param_groups)  # Loading makes new ones, and the loop may hold these.
            each.restore(each.own(), shared)
            each.target.param_groups[:] = groups


def _saved(values: Values, path: Path) -> Any:
    return reduce(operator.getitem, path, values.states)


def _optimizer_tensors(group: Group) -> dict[Path, Tensor]:
    """Those that share their memory with no other, and with no parameter."""
    states = {name: each.shared() for name, each in group.optimizers.items()}
    found = {path: leaf for path, leaf in walk(states) if type(leaf) is Tensor and is_plain(leaf)}
    parameters = (parameter for each in group.optimizers.values() for parameter in each.parameters())
    others = [leaf for leaf in (*leaves(states), *parameters) if isinstance(leaf, Tensor) and is_dense(leaf)]
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in others)
    return {path: tensor for path, tensor in found.items() if users[tensor.untyped_storage().data_ptr()] == 1}


def _shared(group: Group, values: Values, only: str | None = None) -> dict[str, Any]:
    """Each module's parameters, as views of the store, and each optimizer's state, in memory of its own."""
    present = _optimizer_tensors(group)  # These take the values in place, which needs no fresh memory.

    def place(path: Path, tensor: Elsewhere) -> Tensor:
        return tensor.place(_saved(values, path), present.get(path))

    wanted = [name for name in group.objects if only in (None, name) or name not in group.optimizers]
    exact = loads(values.exact) if values.exact else {}
    exact = fill({name: exact[name] for name in wanted if name in exact}, place)
    shared: dict[str, Any] = {}
    for name, each in group.objects.items():
        if name in values.sharded:
            shared[name] = values.sharded[name]
        elif isinstance(each, TrackedModule):
            shared[name] = {**values.states[name], **exact.get(name, {})}
        elif isinstance(each, TrackedOptimizer) and name in wanted:
            shared[name] = exact.get(name) or each.own_copy(values.states[name])
    return shared
