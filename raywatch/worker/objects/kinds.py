"""Which kind of tracked object a value is, and what `track` refuses."""

from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from raywatch.checkpoint.tensors import leaves
from raywatch.worker.objects.basic import TrackedDict, TrackedModule, TrackedObject
from raywatch.worker.objects.generators import adapt_generator
from raywatch.worker.objects.optimizers import TrackedOptimizer

_SHARDED = {
    "DTensor",
    "DeepSpeedEngine",
    "FSDPModule",
    "FullyShardedDataParallel",
    "ShardedTensor",
    "ZeroRedundancyOptimizer",
}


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
    if generator := adapt_generator(target):
        return generator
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
