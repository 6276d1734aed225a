"""Reads a shard from other nodes, in chunks that are asked for ahead."""

import contextlib
import time
import uuid
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Protocol

from raywatch.checkpoint.snapshot import Shard

CHUNK_BYTES = 8_000_000
"""Ray sends up to 10 MB in one reply."""
AHEAD = 3
SILENT_S = 3.0
"""A source that sends no chunk for so long has to let the next one try."""
ROUNDS = 3
"""How often the sources are gone through, each time with twice the patience, before the shard is given up."""


class Chunk(Protocol):
    def result(self, timeout: float) -> Sequence[bytes | memoryview]:
        """Its bytes, in pieces. Raises TimeoutError."""


class Peer(Protocol):
    """Another node's store."""

    def read_chunk(self, name: str, offset: int, size: int, reader: str) -> Chunk:
        """Does not wait. The shard is then kept for this reader, even if it is dropped."""

    def end_read(self, reader: str) -> None: ...


class Transfers:
    def __init__(self, peers: Callable[[str], Peer]) -> None:
        self._peers = peers
        self._silent_at: dict[str, float] = {}

    def read(self, shard: Shard, nodes: Sequence[str], start: int, stop: int) -> Generator[memoryview, None, None]:
        """Those bytes of the shard. Each chunk is valid until the next is asked for. Raises ConnectionError."""
        if start == stop:
            return
        why = dict[str, str]()
        left = sorted(nodes, key=lambda node: self._silent_at.get(node, 0.0))
        for patience_s in (SILENT_S * 2**turn for turn in range(ROUNDS)):
            for node in list(left):
                try:
                    with contextlib.closing(self._read_from(node, shard, start, stop, patience_s)) as chunks:
                        for chunk in chunks:
                            yield chunk
                            start += len(chunk)
                    self._silent_at.pop(node, None)
                    return
                except TimeoutError:
                    self._silent_at[node], why[node] = time.monotonic(), "it does not answer"
                except Exception as error:
                    left.remove(node)
                    why[node] = str(error).strip().rpartition("\n")[2] or type(error).__name__
        reasons = "; ".join(f"node {node[:8]}: {reason}" for node, reason in why.items()) or "none holds it"
        raise ConnectionError(f"no node could give the shard {shard.name} ({reasons})")

    def _read_from(
        self, node: str, shard: Shard, start: int, stop: int, patience_s: float
    ) -> Generator[memoryview, None, None]:
        peer, reader = self._peers(node), uuid.uuid4().hex
        offsets = deque(range(start, stop, CHUNK_BYTES))
        asked: deque[tuple[int, Chunk]] = deque()
        try:
            while offsets or asked:
                while offsets and len(asked) < AHEAD:
                    size = min(CHUNK_BYTES, stop - offsets[0])
                    asked.append((size, peer.read_chunk(shard.name, offsets.popleft(), size, reader)))
                size, answer = asked.popleft()
                pieces = answer.result(patience_s)
                if sum(map(len, pieces)) != size:
                    raise ValueError("its shard of that name has another size")
                yield from (memoryview(piece) for piece in pieces if piece)
        finally:
            peer.end_read(reader)
