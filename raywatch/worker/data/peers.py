"""Compares the ranks' data at a resume, through the process group."""

from typing import TypeVar

import torch.distributed as dist

from raywatch.worker.data.passes import Reader

T = TypeVar("T")


def gather(value: T, reader: Reader) -> list[T] | None:
    """Every rank's value, or None if the ranks have no process group. All of them must call it."""
    if reader.world_size == 1:
        return [value]
    if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() != reader.world_size:
        return None
    values = [value] * reader.world_size
    dist.all_gather_object(values, value)
    return values
