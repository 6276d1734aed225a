"""Placement groups as Ray places them, and an autoscaler."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from raywatch.supervisor.selectors import matches
from testbed.simulator.machines import Machine

if TYPE_CHECKING:
    from testbed.simulator.world import World

_PLACED_AFTER_S, _AUTOSCALER_EVERY_S = 0.01, 1.0


@dataclass(eq=False)
class Group:
    strategy: str
    selectors: Sequence[Mapping[str, str]]
    bundles: list[Machine | None]
    homes: dict[int, Machine] = field(default_factory=dict)
    """Where each bundle was last placed."""
    blocked_by: Machine | None = None
    """Ray has chosen a node that has vanished, and waits for it."""

    @property
    def placed(self) -> bool:
        return None not in self.bundles


class Scheduler:
    """Each bundle takes one of a machine's seats."""

    def __init__(self, world: "World") -> None:
        self._world = world
        self.groups: dict[int, Group] = {}

    def create(self, number: int, strategy: str, selectors: Sequence[Mapping[str, str]]) -> None:
        self.groups[number] = Group(strategy, selectors, [None] * len(selectors))
        self.look_again()

    def remove(self, number: int) -> None:
        group = self.groups.pop(number, None)
        for machine in filter(None, group.bundles) if group else ():
            machine.free += 1
        self.look_again()

    def forget(self, machine: Machine) -> None:
        """Ray has marked it as dead, and places its bundles again."""
        for group in self.groups.values():
            group.bundles = [None if each is machine else each for each in group.bundles]
        self.look_again()

    def look_again(self) -> None:
        self._world.loop.call_later(_PLACED_AFTER_S, self._place_all)

    def waiting(self) -> list[Group]:
        return [group for group in self.groups.values() if not group.placed]

    def _place_all(self) -> None:
        for group in self.waiting():
            if (silent := group.blocked_by) and silent.listed and not silent.connected:
                continue
            chosen = self._choose(group)
            group.blocked_by = next((machine for machine in chosen.values() if not machine.answers), None)
            if chosen and not group.blocked_by:
                for index, machine in chosen.items():
                    group.bundles[index] = group.homes[index] = machine
                    machine.free -= 1

    def _choose(self, group: Group) -> dict[int, Machine]:
        """A machine for each bundle that lacks one, or for none."""
        free = {m: m.free for m in self._world.machines if m.listed and m.free and m.leaves_at is None}
        missing = [index for index, machine in enumerate(group.bundles) if machine is None]
        mine = {machine: group.bundles.count(machine) for machine in dict.fromkeys(group.bundles) if machine}
        spread, chosen = group.strategy.endswith("SPREAD"), {}
        if group.strategy == "STRICT_PACK":
            free = {machine: seats for machine, seats in free.items() if seats >= len(missing)}
        order = sorted(free, key=lambda machine: (free[machine] < len(missing), machine not in mine))
        for index in missing:
            selector = tuple(group.selectors[index].items())
            fitting = (m for m in order if free[m] and matches(selector, m.info.labels))
            machine = min(fitting, key=lambda m: mine.get(m, 0), default=None) if spread else next(fitting, None)
            if machine is None or (group.strategy == "STRICT_SPREAD" and machine in mine):
                return {}
            chosen[index], mine[machine] = machine, mine.get(machine, 0) + 1
            free[machine] -= 1
        return chosen


class Autoscaler:
    """Starts machines for the bundles that wait, and ends those that have been idle."""

    def __init__(self, world: "World", scheduler: Scheduler, most: int, boot_s: float, idle_s: float) -> None:
        self._world, self._scheduler = world, scheduler
        self._most, self._boot_s, self._idle_s = most, boot_s, idle_s
        self._booting = 0
        self._look()

    def _look(self) -> None:
        world = self._world
        world.loop.call_later(_AUTOSCALER_EVERY_S, self._look)
        machines = [machine for machine in world.machines[1:] if machine.running]
        wanted = 0
        for group in self._scheduler.waiting():
            wanted += group.bundles.count(None) * (world.scenario.seats if group.strategy == "STRICT_SPREAD" else 1)
        for machine in machines:
            if machine.busy or wanted:
                machine.idle_since = world.loop.now
            elif world.loop.now - machine.idle_since >= self._idle_s:
                world.give_back(machine)
        staying = sum(machine.leaves_at is None and machine.connected for machine in machines)
        while self._booting * world.scenario.seats < wanted and staying + self._booting < self._most:
            self._booting += 1
            world.loop.call_later(self._boot_s, self._join)

    def _join(self) -> None:
        def count() -> None:
            self._booting -= 1

        self._world.add_machine()
        self._world.loop.call_later(2 * _PLACED_AFTER_S, count)  # Until then, the bundles still wait for it.
