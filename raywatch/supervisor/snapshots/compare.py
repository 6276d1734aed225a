"""Compares the ranks' fingerprints of one boundary."""

from typing import NamedTuple

import numpy as np

from raywatch.checkpoint.snapshot import EARLY_STEPS
from raywatch.messages.snapshots import Sample, Weights

_STRUCTURE = "its tensors' names or shapes"
_REFUSED = (
    "raywatch.track keeps one copy of each module and optimizer, so it cannot track this run, and has overwritten "
    "nothing. If the ranks are meant to train one model, wrap it with ray.train.torch.prepare_model before building "
    "the optimizer, and update an averaged model on every rank. If they are meant to differ, leave out track(), and "
    "save with ray.train.report"
)


class Difference(NamedTuple):
    message: str
    fatal: bool


def find_difference(samples: dict[int, Sample], drifted: bool) -> Difference | None:
    """`drifted`: the user has been told that the replicas drift, and all else follows from that."""
    first, step = samples[0], samples[0].key[0]
    for rank, sample in sorted(samples.items()):
        if set(sample.tracked) != set(first.tracked):
            names = ", ".join(sorted(set(sample.tracked) ^ set(first.tracked)))
            return Difference(
                f"Only one of ranks 0 and {rank} tracks {names}. Track the same names on every rank", True
            )
    if drifted:
        return None
    under_ddp = any(weights.role == "ddp" for weights in first.weights.values())
    roles = ("ddp", "trained", "module", "optimizer")
    for name, weights in sorted(first.weights.items(), key=lambda item: roles.index(item[1].role)):
        for rank, sample in sorted(samples.items()):
            if name in sample.weights and (what := _what_differs(weights, sample.weights[name])):
                where = f"{name} ({what}) differs between ranks 0 and {rank} at step {step:,}"
                # Under a small learning rate, an optimizer's moments show a drift before the weights do.
                drifts = weights.role == "ddp" or (weights.role == "optimizer" and under_ddp and what != _STRUCTURE)
                if weights.role == "module" or (not drifts and step <= EARLY_STEPS):
                    return Difference(f"{where}. {_REFUSED}", True)
                message = (
                    f"the ranks have drifted apart: {where}. Checkpoints hold rank 0's weights, and after a fault all "
                    f"ranks go on with one rank's. Look for steps under no_sync(), or weights changed on one rank"
                )
                return Difference(message, False)
    return None


def _what_differs(one: Weights, other: Weights) -> str | None:
    if one.structure != other.structure:
        return _STRUCTURE
    # GPUs of different kinds round differently, which is no reason to stop a run.
    with np.errstate(invalid="ignore", over="ignore"):
        scale = np.maximum(np.abs(one.rows), np.maximum(one.rows[:, :1], other.rows[:, :1]))
        apart = (np.abs(one.rows - other.rows) > one.tolerances[:, None] * scale + 1e-12).any(axis=1)
    return one.names[int(apart.argmax())] if apart.any() else None


def alike_tensors(samples: dict[int, Sample]) -> frozenset[str] | None:
    """None unless every rank has sent its checksums."""
    found = [set(sample.checksums.items()) for sample in samples.values() if sample.checksums is not None]
    return frozenset(label for label, _ in set.intersection(*found)) if len(found) == len(samples) else None
