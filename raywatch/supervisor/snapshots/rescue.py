"""Gets the newest clean state out of the workers, any of which may be dead, stuck or silent."""

import time
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from raywatch.checkpoint.snapshot import Key, Own, Snapshot, Written
from raywatch.messages.link import Ask
from raywatch.messages.snapshots import Give, GiveOwn, Halt, Standing

Source = Literal["rescue", "kept_copy", "checkpoint", "nothing"]


@dataclass(frozen=True)
class Rescue:
    step: int | None
    """Where the next attempt starts. None if it starts afresh."""
    source: Source
    why: str
    """A clause that says why steps are redone. Empty if the live state was rescued."""


@dataclass(frozen=True)
class Deadlines:
    first_answer_s: float = 3.0
    other_answers_s: float = 0.5
    """After the first. The own state of a rank that misses it is read from its node."""
    left_s: float = 2.0
    """For that reading."""
    blamed_s: float = 0.03
    last_resort_s: float = 0.3
    """For the blamed ranks, if nobody else has anything."""
    settle_s: float = 10.0
    copy_s: float = 3.0
    copy_bytes_per_s: float = 50e6
    write_s: float = 60.0
    write_bytes_per_s: float = 10e6
    last_write_s: float = 120.0
    """How long storage is tried for a finished run's state, or three checkpoint intervals if that is less."""


class Offer(NamedTuple):
    key: Key
    rank: int
    live: bool
    size: int


class Haul(NamedTuple):
    state: Snapshot | Written
    live: bool
    ranks: dict[int, Own]


def ask_safely(ask: Ask, rank: int, request: Any) -> "Future[Any]":
    try:
        return ask(rank, request)
    except Exception as error:
        failed: Future[Any] = Future()
        failed.set_exception(error)
        return failed


def answers(futures: dict[Any, "Future[Any]"]) -> dict[Any, Any]:
    """What has come so far. A worker that has not called `track` answers None."""
    done = {rank: f for rank, f in futures.items() if f.done() and not f.cancelled() and f.exception() is None}
    return {rank: future.result() for rank, future in done.items() if future.result() is not None}


class Rescuer:
    """One rescue."""

    def __init__(self, ask: Ask, ranks: Iterable[int], blamed: set[int], deadlines: Deadlines) -> None:
        self._ask, self._ranks, self._blamed, self._deadlines = ask, sorted(ranks), blamed, deadlines
        self._standings: dict[int, Standing] = {}
        self._unanswered: dict[int, Future[Any]] = {}
        self.why = ""

    def run(self, patience_s: float, floor: Key, room: int) -> Haul | None:
        """Looks for state from `floor` on. If it is larger than `room`, the donor writes it to storage."""
        try:
            self._settle(patience_s)
            healthy = [rank for rank in self._standings if rank not in self._blamed]
            whys = [self._standings[rank].why for rank in sorted(healthy) if self._standings[rank].live is None]
            self.why = whys[0] if whys else "" if healthy else "no healthy worker was left to take the state from"
            haul = self._take(self._offers(healthy, floor), room)
            if haul is None:
                late = {rank: future for rank, future in self._unanswered.items() if rank in self._blamed}
                wait(late.values(), self._deadlines.blamed_s if healthy else self._deadlines.last_resort_s)
                self._standings.update(answers(late))
                haul = self._take(self._offers(self._blamed & self._standings.keys(), floor), room)
            return haul
        finally:
            for rank in self._ranks:
                ask_safely(self._ask, rank, Halt(even_if_dirty=True))

    def _settle(self, patience_s: float) -> None:
        """Halts the ranks, lets those behind catch up with the foremost, and waits while that can still happen."""
        began = time.monotonic()
        target, target_at = 0, began
        self._poll(self._ranks, Halt(target, planned=patience_s > 0), max(self._deadlines.first_answer_s, patience_s))
        while True:
            healthy = {rank: each for rank, each in self._standings.items() if rank not in self._blamed}
            keys = {each.live for each in healthy.values()}
            if not healthy or (len(keys) == 1 and None not in keys):
                return
            now = time.monotonic()
            foremost = max(each.step for each in healthy.values())
            # A rank that is one update behind already has its gradients, and is about to use them.
            if foremost > target:
                target, target_at = foremost, now
            behind = any(each.step < target for each in healthy.values()) and now < target_at + 0.1
            moving = behind or any(each.settles_in_s > 0 for each in healthy.values())
            if now > began + patience_s and not (moving and now < began + self._deadlines.settle_s):
                return
            time.sleep(min(0.05, 0.002 + (now - began) / 10))
            self._poll(healthy, Halt(target, planned=patience_s > 0), self._deadlines.first_answer_s)

    def _poll(self, ranks: Iterable[int], request: Any, timeout_s: float) -> None:
        futures = self._gather(ranks, request, timeout_s)
        for rank in futures:
            self._standings.pop(rank, None)
        self._standings.update(answers(futures))
        self._unanswered.update({rank: future for rank, future in futures.items() if not future.done()})

    def _gather(self, ranks: Iterable[int], request: Any, timeout_s: float) -> dict[int, "Future[Any]"]:
        futures = {rank: ask_safely(self._ask, rank, request) for rank in ranks}
        healthy = {rank: future for rank, future in futures.items() if rank not in self._blamed}
        deadline = time.monotonic() + timeout_s
        while not answers(healthy) and time.monotonic() < deadline:
            if not (pending := [future for future in healthy.values() if not future.done()]):
                break
            wait(pending, deadline - time.monotonic(), FIRST_COMPLETED)
        wait(healthy.values(), self._deadlines.other_answers_s)
        wait([futures[rank] for rank in futures.keys() - healthy.keys()], self._deadlines.blamed_s)
        return futures

    def _offers(self, ranks: Iterable[int], floor: Key) -> list[Offer]:
        offers = []
        for rank in ranks:
            standing = self._standings[rank]
            if standing.live is not None and rank not in self._blamed and standing.live >= floor:
                offers.append(Offer(standing.live, rank, True, standing.size))
            offers += [Offer(key, rank, False, standing.size) for key in standing.kept if key > floor]
        return sorted(offers, key=lambda offer: (offer.key, offer.live, -offer.rank), reverse=True)

    def _take(self, offers: list[Offer], room: int) -> Haul | None:
        limits = self._deadlines
        for offer in offers:
            if offer.rank not in self._standings:
                continue
            copy_s = limits.copy_s + offer.size / limits.copy_bytes_per_s
            write_s = limits.write_s + offer.size / limits.write_bytes_per_s if offer.size > room else 0
            owns = self._gather(self._standings, GiveOwn(offer.key), limits.first_answer_s)
            future = ask_safely(self._ask, offer.rank, Give(offer.key, offer.live, copy_s * 0.8, write_s > 0))
            wait([future], copy_s + write_s)
            state = answers({offer.rank: future}).get(offer.rank)
            if isinstance(state, (Snapshot, Written)):
                if offer.live:
                    self.why = ""
                return Haul(state, offer.live, {rank: answer.own for rank, answer in answers(owns).items()})
            self.why = state or f"rank {offer.rank} failed while it handed over the state"
            if state is None:
                del self._standings[offer.rank]
        return None
