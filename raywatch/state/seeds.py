"""Random numbers that depend only on the position in the run, so that they need no rescue."""

import random
from enum import IntEnum

import numpy as np
import torch

_MASK = (1 << 64) - 1


class Use(IntEnum):
    """Keeps apart the streams of one batch. The values decide results, so they never change."""

    EPOCH = 0
    ITERATOR = 1
    SAMPLER = 2
    LOAD = 3
    STEP = 4
    AFTER = 5


def draw_bases() -> dict[str, int]:
    """One base for each library, from the user's own seeding: ranks seeded alike stay alike."""
    bases = {
        "torch": int(torch.randint(1 << 62, (), device="cpu")),
        "numpy": int(np.random.randint(1 << 62, dtype=np.int64)),
        "random": random.getrandbits(62),
    }
    if torch.cuda.is_initialized():
        bases["cuda"] = torch.cuda.initial_seed()
    return bases


def offset(use: Use, epoch: int, batch: int = 0) -> int:
    """SplitMix64's finaliser. Without it, the seeds of ranks that are seeded `n + rank` would overlap."""
    x = ((epoch << 40) + (batch << 3) + use + 0x9E3779B97F4A7C15) & _MASK
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MASK
    return x ^ (x >> 31)


def reseed(bases: dict[str, int], use: Use, epoch: int, batch: int = 0) -> None:
    shift = offset(use, epoch, batch)
    # torch.manual_seed takes a hundred times longer, because it visits every kind of device.
    torch.default_generator.manual_seed(bases["torch"] ^ shift)
    np.random.seed((bases["numpy"] ^ shift) & 0xFFFFFFFF)
    random.seed(bases["random"] ^ shift)
    if torch.cuda.is_initialized():
        torch.cuda.default_generators[torch.cuda.current_device()].manual_seed(
            bases.get("cuda", bases["torch"]) ^ shift
        )
