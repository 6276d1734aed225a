"""Finds a rank's chunks in the portions of a snapshot, which another number of ranks may have made."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from raywatch.checkpoint.dcp import flat_key
from raywatch.checkpoint.layout import Item, PortionLayout
from raywatch.checkpoint.snapshot import Portion, Shard, Snapshot
from raywatch.checkpoint.tensors import Path, dtype_name, from_bytes
from raywatch.worker.objects.pickles import write
from raywatch.worker.objects.sharded import Chunk

Open = Callable[[Sequence[Shard]], list[memoryview]]
"""Gets the shards to this node, and waits for them."""


class _Source(NamedTuple):
    item: Item
    shard: Shard


class SavedPortions:
    """It opens only the portions of this rank's teams, unless those do not have what the rank holds now."""

    def __init__(self, snapshot: Snapshot, rank: int, world_size: int, open_shards: Open) -> None:
        self._rank, self._open_shards = rank, open_shards
        self._resized = world_size != snapshot.position.world_size
        self._unread = list(snapshot.portions)
        self._views: dict[Shard, memoryview] = {}
        self._sources: dict[str, dict[str, list[_Source]]] = {}
        self._skeletons: dict[str, list[bytes]] = {}
        mine = [each for each in snapshot.portions if rank in each.team]
        self._read(self._unread if self._resized else mine)
        if not self._resized:
            self._open(shard for each in mine for shard in each.shards)

    def of(self, name: str) -> "SavedObject":
        return SavedObject(self, name)

    def keys(self, name: str) -> set[str]:
        """Those of which this rank, or after a resize any rank, had a chunk."""
        return set(self._sources.get(name, ()))

    def skeletons(self, name: str) -> list[bytes]:
        return self._skeletons[name]

    def find(self, name: str, path: Path, shape: tuple[int, ...], offset: Sequence[int], size: Sequence[int]) -> list:
        """The saved chunks that make up this box. Raises ValueError."""
        key = flat_key(path)
        while True:
            known = self._sources.get(name, {}).get(key, [])
            for source in known:
                if source.item.shape != shape:
                    raise ValueError(f"{key} had shape {list(source.item.shape)} and now has {list(shape)}")
                if (source.item.offset, source.item.size) == (offset, size):
                    return [source]
            distinct = {source.item.offset: source for source in reversed(known)}.values()
            shared = [(source, math.prod(_overlap(source.item, offset, size)[1])) for source in distinct]
            if known and sum(count for _, count in shared) == math.prod(size):
                return [source for source, count in shared if count]
            if not self._unread:
                raise ValueError(f"the saved chunks do not make up {key}" if known else f"{key} is new")
            self._read(self._unread)

    def values(self, sources: Sequence[_Source]) -> list[Tensor]:
        self._open(source.shard for source in sources)
        found = []
        for item, shard in sources:
            _, start, size = item.extent or (0, 0, 0)
            found.append(from_bytes(self._views[shard][start : start + size], item.dtype, item.size))
        return found

    def _read(self, portions: list[Portion]) -> None:
        self._open(each.layout for each in portions)
        self._unread = [each for each in self._unread if each.layout not in self._views]
        for portion in portions:
            layout = PortionLayout.from_bytes(self._views[portion.layout])
            for name, skeleton in layout.skeletons.items():
                self._skeletons.setdefault(name, []).append(skeleton)
            for name, items in layout.items.items():
                sources = self._sources.setdefault(name, {})
                for item in items:
                    if item.extent and (not item.family or self._rank in item.family):
                        for path in item.paths:
                            sources.setdefault(flat_key(path), []).append(_Source(item, portion.shards[item.extent[0]]))

    def _open(self, shards: Iterable[Shard]) -> None:
        if new := [shard for shard in dict.fromkeys(shards) if shard not in self._views]:
            self._views.update(zip(new, self._open_shards(new), strict=True))


class SavedObject:
    """Implements `SavedChunks`."""

    def __init__(self, portions: SavedPortions, name: str) -> None:
        self._portions, self._name = portions, name

    def fill(self, chunks: Sequence[Chunk]) -> None:
        pairs = [(chunk, source) for chunk in chunks if chunk.tensor.numel() for source in self._find(chunk)]
        for (chunk, source), values in zip(pairs, self._portions.values([source for _, source in pairs]), strict=True):
            corner, size = _overlap(source.item, chunk.offset, chunk.tensor.shape)
            write(_cut(chunk.tensor, chunk.offset, corner, size), _cut(values, source.item.offset, corner, size))

    def whole(self, path: Path, shape: tuple[int, ...]) -> Tensor:
        return self._portions.values(self._portions.find(self._name, path, shape, (0,) * len(shape), shape))[0]

    def skeletons(self) -> list[bytes]:
        return self._portions.skeletons(self._name)

    def differences(self, chunks: Sequence[Chunk], keys: set[str]) -> list[str]:
        """`keys` are those of the whole object, also where this rank has no chunk."""
        found = [f"{key} is gone" for key in sorted(self._portions.keys(self._name) - keys)]
        for chunk in (chunk for chunk in chunks if chunk.tensor.numel()):
            try:
                self._find(chunk)
            except ValueError as error:
                found.append(str(error))
        return list(dict.fromkeys(found))

    def _find(self, chunk: Chunk) -> list[_Source]:
        sources = self._portions.find(self._name, chunk.path, chunk.shape, chunk.offset, tuple(chunk.tensor.shape))
        if (before := sources[0].item.dtype) != (now := dtype_name(chunk.tensor.dtype)):
            raise ValueError(f"{flat_key(chunk.path)} was {before} and is now {now}")
        return sources


def _overlap(item: Item, offset: Sequence[int], size: Sequence[int]) -> tuple[list[int], list[int]]:
    """The corner and the size of what the item and a box have in common."""
    corner = list(map(max, item.offset, offset))
    ends = map(min, map(int.__add__, item.offset, item.size), map(int.__add__, offset, size))
    return corner, [max(0, end - start) for start, end in zip(corner, ends, strict=True)]


def _cut(tensor: Tensor, offset: Sequence[int], corner: Sequence[int], size: Sequence[int]) -> Tensor:
    spans = zip(offset, corner, size, strict=True)
    return tensor.detach()[tuple(slice(start - at, start - at + count) for at, start, count in spans)]
