"""The nodes' shard stores. A shard has a name and a size, and stands for the weights that it was copied from."""

import asyncio
import hashlib
import pickle
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from raywatch import files
from raywatch.checkpoint.contents import data_file
from raywatch.checkpoint.folders import RANKS, SHARDS, Damaged, Manifest
from raywatch.checkpoint.snapshot import Key, Shard, Snapshot
from raywatch.checkpoint.storage import Storage
from raywatch.messages.stores import Sources, StoreLost
from raywatch.node.pages import SMALL_BYTES
from testbed.simulator.machines import Machine, Process
from testbed.simulator.sharding import Span, span_of
from testbed.simulator.storage import Contents
from testbed.simulator.weights import Weights

if TYPE_CHECKING:
    from testbed.simulator.world import World

TOUCH_S_PER_BYTE = 4.8e-9
"""A copy into fresh memory."""
_STARTS_IN_S, _SILENT_PEER_S, _BUFFERS = 0.4, 3.0, 2


class Held(NamedTuple):
    size: int
    weights: Weights | None
    """None for frozen parameters."""
    buffer: object = None
    """The pool that a worker has taken its memory from."""
    span: Span | None = None
    """The piece of sharded state that it holds or, as a layout, describes."""
    workers: int | None = None
    """The only number of workers that it fits, if there is one."""
    one_ranks: bool = False
    """It was taken for a replica, and the other ranks have other values."""


class Store(Process):
    """Both the process and the supervisor's link to it."""

    death = StoreLost

    def __init__(self, world: "World", machine: Machine) -> None:
        super().__init__(machine)
        self._world = world
        self.up_at = self.loop.now + _STARTS_IN_S
        self.shards: dict[str, Held] = {}
        self.peak_bytes = 0
        self.failed: set[str] = set()
        """Those that it was to fetch for a worker, and could not."""
        self.doomed: set[str] = set()
        """The supervisor has asked to drop them."""
        self.fetching: dict[str, int] = {}
        self._touched_at: dict[object, float] = {}
        self._prepared_at, self._prepared_bytes = float("inf"), 0
        self._uploads_end_at = 0.0

    def has_touched_buffer(self, pool: object, size: int) -> bool:
        """The first question begins the touching, unless `prepare` has."""
        prepared_at = self._prepared_at if size <= self._prepared_bytes else float("inf")
        ready_at = self._touched_at.setdefault(pool, min(prepared_at, self.loop.now + size * TOUCH_S_PER_BYTE))
        return self.loop.now >= ready_at and sum(each.buffer == pool for each in self.shards.values()) < _BUFFERS

    def put(self, name: str, held: Held) -> None:
        self.shards.setdefault(name, held)
        if held.size > SMALL_BYTES:
            self.peak_bytes = max(self.peak_bytes, sum(each.size for each in self.shards.values()))
        for worker in self.machine.workers.values():
            worker.wake()

    # What the supervisor asks.

    def holdings(self) -> asyncio.Future:
        return self.call(lambda: frozenset(self.shards))

    def prepare(self, sizes: Sequence[int]) -> asyncio.Future:
        def touch() -> None:
            if sizes:
                self._prepared_bytes = sum(sizes)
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
                self.fetching[shard.name] = self.fetching.get(shard.name, 0) + 1
            self._gather(wanted, sources, lambda found: end(future, wanted, found))

        def end(future: asyncio.Future, wanted: list[Shard], found: dict[str, Held]) -> None:
            for name in (shard.name for shard in wanted if shard.name in self.fetching):
                self.fetching[name] -= 1
                if not self.fetching[name]:
                    del self.fetching[name]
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
            self._doom(others := {*self.shards, *self.fetching} - set(names))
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
            weights = self._world.invariants.read_shards(snapshot, list(found.values()))
            chunks = tuple(found[shard.name] for each in snapshot.portions for shard in each.shards)
            index = snapshot if file == SHARDS else None
            content = pickle.dumps(Contents(weights, snapshot.common, dict(snapshot.ranks), chunks, index))
            size = snapshot.objects.get(file.removesuffix(".pt"), 0)
            if chunks:  # A node's files of sharded state share its line to storage.
                speed, now = self._world.scenario.storage_bytes_per_s, self.loop.now
                self._uploads_end_at = max(self._uploads_end_at, now) + sum(each.size for each in chunks) / speed
                size = (self._uploads_end_at - now) * speed
            self._at_storage(future, size, upload, content)

        def upload(content: bytes) -> dict:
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
        job, name = self._world.scenario.job, f"stored{manifest.serial}"
        size = 1000 if SHARDS in manifest.files else job.state_bytes + job.frozen_bytes

        def download() -> Snapshot:
            saved = {file: self._read(folder, manifest, file) for file in manifest.files if ".distcp" not in file}
            weights, common, ranks, *_ = saved[RANKS]
            layout, whole = Shard(f"{name}-layout", 1000), Shard(name, size)
            for shard in (layout, whole):
                self.put(shard.name, Held(shard.size, weights))
            about = {"model": whole.size}, manifest.optimizers, common, ranks, manifest.metrics
            snapshot = Snapshot(manifest.position, layout, (whole,), *about)
            if SHARDS not in saved:
                return snapshot
            index, portions = saved[SHARDS].sharded, []
            for number, each in enumerate(index.portions):
                file = data_file("model", number)
                piece, pieces = each.team[0], index.position.world_size // len(each.team)
                layout = Shard(f"{name}-layout-{number}", 1000)
                self.put(layout.name, Held(1000, weights, span=span_of(piece, pieces, each.number, each.count)))
                data = Shard(f"{name}-{file}", (job.state_bytes + job.frozen_bytes) // pieces // each.count)
                portions.append(each._replace(layout=layout, shards=(data,), portable=manifest.workers is None))
            return replace(snapshot, sharded=index.sharded, apart=index.apart, portions=tuple(portions))

        return self.call_slow(self._at_storage, size * self._read_share(), download)

    def load_data(self, storage: Storage, folder: str, manifest: Manifest, shards: Sequence[Shard]) -> asyncio.Future:
        def download() -> None:
            found = {shard: self._read(folder, manifest, shard.name.partition("-")[2]).chunks[0] for shard in shards}
            for shard, held in found.items():
                self.put(shard.name, held._replace(size=shard.size, buffer=None))

        return self.call_slow(self._at_storage, sum(each.size for each in shards) * self._read_share(), download)

    # On its machine.

    def _serve(self, serve: Callable[..., object], arguments: tuple) -> None:
        if self.loop.now < self.up_at:
            self.loop.call_at(self.up_at, super()._serve, serve, arguments)
        else:
            super()._serve(serve, arguments)

    def _read(self, folder: str, manifest: Manifest, file: str) -> Contents:
        content = self._world.bucket.objects.get(f"{folder}/{file}", b"")
        if hashlib.sha256(content).hexdigest() != manifest.files[file]["sha256"]:
            self._world.invariants.passed_over(folder)
            raise Damaged(f"{file} does not match its hash")
        return pickle.loads(content)

    def _read_share(self) -> float:
        """How long reading takes, as a share of writing."""
        scenario = self._world.scenario
        return scenario.storage_bytes_per_s / (scenario.read_bytes_per_s or scenario.storage_bytes_per_s)

    def _doom(self, names: set[str]) -> None:
        if not names.isdisjoint(self.shards.keys() - self.doomed):
            with self._world.invariants.overwriting():
                self.doomed |= names

    def _drop(self, names: set[str]) -> None:
        self.doomed -= names
        for name in names:
            self.shards.pop(name, None)
            self.fetching.pop(name, None)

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
