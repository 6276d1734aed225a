"""Seats: placement-group bundles that outlive restarts.

The seats that a run cannot start without are one group, so that gang scheduling and the placement strategy stay
Ray's. Each further seat is a group of its own.
"""

import asyncio
import itertools
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import ray
from ray.util.placement_group import PlacementGroup

from raywatch import _ray
from raywatch.sentinel.sentinel import group_prefix
from raywatch.supervisor.nodes import Node, Nodes
from raywatch.supervisor.process import Process
from raywatch.supervisor.selectors import Selector, matches, narrow
from raywatch.supervisor.timing import Clock, Wakeup, spawn

_PLACED_WITHIN_S = 0.5
"""Ray places a group in milliseconds if it can. One that takes longer waits for machines."""


@dataclass(frozen=True)
class Demand:
    resources: dict[str, float]
    strategy: str
    least: int
    selectors: tuple[Selector, ...]
    """One for each worker of the run at its largest."""
    spares: int


@dataclass(eq=False)
class Seat:
    group: PlacementGroup
    index: int
    selector: Selector
    node: Node
    understudy: Process | None = None
    worker: Process | None = None
    """It stays set until the process is known to be gone."""
    rank: int | None = None
    retired: bool = False

    @property
    def warm(self) -> bool:
        return self.understudy is not None and self.understudy.warm

    def retire(self) -> None:
        """Its node gets no new seat either, since that could be the same GPU."""
        self.retired = self.node.retired = True


@dataclass(eq=False)
class _Group:
    handle: PlacementGroup
    selectors: tuple[Selector, ...]
    asked_with: list[dict[str, str]]
    asked_at: float
    gang: bool
    seats: dict[int, Seat] = field(default_factory=dict)
    placed: bool = False


