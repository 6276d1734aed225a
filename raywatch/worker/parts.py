"""Where each tensor lies in a snapshot's shards, and the layout shard that says so."""

import hashlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from raywatch.checkpoint.layout import Extent, ObjectLayout, SnapshotLayout
from raywatch.checkpoint.pt_pickle import dense_piece, encode, odd_piece, whole
from raywatch.checkpoint.snapshot import Shard
from raywatch.checkpoint.tensors import ATOMS, Piece, is_dense, is_wrapper, plain, to_bytes, walk
from raywatch.worker.objects import leftovers
from raywatch.worker.objects.basic import TrackedModule
from raywatch.worker.objects.group import Capture, Group
from raywatch.worker.objects.pickles import Dump, fill, loads

_USUAL = Tensor, torch.nn.Parameter
_ALIGNMENT = 64
_LASTING_BYTES = 256 << 20
"""Unchanged tensors are packed into shards of about this size, which are the same for any number of ranks."""


class LiveState:
    """The tensors that go into parts: first those that all ranks share, then the large ones of this rank's own."""

    def __init__(self, group: Group, capture: Capture) -> None:
        self.shared = {name: each.shared() for name, each in group.objects.items()}
        self.tensors: list[Tensor] = []
        self.index: dict[int, int] = {}
        """The place of each in `tensors`, by its id."""
        self.outline: list[Any] = []
        """All that there is to `shared` besides the values of these tensors, if it is `simple`."""
        self.simple = True
        for name, tree in self.shared.items():
            self._visit(tree, isinstance(group.objects[name], TrackedModule))
        self.replicated = len(self.tensors)
        self.paths = {self._add(tensor): path for path, tensor in capture.large.items()}
        self.kinds: list[tuple] = [(tensor.dtype, tensor.shape) for tensor in self.tensors]

    def _add(self, tensor: Tensor) -> int:
        index = self.index.setdefault(id(tensor), len(self.tensors))
        if index == len(self.tensors):
            self.tensors.append(tensor)
        return index

    def _visit(self, tree: Any, in_module: bool) -> None:
        kind = type(tree)
        if kind in ATOMS:
            self.outline += kind, tree
        elif kind in _USUAL and tree.layout is torch.strided and not (tree.is_quantized or tree.is_nested):
            self.outline += self._add(tree), tree.data_ptr(), tree.stride(), tree.requires_grad
            self.simple = self.simple and (in_module or not tree.__dict__)
        elif isinstance(tree, Tensor) and is_dense(tree):
            self.outline += self._add(tree), tree.data_ptr(), tree.stride(), tree.requires_grad
            self.simple = self.simple and in_module
        elif isinstance(tree, dict):
            self.outline += kind, tuple(tree)
            self.simple = self.simple and kind is dict and ATOMS.issuperset(map(type, tree))
            for item in tree.values():
                self._visit(item, in_module)
        elif kind is list and ATOMS.issuperset(map(type, tree)):
            self.outline.append(tree.copy())
        elif isinstance(tree, (list, tuple, deque)):
            self.outline += kind, len(tree)
            self.simple = self.simple and kind in (list, tuple)
            for item in tree:
                self._visit(item, in_module)
        else:
            self.simple = False


class Block(NamedTuple):
    """The tensors of one shard."""

    part: int
    """The ranks that are dealt this part copy it."""
    tensors: tuple[int, ...]
    offsets: tuple[int, ...]
    size: int
    form: str
    """A digest of what lies where."""
    lasting: bool
    own: bool

    def as_lasting(self, checksums: Mapping[int, int], samples: Sequence[bytes]) -> Shard:
        """Named by its content, so that every snapshot of the run finds it in the store."""
        content = repr([(checksums[index], samples[index]) for index in self.tensors]).encode()
        return Shard(f"lasting-{self.form}-{digest(content)}", self.size)


class Copy(NamedTuple):
    """What goes into one shard."""

    block: Block
    sources: list[Tensor]
    weights: list[tuple[str, str] | None]
    """For each source that must be finite, its tracked name and its key."""


class Dealable(Protocol):
    tensors: list[Tensor]
    kinds: list[tuple]

    @property
    def replicated(self) -> int:
        """So many of the first tensors are dealt. The others are the rank's own."""


