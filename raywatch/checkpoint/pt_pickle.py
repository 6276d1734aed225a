"""Writes and reads the `data.pkl` of a `.pt` file apart from its tensors' values.

The pickle is joined from pieces that do not refer to each other, so a piece that has not changed can be used again.
"""

import io
import math
import pickle
from collections import Counter
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch.storage import TypedStorage

from raywatch.checkpoint.tensors import ATOMS, Piece, to_bytes

_PROTOCOL = 2  # the only one that `weights_only=True` reads without a warning


def whole(piece: bytes) -> bytes:
    return pickle.PROTO + bytes([_PROTOCOL]) + piece + pickle.STOP


def encode(tree: Any) -> Piece:
    """Pickles what `tensors.plain` has made of a tree, in which each tensor has become a `Piece`."""
    return Piece(_encode(tree))


def _encode(tree: Any) -> bytes:
    kind = type(tree)
    if kind is Piece:
        return tree
    if kind is dict:
        items = b"".join([_encode(key) + _encode(value) for key, value in tree.items()])
        return pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
    if kind is Counter:
        return _dumps(Counter) + _encode((dict(tree),)) + pickle.REDUCE
    if kind in (list, tuple) and not ATOMS.issuperset(map(type, tree)):
        items = pickle.MARK + b"".join(map(_encode, tree))
        return pickle.EMPTY_LIST + items + pickle.APPENDS if kind is list else items + pickle.TUPLE
    return _dumps(tree)


def _dumps(value: Any) -> bytes:
    return pickle.dumps(value, _PROTOCOL)[2:-1]


@lru_cache(maxsize=4096)
def dense_piece(key: str, dtype: torch.dtype, shape: tuple[int, ...]) -> Piece:
    """A contiguous tensor whose values are the record `key`."""
    form = _form(dtype)
    strides = tuple(math.prod(max(size, 1) for size in shape[index + 1 :]) for index in range(len(shape)))
    storage = form.storage + _dumps(key) + _dumps("cpu") + _dumps(math.prod(shape) * form.units)
    arguments = pickle.MARK + storage + pickle.TUPLE + pickle.BINPERSID + _dumps(0)
    arguments += _dumps(tuple(shape)) + _dumps(strides) + form.rest
    return Piece(form.rebuild + pickle.MARK + arguments + pickle.TUPLE + pickle.REDUCE)


class _Form(NamedTuple):
    rebuild: bytes
    storage: bytes
    units: int
    rest: bytes


@cache
def _form(dtype: torch.dtype) -> _Form:
    """How torch itself pickles a tensor of this dtype. The newer dtypes have untyped storages, counted in bytes."""
    rebuild, (storage, _, _, _, *rest) = torch.empty(1, dtype=dtype, device="cpu").__reduce_ex__(_PROTOCOL)
    kind, units = _describe(storage)
    return _Form(_dumps(rebuild), _dumps("storage") + _dumps(kind), units, b"".join(map(_dumps, rest)))


def _describe(storage: Any) -> tuple[type, int]:
    if isinstance(storage, TypedStorage):
        return getattr(torch, storage._pickle_storage_type()), storage._size()
    return torch.UntypedStorage, storage.nbytes()


def odd_piece(tensor: torch.Tensor, add_record: Callable[[bytes], str]) -> Piece:
    """A sparse, quantised or nested tensor on the CPU. `add_record` takes each of its storages and gives its key."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> tuple | None:
            if not isinstance(value, (TypedStorage, torch.UntypedStorage)):
                return None
            memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(getattr(value, "_untyped_storage", value))
            kind, count = _describe(value)
            return "storage", kind, add_record(*to_bytes([memory])), "cpu", count

    stream = io.BytesIO()
    Pickler(stream, _PROTOCOL).dump(tensor)
    return Piece(stream.getvalue()[2:-1])


def decode(pickled: bytes, record: Callable[[str], memoryview]) -> Any:
    """The object, with tensors that are views of the records. Those must be writable."""
    unpickler = _Unpickler(io.BytesIO(pickled))
    unpickler.record = record
    try:
        return unpickler.load()
    finally:
        torch._utils._validate_loaded_sparse_tensors()  # or torch would hold on to them


class _Unpickler(pickle.Unpickler):
    record: Callable[[str], memoryview]

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name.endswith("Storage") and name != "UntypedStorage":
            return torch.serialization.StorageType(name)  # the class itself warns when it is asked for its dtype
        return super().find_class(module, name)

    def persistent_load(self, saved: tuple) -> TypedStorage:
        _, kind, key, _, _ = saved
        data = self.record(key)
        memory = torch.frombuffer(data, dtype=torch.uint8).untyped_storage() if len(data) else torch.UntypedStorage(0)
        dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
        return TypedStorage(wrap_storage=memory, dtype=dtype, _internal=True)
