"""What the supervisor can ask of a node's shard store."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from raywatch.checkpoint.folders import Manifest
from raywatch.checkpoint.snapshot import Key, Own, Shard, Snapshot
from raywatch.checkpoint.storage import Storage

Sources = Mapping[Shard, Sequence[str]]
"""For each shard, the ids of the nodes that hold it, in the order in which to try them."""


class StoreLost(ConnectionError):
    """The store's process has died, with all that it held."""


class StoreLink(Protocol):
    """A call raises StoreLost if the store has died, and never ends while its node is silent."""

    async def holdings(self) -> frozenset[str]:
        """The names of its whole shards."""

    async def prepare(self, sizes: Sequence[int]) -> None:
        """Begins to touch a buffer of each size, for shards that are about to come. Replaces the last such list."""

    async def fetch(self, sources: Sources, mirror: bool) -> frozenset[str]:
        """Returns those that it now holds. A `mirror` is left out where memory is short."""

    def drop(self, names: Collection[str]) -> None:
        """Frees these shards. A write or a transfer that is reading one still finishes."""

    async def keep_only(self, names: Collection[str]) -> None:
        """Between two attempts: frees all else, also what a dead worker has left half written."""

    async def read_left(self, pid: int, key: Key) -> tuple[Key, Own] | None:
        """What a worker has left of its own state at `key`, or before. Its large values become shards here."""

    async def write(self, snapshot: Snapshot, sources: Sources, storage: Storage, folder: str, file: str) -> dict:
        """Writes one of `contents.list_files` into the folder at that path. Returns its `bytes` and `sha256`.

        Raises OSError if storage fails, or if a shard cannot be had.
        """

    async def load(self, storage: Storage, folder: str, manifest: Manifest) -> Snapshot:
        """Reads a checkpoint into shards here, all but its portions' data. Raises Damaged, or OSError."""

    async def load_data(self, storage: Storage, folder: str, manifest: Manifest, shards: Sequence[Shard]) -> None:
        """Reads these of the shards that `load` has named and left out. Raises likewise."""


class Stores(Protocol):
    """The stores of a run. What they have to tell the user goes straight to the journal."""

    def at(self, node: str) -> StoreLink:
        """Starts one if that node has none, or if the last has died."""

    def end(self, node: str) -> None:
        """Ends that node's store, and with it the calls that wait for it."""