class Arrangement:
    """Deals the tensors into blocks. Every rank comes to the same dealt parts, which are the first `count` blocks."""

    def __init__(self, live: Dealable, unchanged: Collection[int], count: int) -> None:
        self.kinds, self.replicated, self.unchanged, self.count = live.kinds, live.replicated, set(unchanged), count
        self._sizes = [tensor.nbytes for tensor in live.tensors]
        shared, own = range(live.replicated), range(live.replicated, len(live.tensors))
        hands: list[list[int]] = [[] for _ in range(count)]
        loads = [0] * count
        for index in sorted(set(shared) - self.unchanged, key=lambda index: (-self._sizes[index], index)):
            part = loads.index(min(loads))
            hands[part].append(index)
            loads[part] += self._sizes[index]
        self.blocks = [self._block(part, sorted(hand)) for part, hand in enumerate(hands)]
        for turn, run in enumerate(self._runs(shared)):
            self.blocks.append(self._block(turn % count, run, lasting=True))
        # A rank's own values may be unlike the others', so they stay with the layout that names them.
        self.blocks += [self._block(0, run, lasting=True, own=True) for run in self._runs(own)]
        if changing := [index for index in own if index not in self.unchanged]:
            self.blocks.append(self._block(0, changing, own=True))
        self.extents: dict[int, Extent] = {
            index: (number, offset, self._sizes[index])
            for number, block in enumerate(self.blocks)
            for index, offset in zip(block.tensors, block.offsets, strict=True)
        }

    def fits(self, live: Dealable, unchanged: Collection[int], count: int) -> bool:
        same = (self.count, self.replicated, self.kinds) == (count, live.replicated, live.kinds)
        return same and self.unchanged == set(unchanged)

    def _runs(self, indices: Iterable[int]) -> list[list[int]]:
        runs: list[list[int]] = []
        room = 0
        for index in (index for index in indices if index in self.unchanged):
            if room <= 0:
                runs.append([])
                room = _LASTING_BYTES
            runs[-1].append(index)
            room -= self._sizes[index]
        return runs

    def _block(self, part: int, tensors: Sequence[int], lasting: bool = False, own: bool = False) -> Block:
        offsets, size = [], 0
        for index in tensors:
            offsets.append(size + -size % _ALIGNMENT)
            size = offsets[-1] + self._sizes[index]
        # Nothing of the other tensors goes into a lasting shard's name.
        form = digest(repr([(None if lasting else index, *self.kinds[index]) for index in tensors]).encode())
        return Block(part, tuple(tensors), tuple(offsets), size, form, lasting, own)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


class LayoutShard(NamedTuple):
    content: bytes
    digest: str
    objects: dict[str, int]


class LayoutWriter:
    """Makes the layout shard for one arrangement. It does again only what has changed since the last time."""

    def __init__(self, group: Group, arrangement: Arrangement) -> None:
        self._group, self._arrangement = group, arrangement
        self._outline: list[Any] | None = None
        self._shared: dict[str, tuple[Any, dict[str, Extent | bytes]]] = {}
        self._exact = b""
        self._last: tuple[tuple, LayoutShard] | None = None

    def write(self, live: LiveState, capture: Capture, on_host: Callable[[Tensor], Tensor]) -> LayoutShard:
        if not live.simple or live.outline != self._outline:
            self._outline = self._last = None
            self._write_shared(live, on_host)
            self._outline = live.outline if live.simple else None
        rest = capture.own, live.paths
        if self._last is None or self._last[0] != rest:
            own = fill(loads(capture.own, on_device=False), lambda path, _: capture.large[path])
            objects = {}
            for name, each in self._group.objects.items():
                shared, known = self._shared[name]
                records = Records(live.index, self._arrangement.extents, on_host, known)
                state = plain(each.complete(own[name], shared), records.add)
                if state or name != leftovers.NAME:
                    objects[name] = ObjectLayout(whole(encode(state)), records.records)
            content = SnapshotLayout(objects, self._exact).to_bytes()
            self._last = (
                rest,
                LayoutShard(content, digest(content), {name: each.size for name, each in objects.items()}),
            )
        return self._last[1]

    def _write_shared(self, live: LiveState, on_host: Callable[[Tensor], Tensor]) -> None:
        exact = dict(live.shared)
        for name, tree in live.shared.items():
            records = Records(live.index, self._arrangement.extents, on_host, {})
            if isinstance(self._group.objects[name], TrackedModule):
                # A module takes its parameters' values into the tensors that it has, so only odd ones need more.
                exact[name] = {key: value for key, value in tree.items() if not is_dense(value)}
            if tree is not None:  # An optimizer's groups are still to be joined with the rank's own settings.
                entries = tree.items()
                tree = {
                    key: each if key == "param_groups" else encode(plain(each, records.add)) for key, each in entries
                }
            self._shared[name] = tree, records.records
        in_files = {id(leaf) for _, leaf in walk(exact) if isinstance(leaf, Tensor)}
        self._exact = Dump(exact).finish(in_files, lambda tensors: to_bytes(list(map(on_host, tensors))))


class Records:
    """The storages of one `.pt` file. `index` has the number in `extents` of each tensor that lies in a shard."""

    def __init__(
        self,
        index: Mapping[int, int],
        extents: Mapping[int, Extent],
        on_host: Callable[[Tensor], Tensor],
        known: dict[str, Extent | bytes],
    ) -> None:
        self._index, self._extents, self._on_host = index, extents, on_host
        self.records = dict(known)
        self._inline: dict[int, tuple[Tensor, Piece]] = {}

    def add(self, tensor: Tensor) -> Any:
        if (index := self._index.get(id(tensor))) is not None:
            self.records[str(index)] = self._extents[index]
            return dense_piece(str(index), tensor.dtype, tensor.shape)
        if is_wrapper(tensor):
            try:
                tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
            except Exception:  # It is pickled whole as well, and that is what a run resumes from.
                return f"<{type(tensor).__name__}>"
        if not is_dense(tensor):
            return odd_piece(tensor.detach().to("cpu", copy=True), self._add_bytes)
        if id(tensor) not in self._inline:  # Tied tensors stay tied.
            key = self._add_bytes(*to_bytes([self._on_host(tensor)]))
            self._inline[id(tensor)] = tensor, dense_piece(key, tensor.dtype, tensor.shape)
        return self._inline[id(tensor)][1]

    def _add_bytes(self, data: bytes) -> str:
        key = str(len(self._extents) + len(self.records))
        self.records[key] = data
        return key
