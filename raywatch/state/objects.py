"""How each kind of tracked object is captured at a boundary, completed into a state, and restored.

An object has a part that is the rank's own, which is pickled on every rank at every step, and a part that all ranks
share: parameters and optimizer tensors. Those stay where they are until a checkpoint or a rescue needs them.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from raywatch.state.refill import refill
from raywatch.state.tensors import is_dense, leaves, rebuild

_SHARDED = {
    "DTensor",
    "DeepSpeedEngine",
    "FSDPModule",
    "FullyShardedDataParallel",
    "ShardedTensor",
    "ZeroRedundancyOptimizer",
}


class TrackedObject:
    """Anything with `state_dict` and `load_state_dict`."""

    changes_in_step = False
    """Its large tensors may be written at any time, so they are cloned at each boundary."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def current(self) -> Any:
        return self.target.state_dict()

    def refresh(self) -> None:
        """Forgets what was cached about the object's structure."""

    def own(self) -> Any:
        return self.current()

    def shared(self) -> Any:
        """Valid only until the next update."""
        return None

    def watched(self) -> list[Tensor]:
        """The shared tensors that a loop might write outside an optimizer's step."""
        return []

    def complete(self, own: Any, shared: Any) -> Any:
        """The state as `<name>.pt` has it."""
        return own

    def weights(self, state: Any) -> Iterator[tuple[str, Any]]:
        """The parts of a state that must be finite. Elsewhere infinity is usual: a mask, the best loss so far."""
        return iter(())

    def differences(self, state: Any) -> list[str]:
        return []

    def restore(self, own: Any, shared: Any) -> None:
        self.target.load_state_dict(own)

    def restore_recast(self, own: Any, shared: Any) -> None:
        """The user has changed the model's dtype since, and all that follows it must be cast too."""
        self.restore(own, shared)


class TrackedDict(TrackedObject):
    changes_in_step = True

    def current(self) -> Any:
        return dict(self.target)

    def restore(self, own: Any, shared: Any) -> None:
        refill(self.target, own)


class TrackedModule(TrackedObject):
    changes_in_step = True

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
        self._watched: list[Tensor] = [
            value for value in self._parameters.values() if is_dense(value) and not value.is_inference()
        ]
        self._buffers = {key: homes[id(value)] for key, value in entries.items() if id(value) in homes}

    def current(self) -> dict[str, Any]:
        return {self._bare(key): value for key, value in self.target.state_dict(keep_vars=True).items()}

    def own(self) -> Any:
        if len(self._keys) == len(self._parameters) + len(self._buffers):
            return {key: home[name] for key, (home, name) in self._buffers.items()}
        return {key: value for key, value in self.current().items() if key not in self._parameters}

    def shared(self) -> Any:
        return self._parameters

    def watched(self) -> list[Tensor]:
        return self._watched

    def complete(self, own: Any, shared: Any) -> Any:
        entries = {**shared, **own}
        return {key: entries[key] for key in self._keys}

    def weights(self, state: Any) -> Iterator[tuple[str, Any]]:
        return ((key, state[key]) for key in self._parameters if key in state)

    @property
    def synchronised(self) -> bool:
        return any(isinstance(module, DistributedDataParallel) for module in self.target.modules())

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

    def restore(self, own: Any, shared: Any) -> None:
        # A module may have put another tensor in a buffer's place, which a copy into the first one would not undo.
        buffers = {key: home[name] for key, (home, name) in self._buffers.items() if key in own}
        moved = {key: own[key].to(buffer.device) for key, buffer in buffers.items()}
        for key, value in refill(buffers, moved).items():
            home, name = self._buffers[key]
            home[name] = own[key] = value
        self.restore_recast(own, shared)

    def has_other_dtypes(self, state: Any) -> bool:
        return any(getattr(state[key], "dtype", value.dtype) != value.dtype for key, value in self._parameters.items())

    def restore_recast(self, own: Any, shared: Any) -> None:
        saved = {**shared, **own}
        entries = self.target.state_dict(keep_vars=True)  # for its keys and its version metadata
        for key in entries:
            entries[key] = saved[self._bare(key)]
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

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.target.param_groups for parameter in group["params"]]

    def own(self) -> Any:
        return [{**group, "params": None} for group in self.target.param_groups]

    def shared(self) -> Any:
        state = self.current()
        return {**state, "param_groups": [{"params": group["params"]} for group in state["param_groups"]]}

    def complete(self, own: Any, shared: Any) -> Any:
        pairs = zip(shared["param_groups"], own, strict=True)
        return {**shared, "param_groups": [{**group, "params": saved["params"]} for saved, group in pairs]}

    def weights(self, state: Any) -> Iterator[tuple[str, Any]]:
        return ((f"state {index}", leaf) for index, entry in state.get("state", {}).items() for leaf in leaves(entry))

    def differences(self, state: Any) -> list[str]:
        before = [len(group["params"]) for group in state["param_groups"]]
        after = [len(group["params"]) for group in self.target.param_groups]
        return [] if before == after else [f"its groups held {before} parameters and now hold {after}"]

    def own_copy(self, state: Any) -> Any:
        """For a checkpoint that has no strides: an optimizer's tensor lies in memory as its parameter does."""
        indices = (index for group in state["param_groups"] for index in group["params"])
        parameters = dict(zip(indices, self.parameters(), strict=True))

        def like(parameter: Tensor | None, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if parameter is None or parameter.shape != value.shape or not is_dense(value) or not is_dense(parameter):
                return value.clone()
            return torch.empty_like(parameter, dtype=value.dtype).copy_(value)

        entries = {
            key: rebuild(each, partial(like, parameters.get(key))) for key, each in state.get("state", {}).items()
        }
        return {key: entries if key == "state" else rebuild(each, partial(like, None)) for key, each in state.items()}

    def restore_recast(self, own: Any, shared: Any) -> None:
        self.target.load_state_dict(self.complete(own, shared))

    def restore(self, own: Any, shared: Any) -> None:
        state, live = self.complete(own, shared), getattr(self.target, "state", None)
        holder = next((each for each in self.steppers() if each.state is live), None)
        if holder is None or type(holder).state_dict is not Optimizer.state_dict:
            self.target.load_state_dict(state)
            return
        # torch's loading casts all state to the parameter's dtype, and takes text and objects apart as iterables.
        # So it gets only what it can digest, and the exact state is put in afterwards.
        before = dict(holder.state)
        digestible = {index: _digestible(entry) for index, entry in state["state"].items()}
        self.target.load_state_dict({**state, "state": digestible})
        indices = (index for group in state["param_groups"] for index in group["params"])
        keys = dict(zip(indices, self.parameters(), strict=True))
        exact = {keys.get(index, index): entry for index, entry in state["state"].items()}
        for key, entry in exact.items():
            _follow_device(entry, holder.state.get(key))
        holder.state.update(refill(before if type(holder).load_state_dict is _LOAD else dict(holder.state), exact))


_LOAD = Optimizer.load_state_dict


def _digestible(entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    kept = (Tensor, int, float, type(None))
    return {
        key: value
        for key, value in entry.items()
        if isinstance(value, kept) or (type(value) is list and all(isinstance(item, kept) for item in value))
    }


def _follow_device(entry: Any, loaded: Any) -> None:
    """torch knows on which device each piece of state belongs, also where the run was on another one before."""
    if isinstance(entry, dict) and isinstance(loaded, dict):
        for key, value in entry.items():
            if isinstance(value, Tensor) and isinstance(loaded.get(key), Tensor):
                entry[key] = value.to(loaded[key].device)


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
