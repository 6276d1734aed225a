"""Tensors as bytes in host memory, and the walks over the containers that hold them."""

import copy
import ctypes
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from raywatch.checkpoint.side_stream import SideStream

ATOMS = frozenset({int, float, bool, str, bytes, type(None)})
_PLAIN = ATOMS | {torch.dtype, torch.device, torch.Size}
_CONTAINERS = (dict, list, tuple, deque)

Path = tuple[Any, ...]
"""A tracked name, and the keys and indices that lead to a value below it."""


@dataclass(frozen=True)
class Array:
    """A tensor as a flat NumPy array of bytes, which Ray passes on without a copy whatever the dtype."""

    data: np.ndarray
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def view(cls, tensor: torch.Tensor) -> "Array":
        return cls(byte_view(tensor).numpy(), dtype_name(tensor.dtype), tuple(tensor.shape))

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
        if _is_wrapper(tensor):
            try:
                return Array.view(torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()))
            except Exception:  # It is pickled whole as well, and that is what a run resumes from.
                return f"<{type(tensor).__name__}>"
        if not is_dense(tensor):
            return tensor.detach().to("cpu", copy=True)
        if done := self._done.get(id(tensor)):
            return done[1]
        kind = dtype_name(tensor.dtype), tuple(tensor.shape)
        spare = self._spare.get(kind)
        array = spare.pop() if spare else Array(np.empty(tensor.nbytes, np.uint8), *kind)
        source = bare(tensor)
        if self._side is not None and tensor.is_cuda:
            self._side.copy(source, array.target, self._deadline)
        else:
            array.target.copy_(source)
        self._done[id(tensor)] = tensor, array
        return array

    def once(self, tensor: torch.Tensor) -> torch.Tensor:
        """A dense tensor's values for a moment's use. They take no memory from the old copy."""
        return tensor if tensor.is_cpu else HostCopy(self._side, self._deadline)(tensor).tensor()


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_dense(tensor: torch.Tensor) -> bool:
    """Its values are plain numbers in one block of memory."""
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or _is_wrapper(tensor))


def _is_wrapper(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def bare(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a dense tensor with no subclass and no gradient."""
    if type(tensor) is torch.Tensor and not tensor.requires_grad:
        return tensor
    with torch._C.DisableTorchFunctionSubclass():
        return torch.Tensor.detach(tensor)


def byte_view(tensor: torch.Tensor) -> torch.Tensor:
    """Its values in their logical order, as bytes on its own device. A copy only where they lie in another order."""
    whole = bare(tensor).resolve_conj().resolve_neg().contiguous()
    return whole.as_strided((whole.numel(),), (1,)).view(torch.uint8)


def to_bytes(tensors: list[torch.Tensor]) -> list[bytes]:
    """Each GPU's tensors travel in one copy, for which the host waits. Only the training thread may call it."""
    found: dict[int, torch.Tensor] = {}
    for device in {tensor.device for tensor in tensors if not tensor.is_cpu}:
        there = [tensor for tensor in tensors if tensor.device == device]
        parts = torch.cat([byte_view(tensor) for tensor in there]).cpu().split([tensor.nbytes for tensor in there])
        found.update(zip(map(id, there), parts, strict=True))
    return [_host_bytes(found.get(id(tensor), tensor)) for tensor in tensors]


def _host_bytes(tensor: torch.Tensor) -> bytes:
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        tensor = byte_view(tensor)
    # A fifth of the time that the way through NumPy takes, which counts at every step.
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()).raw if tensor.numel() else b""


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


def walk(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The leaves that the same path also leads to in `plain(tree)`."""
    if isinstance(tree, dict):
        for key, value in tree.items():
            if type(key) in ATOMS:
                yield from walk(value, (*path, key))
    elif type(tree) in _CONTAINERS:
        for index, value in enumerate(tree):
            if type(value) not in ATOMS:
                yield from walk(value, (*path, index))
    else:
        yield path, tree


def label(path: Path) -> str:
    """Such as `sums['tokens']`."""
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])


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
    if isinstance(tree, np.ndarray) and tree.dtype.kind in "biuf" and tree.dtype.isnative and tree.itemsize <= 8:
        return to_host(torch.from_numpy(tree.copy()))
    return f"<{type(tree).__name__}>"


def to_tensors(tree: Any) -> Any:
    views = {id(array): array.tensor() for array in arrays(tree)}
    return rebuild(tree, lambda leaf: views.get(id(leaf), leaf))


def to_arrays(tree: Any) -> Any:
    dense = {id(leaf): Array.view(leaf) for leaf in leaves(tree) if isinstance(leaf, torch.Tensor) and is_dense(leaf)}
    return rebuild(tree, lambda leaf: dense.get(id(leaf), leaf))
