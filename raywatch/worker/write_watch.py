"""Notices that tensors have been written, from torch's counts and from a few of their values."""

from collections.abc import Callable
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raywatch.checkpoint.tensors import to_bytes
from raywatch.worker.fingerprints import by_kind, diagonal

_VALUES = 64
_version, _address = attrgetter("_version"), Tensor.data_ptr

ToHost = Callable[[Tensor], Tensor]


class _Sampler:
    """Takes the same few values of some tensors of one dtype and device, in one operation."""

    def __init__(self, tensors: list[Tensor], indices: list[int]) -> None:
        self.indices = indices
        self._views = views = [diagonal(tensors[index], _VALUES) for index in indices]
        self.sizes = [view.nbytes for view in views]
        self._memory: np.ndarray | None = None
        size = views[0].element_size()
        if views[0].is_cpu and size <= 8 and any(self.sizes) and not any(view.data_ptr() % size for view in views):
            # torch takes ten times as long to join the views as NumPy does to pick the values by their addresses.
            # `_views` keeps their memory alive, and what lies between them is never read.
            places = np.concatenate([each.data_ptr() // size + each.stride(0) * np.arange(len(each)) for each in views])
            first, last = int(places.min()), int(places.max())
            about = {"version": 3, "shape": (last - first + 1,), "typestr": f"=u{size}", "data": (first * size, True)}
            self._memory, self._places = np.asarray(SimpleNamespace(__array_interface__=about)), places - first

    def take(self) -> Any:
        return torch.cat(self._views) if self._memory is None else self._memory[self._places]


class Reading(NamedTuple):
    """Tensors that were not copied at a boundary, and enough of them to tell later that they have been written."""

    tensors: list[Tensor]
    versions: list[int]
    addresses: list[int]
    samples: list[tuple[_Sampler, Any]]

    def written(self) -> bool:
        """torch counts no write through `.data`, and none by a fused optimizer."""
        return self.versions != list(map(_version, self.tensors)) or self.addresses != list(map(_address, self.tensors))

    def of_values_only(self) -> "Reading":
        """Overlooks the writes so far that have left the sampled values as they were."""
        return self._replace(versions=list(map(_version, self.tensors)), addresses=list(map(_address, self.tensors)))

    def changed_since(self, earlier: "Reading", to_host: ToHost) -> list[Tensor]:
        """The tensors that were written between two readings of the same list."""
        if self._forms() != earlier._forms():
            return self.tensors
        stamps = (zip(each.versions, each.addresses, strict=True) for each in (self, earlier))
        changed = {index for index, (now, then) in enumerate(zip(*stamps, strict=True)) if now != then}
        for (sampler, now), (_, then) in zip(self.samples, earlier.samples, strict=True):
            one, other, start = _as_bytes(now, to_host), _as_bytes(then, to_host), 0
            for index, size in zip(sampler.indices, sampler.sizes, strict=True) if one != other else ():
                if one[start : start + size] != other[start : start + size]:
                    changed.add(index)
                start += size
        return [self.tensors[index] for index in changed]

    def _forms(self) -> list[tuple[list[int], list[int]]]:
        return [(sampler.indices, sampler.sizes) for sampler, _ in self.samples]


class WriteWatch:
    """Takes a `Reading` at every step."""

    def __init__(self) -> None:
        self._addresses: list[int] = []
        self._samplers: list[_Sampler] = []

    def read(self, tensors: list[Tensor]) -> Reading:
        addresses = list(map(_address, tensors))
        if addresses != self._addresses:
            self._samplers = [_Sampler(tensors, indices) for indices in by_kind(tensors).values()]
            self._addresses = addresses
        samples = [(sampler, sampler.take()) for sampler in self._samplers]
        return Reading(tensors, list(map(_version, tensors)), addresses, samples)


def _as_bytes(values: Any, to_host: ToHost) -> bytes:
    return to_bytes([to_host(values)])[0] if isinstance(values, Tensor) else values.tobytes()
