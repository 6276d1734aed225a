"""The nodes' shard stores. A shard has a name and a size, and stands for the weights that it was copied from."""

import asyncio
import hashlib
import pickle
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from raywatch import files
from raywatch.checkpoint.folders import RANKS, Damaged, Manifest
from raywatch.checkpoint.snapshot import Key, Shard, Snapshot
from raywatch.checkpoint.storage import Storage
from raywatch.messages.stores import Sources, StoreLost
from raywatch.node.pages import SMALL_BYTES
from testbed.simulator.machines import Machine, Process
from testbed.simulator.storage import Contents
from testbed.simulator.weights import Weights

if TYPE_CHECKING:
    from testbed.simulator.world import World

COPY_S_PER_BYTE, TOUCH_S_PER_BYTE = 0.14e-9, 4.8e-9
"""Into memory that has been touched, and into fresh memory."""
_STARTS_IN_S, _SILENT_PEER_S, _BUFFERS = 0.4, 3.0, 2


class Held(NamedTuple):
    size: int
    weights: Weights | None
    """None for frozen parameters."""
    buffer: object = None
    """The pool that a worker has taken its memory from."""


class Store(Process):
    """Both the process and the supervisor's link to it."""

    death = StoreLost

    def __init__(self, world: "World", machine: Machine) -> None:
        super().__init__(machine)
        self._world = world
        self.up_at = self.loop.now + _STARTS_IN_S
        self.shards: dict[str, Held] = {}
        self.failed: set[str] = set()
        """Those that it was to fetch for a worker, and could not."""
        self.doomed: set[str] = set()
        """The supervisor has asked to drop them."""
        self._fetching: dict[str, int] = {}
        self._touched_at: dict[object, float] = {}
        self._prepared_at = float("inf")

    def has_touched_buffer(self, pool: object, size: int) -> bool:
        """The first question begins the touching, unless `prepare` has."""
        ready_at = self._touched_at.setdefault(pool, min(self._prepared_at, self.loop.now + size * TOUCH_S_PER_BYTE))
        return self.loop.now >= ready_at and sum(each.buffer == pool for each in self.shards.values()) < _BUFFERS

    def put(self, name: str, held: Held) -> None:
        self.shards.setdefault(name, held)
        for worker in self.machine.workers.values():
            worker.wake()

    # What the supervisor asks.

    def holdings(self) -> asyncio.Future:
        return self.call(lambda: frozenset(self.shards))

    def prepare(self, sizes: Sequence[int]) -> asyncio.Future:
        def touch() -> None:
            if sizes:
                self._prepared_at = min(self._prepared_at, self.loop.now + sum(sizes) * TOUCH_S_PER_BYTE)

        return self.call(touch)

    def fetch(self, sources: Sources, mirror: bool) -> asyncio.Future:
        def begin(future: asyncio.Future) -> None:
            self.failed -= {shard.name for shard in sources}
            room = self._world.scenario.store_bytes - sum(each.size for each in self.shards.values())
            wanted = [
                each for each in sources if not mirror or each.size <= SMALL_BYTES or (room := room - each.size) > 0
            ]
            for shard in wanted:
                self._fetching[shard.name] = self._fetching.get(shard.name, 0) + 1
            self._gather(wanted, sources, lambda found: end(future, wanted, found))

        def end(future: asyncio.Future, wanted: list[Shard], found: dict[str, Held]) -> None:
            for name in (shard.name for shard in wanted if shard.name in self._fetching):
                self._fetching[name] -= 1
                if not self._fetching[name]:
                    del self._fetching[name]
                if name in found:
                    self.put(name, found[name]._replace(buffer=None))
                elif not mirror:
                    self.failed.add(name)
            for worker in self.machine.workers.values():
                worker.wake()
            self.answer(future, frozenset(shard.name for shard in sources if shard.name in self.shards))

        return self.call_slow(begin)

    def drop(self, names: Collection[str]) -> None:
        self._doom(set(names))
        self.tell(self._drop, set(names))

    def keep_only(self, names: Collection[str]) -> asyncio.Future:
        def sweep() -> None:
            self.failed.clear()
            self._doom(others := {*self.shards, *self._fetching} - set(names))
            self._drop(others)

        return self.call(sweep)

    def read_left(self, pid: int, key: Key) -> asyncio.Future:
        def read() -> Any:
            worker = self.machine.workers.get(pid)
            return worker.rank.left(key) if worker and worker.rank else None

        return self.call(read)

    def write(self, snapshot: Snapshot, sources: Sources, storage: Storage, folder: str, file: str) -> asyncio.Future:
        def gathered(future: asyncio.Future, found: dict[str, Held]) -> None:
            if len(found) < len(snapshot.shards):
                return self.answer(future, OSError("a shard could not be had from any node"))
            weights = self._world.invariants.read_shards(snapshot, [each.weights for each in found.values()])
            content = pickle.dumps(Contents(weights, snapshot.common, dict(snapshot.ranks)))
            size = snapshot.objects.get(file.removesuffix(".pt"), 0)
            self._at_storage(future, size, upload, content, weights)

        def upload(content: bytes, weights: Weights) -> dict:
            files.put(storage.filesystem, f"{folder}/{file}", content)
            if storage.filesystem is not self._world.bucket:
                self._world.invariants.set_aside(snapshot)
            return {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}

        written = self.call_slow(
            lambda future: self._gather(snapshot.shards, sources, lambda found: gathered(future, found))
        )
        self._world.invariants.writing(folder, written)
        return written

    def load(self, storage: Storage, folder: str, manifest: Manifest) -> asyncio.Future:
        job = self._world.scenario.job

        def download() -> Snapshot:
            for file, entry in manifest.files.items():
                if (
                    hashlib.sha256(self._world.bucket.objects.get(f"{folder}/{file}", b"")).hexdigest()
                    != entry["sha256"]
                ):
                    self._world.invariants.passed_over(folder)
                    raise Damaged(f"{file} does not match its hash")
            weights, common, ranks = pickle.loads(files.read(storage.filesystem, f"{folder}/{RANKS}"))
            name = f"stored{manifest.serial}"
            layout, whole = Shard(f"{name}-layout", 1000), Shard(name, job.state_bytes + job.frozen_bytes)
            for shard in (layout, whole):
                self.put(shard.name, Held(shard.size, weights))
            about = {"model": whole.size}, manifest.optimizers, common, ranks, manifest.metrics
            return Snapshot(manifest.position, layout, (whole,), *about)

        return self.call_slow(self._at_storage, job.state_bytes + job.frozen_bytes, download)

    # On its machine.

    def _serve(self, serve: Callable[..., object], arguments: tuple) -> None:
        if self.loop.now < self.up_at:
            self.loop.call_at(self.up_at, super()._serve, serve, arguments)
        else:
            super()._serve(serve, arguments)

    def _doom(self, names: set[str]) -> None:
        if not names.isdisjoint(self.shards.keys() - self.doomed):
            with self._world.invariants.overwriting():
                self.doomed |= names

    def _drop(self, names: set[str]) -> None:
        self.doomed -= names
        for name in names:
            self.shards.pop(name, None)
            self._fetching.pop(name, None)

    def _gather(self, shards: Iterable[Shard], sources: Sources, then: Callable[[dict[str, Held]], None]) -> None:
        """Reads each shard here, or from the first of its sources that lasts until the transfer has ended."""
        found = {shard.name: self.shards[shard.name] for shard in shards if shard.name in self.shards}
        untried = {shard: list(sources.get(shard, ())) for shard in shards if shard.name not in found}

        def try_next() -> None:
            peers = {shard: self._world.by_id[nodes.pop(0)] for shard, nodes in untried.items() if nodes}
            if not peers:
                return then(found)
            lent = {
                shard: (peer.store, peer.store.shards.get(shard.name)) for shard, peer in peers.items() if peer.store
            }
            size = sum(shard.size for shard, (store, held) in lent.items() if held and store.alive)
            silent = not all(map(self.machine.reaches, peers.values()))
            self.later(0.002 + size / self._world.scenario.network_bytes_per_s + _SILENT_PEER_S * silent, arrive, lent)

        def arrive(lent: dict[Shard, tuple["Store", Held | None]]) -> None:
            for shard, (store, held) in lent.items():
                if held and store.alive and self.machine.reaches(store.machine):
                    found[shard.name] = held
                    del untried[shard]
            try_next()

        try_next()

    def _at_storage(self, future: asyncio.Future, size: int, work: Callable[..., Any], *arguments: Any) -> None:
        def reach() -> None:
            try:
                self.answer(future, work(*arguments))
            except (OSError, Damaged) as error:
                self.answer(future, error)

        self.loop.call_later(self._world.storage_s(size), self.machine.deliver, self._serve, (reach, ()))


class Stores:
    def __init__(self, world: "World") -> None:
        self._world = world
        self._links: dict[str, Store] = {}

    def at(self, node: str) -> Store:
        if node not in self._links or self._links[node].known_dead:
            machine = self._world.by_id[node]
            machine.store = self._links[node] = Store(self._world, machine)
        return self._links[node]

    def end(self, node: str) -> None:
        if store := self._links.pop(node, None):
            with self._world.invariants.giving_back(store.machine):
                store.fail_calls()
            store.machine.send(store.die)
