"""Cheap summaries of tensors, by which to notice a sparse write, a NaN, or ranks that differ."""

import zlib
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from raywatch.checkpoint.tensors import bare, byte_view, is_dense

_COMPARED_VALUES = 8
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
    for (_, dtype), indices in by_kind(tensors).items():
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


def by_kind(tensors: list[Tensor]) -> dict[tuple[torch.device, torch.dtype], list[int]]:
    kinds = defaultdict(list)
    for index, tensor in enumerate(tensors):
        kinds[tensor.device, tensor.dtype].append(index)
    return kinds
