"""Shared memory as the store and the workers both see it."""

import mmap

import numpy as np

SMALL_BYTES = 64 << 10
"""A part up to this size travels through the socket and needs no buffer. Buffers come in multiples of it."""
HEAP_BYTES = 4 << 20
"""Below this, a shard for which no buffer is waiting lies in the store's heap, and costs no descriptor."""
TOUCH_BYTES = 4 << 20


def buffer_size(shard_size: int) -> int:
    return -(-shard_size // SMALL_BYTES) * SMALL_BYTES


def touch(memory: mmap.mmap, start: int, stop: int) -> None:
    """Has the kernel provide and map these pages. It changes no byte, and lets other threads run meanwhile."""
    np.frombuffer(memory, np.uint8)[start : stop : mmap.PAGESIZE].max(initial=0)