class Seats:
    def __init__(
        self, run_id: str, demand: Demand, nodes: Nodes, clock: Clock, dismiss: Callable[[Seat], Awaitable[None]]
    ) -> None:
        self.demand = demand
        self.wakeup = Wakeup()
        self._names = (f"{group_prefix(run_id)}{number}" for number in itertools.count())
        self._nodes, self._clock, self._dismiss = nodes, clock, dismiss
        self._groups: list[_Group] = []
        self._wanted: asyncio.Future[None] | None = None
        self._removals: set[asyncio.Task] = set()
        self._knocked_at = 0.0

    def all(self) -> list[Seat]:
        return [seat for group in self._groups for seat in group.seats.values()]

    def staying(self) -> list[Seat]:
        """The seats that a next attempt could use, the best first."""
        seats = self.all()
        quiet = {node: self._nodes.is_quiet(node) for node in {seat.node for seat in seats} if self._stays(node)}
        seats = [seat for seat in seats if seat.node in quiet and not seat.retired]
        seats.sort(key=lambda seat: (quiet[seat.node], not seat.warm, seat.rank is None))
        if self.demand.strategy == "STRICT_SPREAD":
            return list({seat.node: seat for seat in reversed(seats)}.values())[::-1]
        if self.demand.strategy == "STRICT_PACK" and seats:
            fullest = Counter(seat.node for seat in seats).most_common(1)[0][0]
            return [seat for seat in seats if seat.node is fullest]
        return seats

    def choose(self) -> list[Seat]:
        """Seats for as many workers as can be had. Survivors keep their ranks where they can."""
        pools: dict[Selector, list[Seat]] = defaultdict(list)
        for seat in reversed(self.staying()):
            pools[seat.selector].append(seat)
        filled = itertools.takewhile(lambda selector: pools[selector], self.demand.selectors)
        chosen = [pools[selector].pop() for selector in filled]
        keeping = {seat.rank: seat for seat in chosen if seat.rank is not None and seat.rank < len(chosen)}
        others = (seat for seat in chosen if seat.rank is None or keeping.get(seat.rank) is not seat)
        by_node: dict[Node, list[Seat]] = defaultdict(list)
        for rank in range(len(chosen)):
            seat = keeping.get(rank) or next(others)
            by_node[seat.node].append(seat)
        return [seat for seats in by_node.values() for seat in seats]

    def when_enough(self) -> "asyncio.Future[None]":
        """Done once `choose` gives enough seats to start, all of them empty."""
        self._wanted = asyncio.get_running_loop().create_future()
        self.wakeup.set()
        return self._wanted

    def shortage(self) -> str:
        """Such as "6 of 8 GPUs"."""
        room, gpus = min(self._room(), self.demand.least), self.demand.resources.get("GPU")
        if gpus:
            return f"{room * gpus:g} of {self.demand.least * gpus:g} GPUs"
        return f"room for {room} of {self.demand.least} workers"

    def _room(self) -> int:
        """How many more seats the nodes at hand could take."""
        resources, free = self.demand.resources, _ray.free_resources()
        room = 0
        for node in self._nodes:
            if not node.shunned and any(matches(selector, node.labels) for selector in set(self.demand.selectors)):
                has = free.get(node.id, {})
                fits = min((int(has.get(name, 0) / need + 1e-6) for name, need in resources.items()), default=1)
                room += min(fits, 1) if self.demand.strategy == "STRICT_SPREAD" else fits
        return room

    async def tend(self) -> float:
        """Bring the groups in line with what the run needs. Returns the time until it should be called again."""
        for group in list(self._groups):
            self._read_placement(group)
            of_use = any(map(self._is_of_use, group.seats.values()))
            if group.placed and (not of_use or self._holds_retired_node(group)):
                self._release(group)
        wanted = self._wanted is not None and not self._wanted.done()
        if wanted and len(self.choose()) < self.demand.least:
            await self._ask_anew()
        elif any(group.placed for group in self._groups):
            await self._top_up()

        if self._wanted and not self._wanted.done() and self._can_start():
            self._wanted.set_result(None)
        return 0.02 if self._landing() else 0.25 if wanted else 0.5

    async def release_all(self) -> None:
        for group in list(self._groups):
            self._release(group)
        if self._removals:
            await asyncio.wait(self._removals)

    def _can_start(self) -> bool:
        chosen = self.choose()
        landing = len(chosen) < len(self.demand.selectors) and self._landing()
        return len(chosen) >= self.demand.least and not landing and not any(seat.worker for seat in chosen)

    def _stays(self, node: Node) -> bool:
        return not (node.leaves_at or node.cut_off_from or self._nodes.is_lost(node))

    def _is_of_use(self, seat: Seat) -> bool:
        return self._in_use(seat) or (not seat.retired and self._stays(seat.node))

    def _holds_retired_node(self, group: _Group) -> bool:
        """Ray frees no single bundle, so between two attempts the whole group goes, or that node would stay billed."""
        retired = {seat.node for seat in group.seats.values() if seat.node.retired and seat.node.autoscaled}
        if not retired or any(map(self._in_use, self.all())):
            return False
        return bool(retired - {seat.node for seat in self.all() if self._is_of_use(seat)})

    def _in_use(self, seat: Seat) -> bool:
        return seat.worker is not None and seat.rank is not None

    def _landing(self) -> bool:
        now = self._clock.now()
        return any(not group.placed and now - group.asked_at < _PLACED_WITHIN_S for group in self._groups)

    def _read_placement(self, group: _Group) -> None:
        # Once Ray knows a node to be dead, it places that node's bundles again.
        if group.placed and not any(seat.node.gone for seat in group.seats.values()):
            return
        table = ray.util.placement_group_table(group.handle)
        if table.get("state") == "REMOVED":
            self._release(group)
        if table.get("state") != "CREATED":
            return
        nodes = {index: self._nodes.get(node_id) for index, node_id in table["bundles_to_node_id"].items()}
        for index, node in nodes.items():
            old = group.seats.get(index)
            if node is not None and (old is None or (old.node is not node and not self._in_use(old))):
                if old:
                    self._dismiss(old)
                group.seats[index] = Seat(group.handle, index, group.selectors[index], node, retired=node.retired)
                self._nodes.need(node)
        group.placed = len(group.seats) == len(nodes)

    async def _ask_anew(self) -> None:
        """Too few seats are left. Holding on to them could deadlock with another run that does the same."""
        gang = next((group for group in self._groups if group.gang and not group.placed), None)
        if gang is None and self._landing():
            return
        if gang is None:
            await self.release_all()
        if gang is None or self._clock.now() - self._knocked_at > 1:
            await self._knock()
        selectors, shunned = self.demand.selectors[: self.demand.least], self._shunned()
        narrowed = [narrow(selector, shunned) for selector in selectors]
        if gang is not None:
            self._read_placement(gang)
        if gang is None or (not gang.placed and gang.asked_with != narrowed):
            await self.release_all()
            self._ask(selectors, narrowed, gang=True)

    async def _top_up(self) -> None:
        kinds = itertools.cycle(dict.fromkeys(self.demand.selectors))
        missing = Counter([*self.demand.selectors, *itertools.islice(kinds, self.demand.spares)])
        staying = self.staying()
        quiet = {node for node in {seat.node for seat in staying} if self._nodes.is_quiet(node)}
        missing.subtract(seat.selector for seat in staying if seat.node not in quiet)
        # The newest first, since an older spare is the more likely to be warm.
        for group in [group for group in reversed(self._groups) if not group.gang]:
            selector = group.selectors[0]
            if group.placed:
                seat = group.seats[0]
                if missing[selector] < 0 and seat.worker is None and seat not in self.choose():
                    missing[selector] += 1
                    self._release(group)
            elif missing[selector] <= 0 or group.asked_with != [self._narrow_single(selector)]:
                self._release(group)
            else:
                missing[selector] -= 1
        # Under a strict strategy, each seat's place depends on those before it.
        strict = self.demand.strategy.startswith("STRICT")
        # A spare that is about to be used up is replaced ahead of the verdict, for a second loss. But only on a
        # node at hand: a moment's silence must not make the autoscaler start a machine.
        if quiet and (strict or not self.demand.spares or self._room() < (+missing).total()):
            missing.subtract(seat.selector for seat in staying if seat.node in quiet)
        pending = any(not group.placed for group in self._groups)
        if pending and self._clock.now() - self._knocked_at > 2:
            await self._knock()
        if not +missing or (strict and pending):
            return
        await self._knock()
        for selector in list(missing.elements())[: 1 if strict else None]:
            self._ask((selector,), [self._narrow_single(selector)], gang=False)

    def _narrow_single(self, selector: Selector) -> dict[str, str]:
        if not self.demand.strategy.startswith("STRICT"):
            return narrow(selector, self._shunned())
        taken = {seat.node.id for seat in self.staying()}
        if self.demand.strategy == "STRICT_SPREAD":
            return narrow(selector, self._shunned() | taken)
        return narrow(selector, self._shunned(), only=next(iter(taken), None))

    async def _knock(self) -> None:
        await self._nodes.knock_on_all()
        self._knocked_at = self._clock.now()

    def _shunned(self) -> set[str]:
        return {node.id for node in self._nodes if node.shunned}

    def _ask(self, selectors: tuple[Selector, ...], narrowed: list[dict[str, str]], gang: bool) -> None:
        handle = ray.util.placement_group(
            [self.demand.resources] * len(selectors),
            strategy=self.demand.strategy if gang else "PACK",
            name=next(self._names),
            bundle_label_selector=narrowed if any(narrowed) else None,
        )
        self._groups.append(_Group(handle, selectors, narrowed, self._clock.now(), gang))

    def _release(self, group: _Group) -> None:
        self._groups.remove(group)
        dismissals = [self._dismiss(seat) for seat in group.seats.values()]

        async def remove() -> None:
            await asyncio.gather(*dismissals)
            ray.util.remove_placement_group(group.handle)

        removal = spawn(remove())
        self._removals.add(removal)
        removal.add_done_callback(self._removals.discard)
