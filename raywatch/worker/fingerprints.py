"""Cheap summaries of tensors, by which to notice a hidden write, a NaN, or ranks that differ."""

import zlib
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raywatch.checkpoint.tensors import bare, byte_view, is_dense, to_bytes

_WATCHED_VALUES, _COMPARED_VALUES = 64, 8
_COLUMNS = 1021
"""A prime, so that values that have only changed places give another checksum."""


def diagonal(tensor: Tensor, count: int) -> Tensor:
    """A view of up to `count` values, from corner to corner. They are the same ones whatever the strides."""
    count = min(count, max(tensor.shape, default=1)) if tensor.numel() else 0
    steps = ((size - 1) // max(count - 1, 1) for size in tensor.shape)
    return bare(tensor).as_strided((count,), (max(0, sum(map(int.__mul__, steps, tensor.stride()))),))


def has_norm(tensor: Tensor) -> bool:
    return is_dense(tensor) and tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() > 0


def summarize(tensors: list[Tensor], deep: bool = True) -> np.ndarray:
    """A row for each tensor: a scale, a few of its values, and its root mean square. The host waits for the device.

    The last takes a pass over all values, so it is NaN unless `deep`.
    """
    rows = np.full((len(tensors), 2 + _COMPARED_VALUES), np.nan, np.float32)
    for (_, dtype), indices in _by_kind(tensors).items():
        alike = [bare(tensors[index]) for index in indices]
        wide = torch.promote_types(dtype, torch.float32)
        norms = [torch.stack(torch._foreach_norm(alike, dtype=wide))] if deep else []
        views = [diagonal(tensor, _COMPARED_VALUES) for tensor in alike]
        values = torch.cat([*norms, torch.cat(views).to(wide)]).float().cpu().numpy()
        if deep:
            rows[indices, -1] = values[: len(alike)] / np.sqrt([tensor.numel() for tensor in alike])
        filled = np.arange(_COMPARED_VALUES) < np.array([[len(view)] for view in views])
        samples = np.zeros(filled.shape, np.float32)
        samples[filled] = values[len(alike) * deep :]
        rows[indices, 1:-1] = samples
        rows[indices, 0] = np.abs(samples).max(axis=1)
    return rows


def checksum(tensor: Tensor) -> int:
    """Of every byte, in one pass on the tensor's own device."""
    data = byte_view(tensor)
    if data.storage_offset() % 4:
        data = data.clone()
    whole = len(data) // (4 * _COLUMNS) * 4 * _COLUMNS
    sums = data[:whole].view(torch.int32).view(-1, _COLUMNS).sum(0, dtype=torch.int32)
    about = repr((tensor.dtype, tuple(tensor.shape))).encode()
    return zlib.crc32(torch.cat([sums.view(torch.uint8), data[whole:]]).cpu().numpy().tobytes() + about)


def _by_kind(tensors: list[Tensor]) -> dict[tuple[torch.device, torch.dtype], list[int]]:
    kinds = defaultdict(list)
    for index, tensor in enumerate(tensors):
        kinds[tensor.device, tensor.dtype].append(index)
    return kinds


class Reading(NamedTuple):
    """Tensors that were not copied at a boundary, and enough of them to tell later that they have been written."""

    tensors: list[Tensor]
    versions: list[int]
    addresses: list[int]
    samples: list[tuple[list[int], Tensor]]

    def written(self) -> bool:
        """torch counts no write through `.data`, and none by a fused optimizer."""
        return _versions(self.tensors) != self.versions or _addresses(self.tensors) != self.addresses

    def of_values_only(self) -> "Reading":
        """Overlooks the writes so far that have left the sampled values as they were."""
        return self._replace(versions=_versions(self.tensors), addresses=_addresses(self.tensors))

    def changed_since(self, earlier: "Reading", to_host: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """The tensors that were written between two readings of the same list."""
        stamps = (zip(each.versions, each.addresses, strict=True) for each in (self, earlier))
        changed = {index for index, (now, then) in enumerate(zip(*stamps, strict=True)) if now != then}
        if [(at, len(each)) for at, each in self.samples] != [(at, len(each)) for at, each in earlier.samples]:
            return self.tensors
        for (indices, now), (_, then) in zip(self.samples, earlier.samples, strict=True):
            sizes = [len(diagonal(self.tensors[index], _WATCHED_VALUES)) for index in indices]
            one, other = (to_bytes(list(to_host(values).split(sizes))) for values in (now, then))
            changed.update(index for index, *pair in zip(indices, one, other, strict=True) if pair[0] != pair[1])
        return [self.tensors[index] for index in changed]


class WriteWatch:
    """Takes a `Reading` at every step, in one operation for each dtype and device."""

    def __init__(self) -> None:
        self._addresses: list[int] = []
        self._views: list[tuple[list[int], list[Tensor]]] = []

    def read(self, tensors: list[Tensor]) -> Reading:
        addresses = _addresses(tensors)
        if addresses != self._addresses:
            self._addresses = addresses
            self._views = [
                (indices, [diagonal(tensors[index], _WATCHED_VALUES) for index in indices])
                for indices in _by_kind(tensors).values()
            ]
        samples = [(indices, torch.cat(views)) for indices, views in self._views]
        return Reading(tensors, _versions(tensors), addresses, samples)


def _versions(tensors: list[Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors]


def _addresses(tensors: list[Tensor]) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors]
