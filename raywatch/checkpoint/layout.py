"""The content of a snapshot's layout shard. Nothing here imports torch."""

import pickle
from typing import NamedTuple

Extent = tuple[int, int, int]
"""An index into `Snapshot.parts`, an offset in that shard, and a size."""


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
