"""The controller's record of what only one rank knows: its seeds, its loader and its own state."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from raywatch.checkpoint.snapshot import Key, Older, Own, Position, Snapshot
from raywatch.messages.link import Ask, ReadLeft
from raywatch.messages.snapshots import Compared, GiveOwn, Hello, Sample, Saving
from raywatch.supervisor.snapshots.compare import alike_tensors, find_difference
from raywatch.supervisor.snapshots.rescue import Deadlines, Haul, answers, ask_safely

OWN_STATE_TIMEOUT_S = 20.0
_MOST_ROUNDS = 16


class RankStates:
    """For one attempt. Thread-safe."""

    def __init__(
        self, ask: Ask, world_size: int, start: Snapshot | None, emit: Callable[..., None], deadlines: Deadlines
    ) -> None:
        self._ask, self._world_size, self._emit, self._deadlines = ask, world_size, emit, deadlines
        self._lock = threading.Lock()
        self._saved = _as_started(start, world_size)
        """Each rank's own state as it was last saved, large tensors included."""
        self._rounds: dict[Key, dict[int, Own]] = {}
        """The latest boundaries of which every rank has sent a sample."""
        self._samples: dict[Key, dict[int, Sample]] = defaultdict(dict)
        self._hellos: dict[int, deque[Hello]] = defaultdict(lambda: deque(maxlen=4))
        self._asked: dict[Key, dict[int, Future[Any]]] = {}
        self._alike: frozenset[str] = frozenset()
        self._drifted = False
        self.refusal: str | None = None
        """Why this attempt's state must not be saved."""

    def receive(self, rank: int, message: Any) -> None:
        """Takes every message from a worker."""
        with self._lock:
            if isinstance(message, Hello):
                self._hellos[rank].append(message)
            elif isinstance(message, Sample):
                self._take_sample(rank, message)
            elif isinstance(message, Saving):
                oldest = message.writing or message.key
                self._asked = {key: asked for key, asked in self._asked.items() if key >= oldest}
                for stale in sorted(self._asked)[1:-1]:
                    del self._asked[stale]
                self._asked[message.key] = self._ask_all(message.key)

    def for_checkpoint(self, position: Position, over: Callable[[], bool]) -> dict[int, Own] | None:
        """Blocks. None if the checkpoint must not be committed."""
        asked = dict(self._asked.get(position.key) or self._ask_all(position.key))
        deadline = time.monotonic() + OWN_STATE_TIMEOUT_S
        while not over() and time.monotonic() < deadline:
            pending = wait(asked.values(), 0.05).not_done
            behind = [rank for rank, answer in answers(asked).items() if answer.behind]
            if not pending and not behind:
                break
            for rank in behind:
                asked[rank] = ask_safely(self._ask, rank, GiveOwn(position.key))
            time.sleep(0.02)
        given = answers(asked)
        owns = self._complete(position.key, {rank: answer.own for rank, answer in given.items()})
        # A rank that trains on has forgotten this boundary. A later checkpoint will be exact, and this one is not.
        forgotten = any(not answer.behind and not _is_exact(owns[rank]) for rank, answer in given.items())
        return None if self.refusal or (forgotten and not position.final) else owns

    def for_rescue(self, haul: Haul) -> dict[int, Own] | None:
        """Blocks. None if the rescued state must not be used."""
        key = haul.state.position.key
        earlier = {rank: answer.own for rank, answer in answers(self._asked.get(key, {})).items()}
        given = {rank: own for source in (earlier, haul.ranks) for rank, own in source.items() if own.state}
        return None if self.refusal else self._complete(key, given)

    def _take_sample(self, rank: int, sample: Sample) -> None:
        samples = self._samples[sample.key]
        samples[rank] = sample
        if len(samples) < self._world_size:
            if len(self._samples) > 16 * _MOST_ROUNDS:
                del self._samples[min(self._samples)]
            return
        for key in [key for key in self._samples if key <= sample.key]:
            del self._samples[key]
        compared = alike_tensors(samples)
        self._alike = alike = self._alike if compared is None else compared
        self._rounds[sample.key] = {
            rank: each.own._replace(large=dict.fromkeys(each.own.large.keys() - alike))
            for rank, each in samples.items()
        }
        for key in sorted(self._rounds.keys() - self._asked.keys())[:-_MOST_ROUNDS]:
            del self._rounds[key]
        if self.refusal is None and (difference := find_difference(samples, self._drifted)):
            if difference.fatal:
                self.refusal = difference.message
            else:
                self._drifted = True
                self._emit("warning", key="drift", message=difference.message)
        for rank, each in samples.items():
            if each.waits or each.checksums or self.refusal:
                ask_safely(self._ask, rank, Compared(sample.key, alike, self.refusal))

    def _ask_all(self, key: Key) -> dict[int, "Future[Any]"]:
        return {rank: ask_safely(self._ask, rank, GiveOwn(key)) for rank in range(self._world_size)}

    def _complete(self, key: Key, given: dict[int, Own]) -> dict[int, Own]:
        """Every rank's own state: as it gave it, as it left it on its node, or as it last sent it here."""
        owns = {rank: own for rank, own in given.items() if own.state}
        missing = [rank for rank in range(self._world_size) if rank not in owns]
        left = self._await({rank: ask_safely(self._ask, rank, ReadLeft(key)) for rank in missing})
        peer = min(owns, default=0)
        older = {at for at, _ in left.values() if at != key}
        peers = self._await({at: ask_safely(self._ask, peer, GiveOwn(at)) for at in older})
        with self._lock:
            for rank in missing:
                at, own = left.get(rank, (None, None))
                if own is not None and at != key and at in peers and peers[at].own.state:
                    own = own._replace(older=Older(at[0], peers[at].own.state))
                elif own is None or at != key:
                    at, own = self._last_sent(rank, key, peer)
                hellos = [each for each in self._hellos[rank] if each.key <= key and (at is None or each.key > at)]
                owns[rank] = own._replace(seeds=hellos[-1].seeds) if hellos else own
            self._saved = {rank: _aged(own, key[0], owns.get(peer)) for rank, own in owns.items()}
        return owns

    def _last_sent(self, rank: int, key: Key, peer: int) -> tuple[Key | None, Own]:
        saved = self._saved.get(rank, Own(None, {}, None))
        if saved.older is not None and saved.older.step > key[0]:
            saved = Own(None, saved.seeds, None)
        at = max((at for at in self._rounds if at <= key), default=None)
        if at is None or (saved.older is not None and saved.older.step > at[0]):
            return None, saved
        own, other = self._rounds[at][rank], self._rounds[at][peer if peer != rank else rank - 1 if rank else 1]
        if at == key and not own.large:
            return at, own
        large = {label: saved.large.get(label) for label in own.large}
        return at, own._replace(large=large, older=Older(at[0], other.state or b""))

    def _await(self, futures: dict[Any, "Future[Any]"]) -> dict[Any, Any]:
        large = max((sum(len(data or b"") for data in own.large.values()) for own in self._saved.values()), default=0)
        wait(futures.values(), self._deadlines.left_s + large / self._deadlines.copy_bytes_per_s)
        return answers(futures)


def _is_exact(own: Own) -> bool:
    return own.state is not None and own.older is None


def _aged(own: Own, step: int, peer: Own | None) -> Own:
    """The same state, as it stands in for the rank at a later step."""
    if own.older is not None or own.state is None:
        return own
    return own._replace(older=Older(step, (peer and peer.state) or own.state))


def _as_started(start: Snapshot | None, world_size: int) -> dict[int, Own]:
    if start is None:
        return {}
    # A loader's state fits only the number of workers that it was saved with.
    fits, donor = start.position.world_size == world_size, Own(start.common, {}, None)
    return {
        rank: _aged(own if fits else own._replace(loader=None), start.position.step, donor)
        for rank, own in start.ranks.items()
        if rank < min(world_size, start.position.world_size)
    }
