"""Which kind of tracked object a value is, and what `track` refuses."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from raywatch.checkpoint.tensors import leaves
from raywatch.worker.objects import deepspeed
from raywatch.worker.objects.basic import TrackedDict, TrackedModule, TrackedObject
from raywatch.worker.objects.flat import Fsdp1Module, fsdp_handles
from raywatch.worker.objects.generators import adapt_generator
from raywatch.worker.objects.optimizers import TrackedOptimizer
from raywatch.worker.objects.places import Places, is_dtensor
from raywatch.worker.objects.sharded import Sharded, ShardedDict, ShardedModule
from raywatch.worker.objects.sharded_optimizers import ShardedOptimizer, ZeroOptimizer


def adapt_all(targets: dict[str, Any]) -> dict[str, TrackedObject]:
    """Raises TypeError or ValueError for what cannot be tracked."""
    places, found = Places(), dict[str, TrackedObject]()
    for name in targets:
        if not name.isidentifier():
            raise ValueError(f"raywatch.track: {name!r} becomes a file's name, so it must be a Python identifier")
    modules = {name: target for name, target in targets.items() if isinstance(target, nn.Module)}
    for name, module in modules.items():
        if any(nn.parameter.is_lazy(tensor) for tensor in (*module.parameters(), *module.buffers())):
            raise ValueError(f"raywatch.track: {name} has lazy layers. Run one batch through it before tracking it")
        places.learn(module)
    # An optimizer's state lies as its parameters do, so the modules come first.
    for name in sorted(targets, key=lambda name: (not deepspeed.is_engine(targets[name]), name not in modules)):
        if deepspeed.is_engine(targets[name]):
            with _named(name):
                found |= _adapt_engine(name, targets, places)
        elif name not in found:
            found[name] = _adapt(name, targets[name], places)
    for name, each in found.items():
        with _named(name):
            if isinstance(each, Sharded):
                each.chunks()
    return {name: found[name] for name in (*targets, *found)}


def kept_apart(each: TrackedObject) -> TrackedObject:
    """The same object, with each rank holding its own of what they were presumed to hold alike."""
    if isinstance(each, Sharded):
        each.apart = True
        return each
    if isinstance(each, TrackedModule):
        return ShardedModule(each.target, each.places, apart=True)
    return ShardedOptimizer(each.target, each.places, apart=True) if isinstance(each, TrackedOptimizer) else each


@contextlib.contextmanager
def _named(name: str) -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        raise TypeError(f"raywatch.track cannot keep {name}: {error}") from error


def _adapt(name: str, target: Any, places: Places) -> TrackedObject:
    if isinstance(target, DataLoader):
        raise TypeError(f"raywatch.track: {name} is a loader. Leave it out here and loop over state.batches({name})")
    with _named(name):
        if "DeepSpeedOptimizer" in _class_names(target) or "DeepSpeedOptimizerWrapper" in _class_names(target):
            raise TypeError("a DeepSpeed optimizer is kept through its engine. Track that too")
        if isinstance(target, nn.Module):
            return _adapt_module(target, places)
        if isinstance(target, Optimizer):
            return _adapt_optimizer(target, places)
    if callable(getattr(target, "state_dict", None)) and callable(getattr(target, "load_state_dict", None)):
        if any(is_dtensor(leaf) or "ShardedTensor" in _class_names(leaf) for leaf in leaves(target.state_dict())):
            raise TypeError(
                f"raywatch.track cannot keep {name}: its state_dict holds sharded tensors. Track the modules and "
                f"optimizers inside it by names of their own, and other DTensors in a dict"
            )
        return TrackedObject(target)
    if generator := adapt_generator(target):
        return generator
    if isinstance(target, dict):
        if any(hasattr(leaf, "load_state_dict") for leaf in leaves(target)):
            raise TypeError(f"raywatch.track: {name} holds an object with a state_dict. Track it by a name of its own")
        return ShardedDict(target, places) if any(map(is_dtensor, leaves(target))) else TrackedDict(target)
    raise TypeError(
        f"raywatch.track: {name} (of type {type(target).__name__}) has no state_dict and load_state_dict. "
        f"Put numbers and tensors in a dict, and track that"
    )


def _adapt_module(module: nn.Module, places: Places) -> TrackedObject:
    tensors = [*module.parameters(), *module.buffers()]
    kinds = _class_names(*module.modules(), *tensors, *(x for each in module.modules() for x in vars(each).values()))
    if "ShardedTensor" in kinds:
        raise TypeError("it holds a ShardedTensor. Use DTensor, which has replaced that")
    if "DeepSpeedEngine" in kinds or deepspeed.is_partitioned(module):
        raise TypeError("DeepSpeed runs it. Track the engine that deepspeed.initialize returned")
    if fsdp_handles(module):
        return Fsdp1Module(module, places)
    if any(getattr(tensor, "_fsdp_flattened", False) or "FlatParameter" in _class_names(tensor) for tensor in tensors):
        raise TypeError("FullyShardedDataParallel has flattened it. Track the wrapper")
    sharded = "FSDPModule" in kinds or any(places.of(each).is_sharded for each in module.parameters())
    return (ShardedModule if sharded or any(map(is_dtensor, tensors)) else TrackedModule)(module, places)


def _adapt_optimizer(optimizer: Any, places: Places) -> TrackedObject:
    plain = TrackedOptimizer(optimizer, places)
    zero = next((each for each in plain.steppers() if "ZeroRedundancyOptimizer" in _class_names(each)), None)
    if zero is not None and any(map(is_dtensor, plain.parameters())):
        raise TypeError("it is a ZeroRedundancyOptimizer over DTensors, which are sharded already")
    if zero is not None:
        return ZeroOptimizer(zero, places)
    sharded = any(places.of(each).is_sharded for each in plain.parameters())
    return ShardedOptimizer(optimizer, places) if sharded else plain


def _adapt_engine(name: str, targets: dict[str, Any], places: Places) -> dict[str, TrackedObject]:
    engine = targets[name]
    deepspeed.require_supported(engine)
    deepspeed.learn_replicas(engine, places)
    partitioned = deepspeed.is_partitioned(engine.module)
    found = {name: deepspeed.Zero3Module(engine, places) if partitioned else _adapt_module(engine.module, places)}
    if taken := {f"{name}_optimizer", f"{name}_engine"} & targets.keys():
        raise TypeError(f"the name {min(taken)} is needed for a part of the engine. Choose another")
    if deepspeed.trains(engine):
        given = (other for other, target in targets.items() if deepspeed.is_engines_optimizer(target, engine))
        adapt = deepspeed.DeepSpeedOptimizer if deepspeed.is_zero(engine.optimizer) else _adapt_optimizer
        found[next(given, f"{name}_optimizer")] = adapt(engine.optimizer, places)
        found[f"{name}_engine"] = deepspeed.EngineCounters(engine)
    return found


def _class_names(*values: Any) -> set[str]:
    return {base.__name__ for kind in set(map(type, values)) for base in kind.__mro__}
