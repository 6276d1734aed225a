"""Finds the tensors that need to go into the store only once: frozen parameters, and large buffers that stay."""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from raywatch.node.pages import SMALL_BYTES
from raywatch.worker.fingerprints import checksum
from raywatch.worker.objects.basic import TrackedModule
from raywatch.worker.objects.group import Group
from raywatch.worker.parts import LiveState


def frozen_parameters(group: Group, live: LiveState) -> dict[Hashable, int]:
    """Those without a gradient, in a module that a tracked optimizer trains. So an averaged model has none."""
    found: dict[int, Hashable] = {}
    for name, each in group.objects.items():
        if isinstance(each, TrackedModule) and not all(value.requires_grad for value in live.shared[name].values()):
            owned = {id(parameter) for optimizer in group.optimizers.values() for parameter in optimizer.parameters()}
            parameters = live.shared[name].items()
            if any(value.requires_grad and id(value) in owned for _, value in parameters):
                dense = ((key, value) for key, value in parameters if id(value) in live.index)
                found.update({live.index[id(value)]: (name, key) for key, value in dense if not value.requires_grad})
    worthwhile = sum(live.tensors[index].nbytes for index in found) > SMALL_BYTES
    return {key: index for index, key in found.items()} if worthwhile else {}


class _Seen(NamedTuple):
    tensor: "weakref.ref[Tensor]"
    stamp: Any
    sample: bytes
    checksum: int


class Look(NamedTuple):
    """How closely one snapshot looks."""

    can_read: bool
    """Otherwise a tensor in doubt counts as changed for this once."""
    thorough: bool
    may_add: bool
    """All ranks must take the same parameters for frozen, so they all begin to watch them at one moment."""


class Unchanged:
    """A tensor that has changed once counts as changing for the rest of the attempt."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, _Seen] = {}
        self._changed: set[Hashable] = set()
        self._looks = 0

    def checksums(
        self, candidates: Mapping[Any, int], tensors: Sequence[Tensor], samples: Sequence[bytes], look: Look
    ) -> dict[int, int]:
        """Of the candidates that are as they were first seen, by their indices.

        torch counts no write through `.data`, and a sample can miss one. So all values are read again if `thorough`,
        and at ever longer intervals.
        """
        can_read, thorough, may_add = look
        self._looks += 1
        thorough = can_read and (thorough or self._looks & (self._looks - 1) == 0)
        found = {}
        for key, index in candidates.items():
            tensor, seen = tensors[index], self._seen.get(key)
            if key in self._changed or (seen is None and not may_add):
                continue
            if seen is not None and seen.sample != samples[index]:
                self._changed.add(key)
                continue
            stamp = None if tensor.is_inference() else (tensor._version, tensor.data_ptr())
            if seen is None or thorough or stamp is None or seen.tensor() is not tensor or seen.stamp != stamp:
                if not can_read:
                    continue
                now = _Seen(weakref.ref(tensor), stamp, samples[index], checksum(tensor))
                if seen is not None and seen.checksum != now.checksum:
                    self._changed.add(key)
                    continue
                self._seen[key] = seen = now
            found[index] = seen.checksum
        return found
