"""Compares the ranks' fingerprints of one boundary."""

import numpy as np

from raywatch.messages.snapshots import Sample, Weights

DRIFT = (
    "Checkpoints hold rank 0's weights, and after a fault all ranks go on with one rank's. Look for steps under "
    "no_sync(), or weights changed on one rank"
)


def find_refusal(samples: dict[int, Sample]) -> str | None:
    for rank, sample in sorted(samples.items()):
        if names := set(sample.tracked) ^ set(samples[0].tracked):
            listed = ", ".join(sorted(names))
            return f"Only one of ranks 0 and {rank} tracks {listed}. Track the same names on every rank"
    return None


def find_drift(samples: dict[int, Sample]) -> str | None:
    for name, weights in samples[0].weights.items():
        for rank, sample in sorted(samples.items()):
            if name in sample.weights and (what := _what_differs(weights, sample.weights[name])):
                where = f"{name} ({what}) differs between ranks 0 and {rank} at step {sample.key[0]:,}"
                return f"the ranks have drifted apart: {where}. {DRIFT}"
    return None


def _what_differs(one: Weights, other: Weights) -> str | None:
    if one.structure != other.structure:
        return "its tensors' names or shapes"
    # GPUs of different kinds round differently, which is no drift.
    with np.errstate(invalid="ignore", over="ignore"):
        scale = np.maximum(np.abs(one.rows), np.maximum(one.rows[:, :1], other.rows[:, :1]))
        apart = (np.abs(one.rows - other.rows) > one.tolerances[:, None] * scale + 1e-12).any(axis=1)
    return one.names[int(apart.argmax())] if apart.any() else None


def alike_tensors(samples: dict[int, Sample]) -> frozenset[str] | None:
    """None unless every rank has sent its checksums."""
    found = [set(sample.checksums.items()) for sample in samples.values() if sample.checksums is not None]
    return frozenset(label for label, _ in set.intersection(*found)) if len(found) == len(samples) else None
