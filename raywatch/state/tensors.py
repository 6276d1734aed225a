"""Tensors as bytes in host memory, and the walks over the containers that hold them."""

import copy
import io
import pickle
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from raywatch.state.cuda import SideStream

ATOMS = frozenset({int, float, bool, str, bytes, type(None)})
_PLAIN = ATOMS | {torch.dtype, torch.device, torch.Size}
_CONTAINERS = (dict, list, tuple, deque)


@dataclass(frozen=True)
class Array:
    """A tensor as a flat NumPy array of bytes, which Ray passes on without a copy whatever the dtype."""

    data: np.ndarray
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def view(cls, tensor: torch.Tensor) -> "Array":
        flat = tensor.detach().reshape(-1).contiguous()
        data = flat.view(torch.uint8).numpy() if flat.numel() else np.empty(0, np.uint8)
        return cls(data, _dtype_name(tensor.dtype), tuple(tensor.shape))

    def tensor(self) -> torch.Tensor:
        """A view. Write to it only if `data` is writable."""
        dtype, data = getattr(torch, self.dtype), self.data
        if not data.size:
            return torch.empty(self.shape, dtype=dtype)
        if not data.flags.writeable:  # torch would print a warning, though it is only going to read
            interface = {**data.__array_interface__, "data": (data.ctypes.data, False)}
            data = np.asarray(SimpleNamespace(__array_interface__=interface, owner=data))
        return torch.frombuffer(data, dtype=dtype).view(self.shape)

    @cached_property
    def target(self) -> torch.Tensor:
        """A view for copies to be written to. Making one takes as long as copying 100 KB."""
        with torch.inference_mode(False):
            return self.tensor()

    def __reduce__(self) -> tuple:
        return Array, (self.data, self.dtype, self.shape)


@dataclass(frozen=True)
class Elsewhere:
    """Stands in a rank's own state for a large tensor, which is taken from the donor."""

    device: str


class HostCopy:
    """One copy of tensors to host memory. Tied tensors stay tied."""

    def __init__(self, side: SideStream | None, deadline: float, reuse: Any = None) -> None:
        self._side, self._deadline = side, deadline
        self._done: dict[int, tuple[torch.Tensor, Array]] = {}
        # Writing over an old copy is several times faster than touching new pages.
        self._spare: dict[tuple, list[Array]] = defaultdict(list)
        for array in reversed(arrays(reuse)):
            self._spare[array.dtype, array.shape].append(array)

    def __call__(self, tensor: torch.Tensor) -> Any:
        if not is_dense(tensor):
            return tensor.detach().to("cpu", copy=True)
        if done := self._done.get(id(tensor)):
            return done[1]
        kind = _dtype_name(tensor.dtype), tuple(tensor.shape)
        spare = self._spare.get(kind)
        array = spare.pop() if spare else Array(np.empty(tensor.nbytes, np.uint8), *kind)
        source = tensor.detach() if tensor.requires_grad else tensor
        if self._side is not None and tensor.is_cuda:
            self._side.copy(source, array.target, self._deadline)
        else:
            array.target.copy_(source)
        self._done[id(tensor)] = tensor, array
        return array


@cache
def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized


def is_finite(tensor: torch.Tensor) -> bool:
    if not (is_dense(tensor) and tensor.is_floating_point()) or tensor.element_size() < 2 or not tensor.numel():
        return True
    return all(bound.isfinite() for bound in tensor.detach().aminmax())  # isfinite() would allocate a mask


def rebuild(tree: Any, leaf: Callable[[Any], Any]) -> Any:
    """Copies the containers, keeping their types, with `leaf` applied to all in them but numbers and text."""
    kind = type(tree)
    if kind in ATOMS:
        return tree
    if isinstance(tree, dict):
        result = tree.copy() if kind is dict else copy.copy(tree)
        for key, value in tree.items():
            if type(value) not in ATOMS:
                result[key] = rebuild(value, leaf)
        return result
    if kind in (list, tuple, deque):
        items = tree if ATOMS.issuperset(map(type, tree)) else [rebuild(item, leaf) for item in tree]
        return deque(items, tree.maxlen) if kind is deque else kind(items)
    return leaf(tree)


def leaves(tree: Any) -> Iterator[Any]:
    if not isinstance(tree, _CONTAINERS):
        yield tree
        return
    for item in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(item, _CONTAINERS):
            yield from leaves(item)
        else:
            yield item


def arrays(tree: Any) -> list[Array]:
    return list({id(leaf): leaf for leaf in leaves(tree) if type(leaf) is Array}.values())


def plain(tree: Any, to_host: Callable[[torch.Tensor], Any]) -> Any:
    """The tree in types that `torch.load(weights_only=True)` accepts. Any other object becomes its class's name."""
    if type(tree) in _PLAIN:
        return tree
    if isinstance(tree, torch.Tensor):
        return to_host(tree)
    if isinstance(tree, (dict, Mapping)):
        items = {plain(key, to_host): plain(value, to_host) for key, value in tree.items()}
        return Counter(items) if type(tree) is Counter else items
    if isinstance(tree, (tuple, list, deque, set)):
        return (tuple if isinstance(tree, tuple) else list)(plain(item, to_host) for item in tree)
    if isinstance(tree, np.generic) and type(tree.item()) in ATOMS:
        return tree.item()
    if isinstance(tree, np.ndarray) and tree.dtype.kind in "biuf":
        return to_host(torch.from_numpy(tree.copy()))
    return f"<{type(tree).__name__}>"


def to_tensors(tree: Any) -> Any:
    views = {id(array): array.tensor() for array in arrays(tree)}
    return rebuild(tree, lambda leaf: views.get(id(leaf), leaf))


def to_arrays(tree: Any) -> Any:
    dense = {id(leaf): Array.view(leaf) for leaf in leaves(tree) if isinstance(leaf, torch.Tensor) and is_dense(leaf)}
    return rebuild(tree, lambda leaf: dense.get(id(leaf), leaf))


def place(tensor: torch.Tensor, device: str) -> torch.Tensor:
    """A private copy on this process's device of that type, or on the CPU if it has none."""
    accelerator = torch.accelerator.current_accelerator(check_available=True) if device != "cpu" else None
    return tensor.to(device if accelerator is not None and accelerator.type == device else "cpu", copy=True)


def dumps(tree: Any, to_host: HostCopy) -> bytes:
    """Pickles without naming a class of raywatch's or a device's index, so that it opens anywhere and later."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> tuple | None:
            if isinstance(value, Elsewhere):
                return ("elsewhere", value.device)
            if isinstance(value, torch.Tensor) and is_dense(value):
                array = to_host(value)
                return ("tensor", value.device.type, array.dtype, array.shape, array.data.tobytes())
            return None

    stream = io.BytesIO()
    Pickler(stream, protocol=4).dump(tree)
    return stream.getvalue()


def loads(pickled: bytes) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, saved: tuple) -> Any:
            if saved[0] == "elsewhere":
                return Elsewhere(saved[1])
            _, device, dtype, shape, data = saved
            return place(Array(np.frombuffer(data, np.uint8), dtype, shape).tensor(), device)

    return Unpickler(io.BytesIO(pickled)).load()
