"""How each kind of tracked object is captured at a boundary, completed into a state, and restored.

A capture is taken on every rank at every step, so it copies only what is small and may change before the next update.
Parameters and optimizer tensors stay where they are until a checkpoint or a rescue needs them.
"""

import copy
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from raywatch.state.tensors import Elsewhere, is_dense, leaves, place, plain, rebuild

OWN_BYTES = 4 << 20
"""So much of one object's tensors is kept for each rank. Past that, all but tiny tensors count as replicated."""
TINY_BYTES = 16 << 10

_SHARDED = {
    "DTensor",
    "DeepSpeedEngine",
    "FSDPModule",
    "FullyShardedDataParallel",
    "ShardedTensor",
    "ZeroRedundancyOptimizer",
}


class Capture(NamedTuple):
    own: Any
    large: Any = None
    watched: Sequence[Tensor] = ()
    """Tensors that were not copied. If torch has counted a write to one since, the capture is spoilt."""
    versions: Sequence[int] = ()

    def spoilt(self) -> bool:
        return any(tensor._version != version for tensor, version in zip(self.watched, self.versions, strict=True))


class TrackedObject:
    """Anything with `state_dict` and `load_state_dict`."""

    copies_large = False

    def __init__(self, target: Any) -> None:
        self.target = target

    def current(self) -> Any:
        return self.target.state_dict()

    def refresh(self) -> None:
        """Forgets what was cached about the object's structure."""

    def capture(self) -> Capture:
        large: list[Tensor] = []
        watched: list[Tensor] = []
        room = OWN_BYTES

        def take(value: Any) -> Any:
            nonlocal room
            if not isinstance(value, Tensor):
                return copy.deepcopy(value)
            size = value.nbytes if is_dense(value) else 0
            if size <= max(room, TINY_BYTES):
                room -= size
                return (value.detach() if value.requires_grad else value).clone()
            if self.copies_large or value.is_inference():
                large.append(value.detach().clone())
            else:
                large.append(value.detach())
                watched.append(large[-1])
            return Elsewhere(value.device.type)

        own = rebuild(self.current(), take)
        return Capture(own, large, watched, [tensor._version for tensor in watched])

    def complete(self, capture: Capture) -> Any:
        """The whole state as it was at the capture. Valid only until the next update."""
        large = iter(capture.large)
        return rebuild(capture.own, lambda leaf: next(large) if isinstance(leaf, Elsewhere) else leaf)

    def weights(self, state: Any) -> Iterator[tuple[str, Any]]:
        """The parts of a state that must be finite. Elsewhere infinity is usual: a mask, the best loss so far."""
        return iter(())

    def differences(self, state: Any) -> list[str]:
        return []

    def restore(self, state: Any, own: Any) -> None:
        self.target.load_state_dict(_merge(own, state))


class TrackedDict(TrackedObject):
    copies_large = True

    def current(self) -> Any:
        return dict(self.target)

    def restore(self, state: Any, own: Any) -> None:
        _refill(self.target, _merge(own, state), set())


