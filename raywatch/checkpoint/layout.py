"""The content of a snapshot's layout shards. Nothing here imports torch."""

import pickle
from typing import Any, NamedTuple

Extent = tuple[int, int, int]
"""An index into `Snapshot.parts` or `Portion.shards`, an offset in that shard, and a size."""


class ObjectLayout(NamedTuple):
    """A tracked object as `torch.save` would write it, with the values of its large tensors left in other shards."""

    pickled: bytes
    """The `data.pkl` of its file."""
    records: dict[str, Extent | bytes]
    """The storages that the pickle names, by their keys."""

    @property
    def size(self) -> int:
        return sum(len(record) if isinstance(record, bytes) else record[2] for record in self.records.values())


class SnapshotLayout(NamedTuple):
    objects: dict[str, ObjectLayout]
    exact: bytes | None
    """What the files cannot say of the state that all ranks share: its objects, strides and shared memory."""

    def to_bytes(self) -> bytes:
        return pickle.dumps(self, protocol=5)

    @staticmethod
    def from_bytes(data: bytes | memoryview) -> "SnapshotLayout":
        return pickle.loads(data)


class Item(NamedTuple):
    """A box-shaped chunk of a tensor, or another value of a sharded object."""

    paths: tuple[tuple[Any, ...], ...]
    """Where it is in the object's state, with a dict's keys as text. Tied weights are in several places."""
    family: tuple[int, ...]
    """The ranks whose chunks make up the tensor. Empty for all."""
    dtype: str
    """Empty for what is no dense tensor."""
    shape: tuple[int, ...]
    """Of the whole tensor."""
    offset: tuple[int, ...]
    size: tuple[int, ...]
    saved: ObjectLayout

    @property
    def extent(self) -> Extent | None:
        """None for a value that is only there for readers of the checkpoint. A run has it from elsewhere."""
        record = self.saved.records.get("0")
        return record if isinstance(record, tuple) else None


class PortionLayout(NamedTuple):
    items: dict[str, list[Item]]
    skeletons: dict[str, bytes]
    """Each optimizer's state without its tensors' values. Only the team that holds all that a rank does has them."""

    def to_bytes(self) -> bytes:
        return pickle.dumps(self, protocol=5)

    @staticmethod
    def from_bytes(data: bytes | memoryview) -> "PortionLayout":
        return pickle.loads(data)
