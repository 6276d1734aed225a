"""The controller's record of what only one rank knows: its seeds, its loader and its own small state."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from raywatch.state.link import Ask
from raywatch.state.messages import GiveOwn, Saving
from raywatch.state.rescue import Haul, answers, ask_safely
from raywatch.state.snapshot import Key, Own, Position, Snapshot

OWN_STATE_TIMEOUT_S = 20.0


class RankStates:
    """For one attempt. Thread-safe."""

    def __init__(self, ask: Ask, world_size: int, start: Snapshot | None, emit: Callable[..., None]) -> None:
        self._ask, self._world_size, self._emit = ask, world_size, emit
        self._resized = start is not None and start.position.world_size != world_size
        self._lock = threading.Lock()
        self._known = {rank: own._replace(state=None) for rank, own in start.ranks.items()} if start else {}
        """Each rank's seeds and last saved loader state, for when that rank is dead."""
        self._asked: dict[Key, dict[int, Future[Any]]] = {}

    def receive(self, rank: int, message: Any) -> None:
        """Takes every message from a worker."""
        with self._lock:
            if isinstance(seeds := getattr(message, "seeds", None), dict):
                self._known[rank] = self._known.get(rank, Own(None, {}, None))._replace(seeds=seeds)
            elif isinstance(message, Saving):
                oldest = message.writing or message.key
                self._asked = {key: asked for key, asked in self._asked.items() if key >= oldest}
                for stale in sorted(self._asked)[1:-1]:
                    del self._asked[stale]
                self._asked[message.key] = self._ask_all(message.key)

    def for_checkpoint(self, position: Position, over: Callable[[], bool]) -> dict[int, Own] | None:
        """Blocks. None if the checkpoint must not be committed, and the user has been told why."""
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
        return self._complete(position, {rank: answer.own for rank, answer in answers(asked).items()})

    def for_rescue(self, haul: Haul) -> tuple[dict[int, Own], str] | None:
        """Blocks. Also returns a note for the incident. None if the rescued state must not be used."""
        position = haul.state.position
        earlier = {rank: answer.own for rank, answer in answers(self._asked.get(position.key, {})).items()}
        return self._complete(position, earlier, haul.ranks), ""

    def _ask_all(self, key: Key) -> dict[int, "Future[Any]"]:
        return {rank: ask_safely(self._ask, rank, GiveOwn(key)) for rank in range(self._world_size)}

    def _complete(self, position: Position, *sources: dict[int, Own]) -> dict[int, Own]:
        """Every rank's own state, with what is known from earlier where a rank has not answered."""
        with self._lock:
            ranks = dict(self._known)
            for source in sources:
                for rank, own in source.items():
                    known = ranks.get(rank, own)
                    ranks[rank] = Own(own.state or known.state, own.seeds, own.loader or known.loader)
            if self._resized:  # a loader's state fits only the number of workers that it was saved with
                fresh = {rank for source in sources for rank, own in source.items() if own.loader}
                ranks = {rank: own if rank in fresh else own._replace(loader=None) for rank, own in ranks.items()}
            self._known = {rank: own._replace(state=None) for rank, own in ranks.items()}
            return ranks
