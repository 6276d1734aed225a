"""The complete snapshots that the stores keep. An older one goes only when a newer one is as safe as it can be."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Collection, Coroutine
from typing import Any

from raywatch.checkpoint.folders import Manifest
from raywatch.checkpoint.plan import Fetches
from raywatch.checkpoint.snapshot import Key, Snapshot
from raywatch.supervisor.snapshots.inventory import ShardInventory
from raywatch.supervisor.snapshots.waiting import now
from raywatch.supervisor.timing import spawn

_MIRROR_EVERY_S = 2.0
_MOST = 3
"""If mirrors are slower than the snapshots come, those between the oldest and the newest go."""


class KeptSnapshots:
    def __init__(self, inventory: ShardInventory, on_change: Callable[[], None]) -> None:
        self._inventory, self._on_change = inventory, on_change
        self.all: list[Snapshot] = []
        """The oldest first."""
        self.rescued: Snapshot | None = None
        self.added_at = self._mirrored_at = -math.inf
        self._transfers: set[asyncio.Task[None]] = set()
        self._mirrors_s = deque[float](maxlen=3)

    @property
    def mirror_s(self) -> float:
        """How long it takes to mirror sharded state: the least of late, since some wait for a fault or fresh memory."""
        return min(self._mirrors_s, default=0.0)

    def add(self, snapshot: Snapshot, rescued: bool = False) -> None:
        if self.all and snapshot.moment < self.all[-1].moment and self._inventory.has(self.all[-1].shards):
            return
        older = [each for each in self.all if each.moment <= snapshot.moment]
        self.all = [*older[:1], *older[1:][2 - _MOST :], snapshot]
        self.added_at = now()
        if rescued:
            # The restart is about to fetch it to wherever it is needed.
            self.rescued, self._mirrored_at = snapshot, now()

    def unsaved(self, stored: Manifest | None) -> Snapshot | None:
        """The newest that could become a checkpoint, if it is newer than the `stored` one."""
        newer = (each for each in reversed(self.all) if stored is None or each.position.key > stored.position.key)
        return next((each for each in newer if not each.updated and self._inventory.has(each.shards)), None)

    def keep_only(self, start: Snapshot | None) -> None:
        """An attempt starts from this one. Later ones are of steps that it will take again."""
        older = [each for each in self.all if start and each.moment < start.moment and self._inventory.has(each.shards)]
        older.sort(key=lambda each: bool(each.portions) and self._inventory.is_mirrored(each.shards))
        self.all = [*older[-1:], start] if start else []

    def forget_after(self, key: Key) -> None:
        self.all = [each for each in self.all if each.position.key <= key]

    def forget_fallback(self) -> None:
        """Training has gone past the snapshot that cannot be stored, and needs the buffers of the one before it."""
        if len(self.all) > 1 and self.all[-1].updated:
            self.all = self.all[-1:]
            self._on_change()

    def deliver(self, fetches: Fetches) -> None:
        self._transfer(self._inventory.fetch(fetches, mirror=False))

    def is_idle(self) -> bool:
        """Whether no transfer is under way, and it is time to check the mirrors again."""
        return not self._transfers and now() - self._mirrored_at >= _MIRROR_EVERY_S

    def mirror(self, training: Collection[str], at_once: bool = False) -> None:
        """Mirrors the newest snapshot again now and then, since nodes come and go."""
        if self.all and not self._transfers and (at_once or now() - self._mirrored_at >= _MIRROR_EVERY_S):
            self._mirrored_at = now()
            self._transfer(self._mirror(training))

    async def _mirror(self, training: Collection[str]) -> None:
        snapshot = None
        while self.all and snapshot is not self.all[-1]:
            snapshot = self.all[-1]
            began, timed = now(), bool(snapshot.portions) and not self._inventory.is_mirrored(snapshot.shards)
            await self._inventory.mirror(snapshot.shards, training)
            if snapshot.portions and not self._inventory.is_mirrored(snapshot.shards):
                await self._inventory.refresh()  # The mirror may have failed because the only holder has just died.
            elif timed:
                self._mirrors_s.append(now() - began)
            # Between two attempts no buffer is needed, and the older one may yet outlast this one.
            if training and not snapshot.updated and self._inventory.has(snapshot.shards):
                place = next((place for place, each in enumerate(self.all) if each is snapshot), 0)
                # Another node's description of the same moment stands in for a layout that has got no mirror.
                alone = sum(snapshot.layout.name in names for names in self._inventory.view().values()) < 2
                twins = [each for each in self.all[:place] if alone and each.moment == snapshot.moment]
                self.all = [*twins[-1:], *self.all[place:]]
                self._on_change()

    def _transfer(self, work: Coroutine[Any, Any, None]) -> None:
        def end(task: "asyncio.Task[None]") -> None:
            self._transfers.discard(task)
            self._on_change()

        self._transfers.add(task := spawn(work))
        task.add_done_callback(end)
