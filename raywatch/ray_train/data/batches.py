"""Turns a rank's hands into batches. Ray's own iterator formats, collates, prefetches and moves them."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import ray
from ray.data._internal.block_batching.interfaces import ResolvedBlock
from ray.data._internal.block_batching.iter_batches import BatchIterator
from ray.data._internal.delegating_block_builder import DelegatingBlockBuilder
from ray.data.block import BlockAccessor, _apply_batch_format

from raywatch.ray_train.data.server import Hand
from raywatch.worker.data.dealing import Piece, shuffle_block, shuffle_hand
from raywatch.worker.data.passes import with_last


class Rows(NamedTuple):
    """A `Hand` with its rows at hand, in their order."""

    samples: int
    position: bytes
    blocks: list[Any]
    extra: list[Any]
    extras: int


def fetch_rows(hand: Hand, rank: int, shuffle_seed: int | None) -> Rows:
    blocks = dict(zip(hand.blocks, map(BlockAccessor.for_block, ray.get(list(hand.blocks.values()))), strict=True))

    def cut(pieces: list[Piece], used: int) -> list[Any]:
        if shuffle_seed is None or not pieces:
            return _in_order(blocks, pieces, used)
        return [_shuffled(blocks, pieces, used, shuffle_seed, hand.samples, rank)]

    return Rows(hand.samples, hand.position, cut(hand.pieces, hand.used), cut(hand.extra, 0), hand.extras)


def _in_order(blocks: dict[int, Any], pieces: list[Piece], used: int) -> list[Any]:
    parts = []
    for block, start, stop in pieces:
        if start + used < stop:
            parts.append(blocks[block].slice(start + used, stop, copy=False))
        used = max(0, used - (stop - start))
    return parts


def _shuffled(blocks: dict[int, Any], pieces: list[Piece], used: int, seed: int, samples: int, rank: int) -> Any:
    parts, indices, offset = [], [], 0
    for number, start, stop in pieces:
        block = blocks[number]
        chosen = shuffle_block(seed, number, block.num_rows())[start:stop]
        whole = len(chosen) == block.num_rows()
        parts.append(block.to_block() if whole else block.take(chosen))
        indices.append(offset + (chosen if whole else np.arange(len(chosen))))
        offset += len(chosen)
    order = shuffle_hand(pieces, np.concatenate(indices), seed, samples, rank)
    return BlockAccessor.for_block(_join(parts)).take(order[used:])


def _join(blocks: Iterable[Any]) -> Any:
    builder = DelegatingBlockBuilder()
    for block in blocks:
        builder.add_block(block)
    return builder.build()


class HandBatches(BatchIterator):
    def __init__(self, rounds: Iterator[Rows], shard: Any, name: str, options: dict[str, Any]) -> None:
        """`options` are those of `DataIterator._iter_batches`."""
        super().__init__(
            rounds,
            stats=shard._iter_stats,
            dataset_tags={"dataset": name, "split_index": str(shard._output_split_idx)},
            batch_size=options.get("batch_size"),
            batch_format=_apply_batch_format(options.get("batch_format", "default")),
            drop_last=options.get("drop_last", False),
            collate_fn=options.get("_collate_fn"),
            finalize_fn=options.get("_finalize_fn"),
            prefetch_batches=options.get("prefetch_batches", 1),
            preserve_order=True,
        )
        self._ranks = shard.world_size()
        self._extra: list[Any] = []
        self._extras = 0
        self.marks = deque[tuple[int, bool]]()
        """For each batch: its rows on all ranks together, and whether it is the last."""

    def _prefetch_blocks(self, ref_bundles: Any) -> Any:
        return ref_bundles

    def _resolve_block_refs(self, block_refs: Any) -> Iterator[ResolvedBlock]:
        for rows in block_refs:
            self._extra, self._extras = rows.extra, rows.extras
            # Without a batch size each block is a batch, and every rank must get as many.
            for block in rows.blocks if self._batch_size else [_join(rows.blocks)]:
                yield ResolvedBlock(block)

    def _blocks_to_batches(self, blocks: Any) -> Iterator[Any]:
        for batch, last in with_last(super()._blocks_to_batches(blocks)):
            rows = batch.metadata.num_rows
            full = rows == self._batch_size
            if not last or not self._extras or self._drop_last or (full and rows == 1):
                self.marks.append((rows * self._ranks, last))
                yield batch
                continue
            # Some ranks have one row more. Where the last batch has no room for it, all ranks make two of that batch.
            whole, half = BlockAccessor.for_block(batch.data), rows // 2 if full else 0
            if half:
                self.marks.append((half * self._ranks, False))
                yield _with_rows(batch, whole.slice(0, half, copy=False), 0)
            self.marks.append(((rows - half) * self._ranks + self._extras, True))
            yield _with_rows(batch, _join([whole.slice(half, rows, copy=False), *self._extra]), bool(half))


def _with_rows(batch: Any, block: Any, later: int) -> Any:
    index, rows = batch.metadata.batch_idx + later, BlockAccessor.for_block(block).num_rows()
    return replace(batch, data=block, metadata=replace(batch.metadata, batch_idx=index, num_rows=rows))