class TrackedModule(TrackedObject):
    def __init__(self, target: nn.Module) -> None:
        super().__init__(target)
        self.refresh()

    def refresh(self) -> None:
        # state_dict() is too slow to call at every step, so remember where its entries live.
        entries = self.current()
        homes = {
            id(buffer): (module._buffers, name)
            for module in self.target.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None
        }
        self._keys = list(entries)
        self._parameters = {key: value for key, value in entries.items() if isinstance(value, nn.Parameter)}
        self._watched = [value for value in self._parameters.values() if not value.is_inference()]
        self._has_extras = any(key not in self._parameters and id(entries[key]) not in homes for key in entries)
        self._small, self._large, room = [], [], OWN_BYTES
        for key, value in entries.items():
            if id(value) in homes:
                size = value.nbytes if is_dense(value) else 0
                if size <= max(room, TINY_BYTES):
                    room -= size
                    self._small.append((key, *homes[id(value)]))
                else:
                    self._large.append((key, *homes[id(value)]))

    def current(self) -> dict[str, Any]:
        return {self._bare(key): value for key, value in self.target.state_dict(keep_vars=True).items()}

    def capture(self) -> Capture:
        own, large = _clone_buffers(self._small), _clone_buffers(self._large)
        if self._has_extras:
            for key, value in self.current().items():
                if key not in own and key not in large and key not in self._parameters:
                    (large if isinstance(value, Tensor) else own)[key] = rebuild(value, _private)
        return Capture(own, large, self._watched, [parameter._version for parameter in self._watched])

    def complete(self, capture: Capture) -> Any:
        entries = {**self._parameters, **capture.large, **capture.own}
        return {key: entries[key] for key in self._keys}

    def weights(self, state: Any) -> Iterator[tuple[str, Any]]:
        return ((key, state[key]) for key in self._parameters if key in state)

    def differences(self, state: Any) -> list[str]:
        if not isinstance(state, dict):
            return ["it was no module"]
        now = self.current()
        found = [f"{key} is new" for key in now if key not in state]
        found += [f"{key} is gone" for key in state if key not in now]
        for key in now:
            before, after = getattr(state.get(key), "shape", None), getattr(now[key], "shape", None)
            # Some modules size their buffers as they run, and resize them when they load.
            if key in state and key in self._parameters and before != after:
                found.append(f"{key} had shape {list(before or ())} and now has {list(after or ())}")
        return found

    def restore(self, state: Any, own: Any) -> None:
        entries = self.target.state_dict()  # for its keys and its version metadata
        for key in entries:
            bare = self._bare(key)
            entries[key] = own[bare] if bare in own else state[bare]
        self.target.load_state_dict(entries)

    def _bare(self, key: str) -> str:
        """The key as it would be without DDP and torch.compile, at any depth."""
        module: nn.Module | None = self.target
        parts = []
        for part in key.split("."):
            wrapped = part == "module" and isinstance(module, (DistributedDataParallel, DataParallel))
            if not wrapped and part != "_orig_mod":
                parts.append(part)
            module = module._modules.get(part) if module is not None else None
        return ".".join(parts)


class TrackedOptimizer(TrackedObject):
    def steppers(self) -> list[Optimizer]:
        """The optimizers that run hooks. A wrapper such as Accelerate's leaves that to the one inside."""
        nested = [self.target, getattr(self.target, "optimizer", None), getattr(self.target, "base_optimizer", None)]
        return [each for each in nested if isinstance(each, Optimizer) and "_optimizer_step_pre_hooks" in vars(each)]

    def capture(self) -> Capture:
        return Capture([rebuild({**group, "params": None}, _private) for group in self.target.param_groups])

    def complete(self, capture: Capture) -> Any:
        return self._with_groups(self.current(), capture.own)

    def weights(self, state: Any) -> Iterator[tuple[str, Any]]:
        return ((f"state {index}", leaf) for index, entry in state.get("state", {}).items() for leaf in leaves(entry))

    def differences(self, state: Any) -> list[str]:
        before = [len(group["params"]) for group in state["param_groups"]]
        after = [len(group["params"]) for group in self.target.param_groups]
        return [] if before == after else [f"its groups held {before} parameters and now hold {after}"]

    def restore(self, state: Any, own: Any) -> None:
        # An optimizer adopts the tensors it is given, and these may be read-only shared memory.
        self.target.load_state_dict(self._with_groups(rebuild(state, _private), own))

    @staticmethod
    def _with_groups(state: dict, groups: list[dict]) -> dict:
        pairs = zip(state["param_groups"], groups, strict=True)
        return {**state, "param_groups": [{**group, "params": saved["params"]} for saved, group in pairs]}


