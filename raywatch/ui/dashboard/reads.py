"""Blocking reads, kept off the event loop."""

import asyncio
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

FRESH_S = 0.5
FORGET_S = 60.0
MOST_UNFINISHED = 128


class StillReading(Exception):
    pass


@dataclass
class _Read:
    future: Future[Any] = field(default_factory=Future)
    finished: float = 0.0
    collected: bool = False


class Reads:
    """Runs one read at a time for each key, however many pages ask, and lets nobody wait long for it.

    Each has a daemon thread of its own: in a pool, hung storage would starve the other runs and block the exit.
    """

    def __init__(self) -> None:
        self._reads: dict[Hashable, _Read] = {}

    async def get(self, key: Hashable, read: Callable[[], Any], timeout_s: float) -> Any:
        """What `read` returns or raises. After `StillReading` it goes on, and a later call gets its result."""
        now = time.monotonic()
        for other, known in list(self._reads.items()):
            if known.future.done() and now - known.finished > (FRESH_S if known.collected else FORGET_S):
                del self._reads[other]
        if key not in self._reads:
            if sum(not known.future.done() for known in self._reads.values()) >= MOST_UNFINISHED:
                raise StillReading
            self._reads[key] = _Read()
            threading.Thread(target=_run, args=(read, self._reads[key]), name="raywatch-read", daemon=True).start()
        current = self._reads[key]
        while not current.future.done():
            if time.monotonic() > now + timeout_s:
                raise StillReading
            await asyncio.sleep(0.01)
        current.collected = True
        return current.future.result()


def _run(read: Callable[[], Any], into: _Read) -> None:
    try:
        try:
            result = read()
        finally:
            into.finished = time.monotonic()
    except Exception as error:
        into.future.set_exception(error)
    else:
        into.future.set_result(result)