def adapt(name: str, target: Any) -> TrackedObject:
    """Raises TypeError or ValueError for what cannot be tracked."""
    if not name.isidentifier():
        raise ValueError(f"raywatch.track: {name!r} becomes a file's name, so it must be a Python identifier")
    if isinstance(target, DataLoader):
        raise TypeError(f"raywatch.track: {name} is a loader. Leave it out here and loop over state.batches({name})")
    _refuse_sharded(name, target)
    if isinstance(target, nn.Module):
        if any(nn.parameter.is_lazy(tensor) for tensor in (*target.parameters(), *target.buffers())):
            raise ValueError(f"raywatch.track: {name} has lazy layers. Run one batch through it before tracking it")
        return TrackedModule(target)
    if isinstance(target, Optimizer):
        return TrackedOptimizer(target)
    if callable(getattr(target, "state_dict", None)) and callable(getattr(target, "load_state_dict", None)):
        return TrackedObject(target)
    if isinstance(target, dict):
        if any(hasattr(leaf, "load_state_dict") for leaf in leaves(target)):
            raise TypeError(f"raywatch.track: {name} holds an object with a state_dict. Track it by a name of its own")
        return TrackedDict(target)
    raise TypeError(
        f"raywatch.track: {name} (of type {type(target).__name__}) has no state_dict and load_state_dict. "
        f"Put numbers and tensors in a dict, and track that"
    )


def _refuse_sharded(name: str, target: Any) -> None:
    parts = [target]
    if isinstance(target, nn.Module):
        parts += [*target.modules(), *target.parameters(), *target.buffers()]
    elif isinstance(target, Optimizer):
        parts += [parameter for group in target.param_groups for parameter in group["params"]]
    elif isinstance(target, dict):
        parts += leaves(target)
    for kind in {base.__name__ for part_type in set(map(type, parts)) for base in part_type.__mro__} & _SHARDED:
        raise TypeError(
            f"raywatch.track: {name} is sharded ({kind}), so no one rank holds all of it. Leave out track(), save with "
            f"ray.train.report(checkpoint=...) and resume with ray.train.get_checkpoint(): FaultTolerantTrainer still "
            f"watches and restarts the run"
        )


def _clone_buffers(slots: list[tuple[str, dict, str]]) -> dict[str, Any]:
    if not slots:
        return {}
    buffers = [home[name].detach() if home[name].requires_grad else home[name] for _, home, name in slots]
    return {slot[0]: clone for slot, clone in zip(slots, torch._foreach_clone(buffers), strict=True)}


def _private(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def _merge(own: Any, state: Any) -> Any:
    """Puts the donor's large tensors back into a rank's own state."""
    if isinstance(own, Elsewhere):
        return place(state, own.device)
    if not any(isinstance(leaf, Elsewhere) for leaf in leaves(own)):
        return own
    if isinstance(own, dict):
        for key in own:
            own[key] = _merge(own[key], state.get(plain(key, _private)))
        return own
    items = [_merge(item, saved) for item, saved in zip(own, state, strict=True)]
    return deque(items, own.maxlen) if isinstance(own, deque) else type(own)(items)


def _refill(live: Any, saved: Any, filled: set[int]) -> Any:
    """Restores in place where it can, since an optimizer or a local variable may hold what is inside."""
    if isinstance(live, Tensor) and isinstance(saved, Tensor):
        alike = (live.shape, live.dtype, live.layout) == (saved.shape, saved.dtype, saved.layout)
        if alike and live.is_leaf and not live.is_inference() and id(live) not in filled:
            filled.add(id(live))  # `dict.fromkeys(names, zero)` starts with one tensor under many keys
            live.detach().copy_(saved)
            return live
    elif isinstance(live, dict) and isinstance(saved, dict):
        entries = {key: _refill(live.get(key), value, filled) for key, value in saved.items()}
        live.clear()
        for key, value in entries.items():
            live[key] = value
        return live
    elif isinstance(live, list) and isinstance(saved, list):
        live[:] = [_refill(live[i] if i < len(live) else None, value, filled) for i, value in enumerate(saved)]
        return live
    return saved
