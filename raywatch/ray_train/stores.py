"""The run's shard stores, as Ray actors."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raywatch.checkpoint.folders import Manifest
from raywatch.checkpoint.snapshot import Key, Own, Shard, Snapshot
from raywatch.checkpoint.storage import Storage
from raywatch.messages.stores import Sources, StoreLost
from raywatch.ray_train.actors import RayActor
from raywatch.store.actor import MALLOC_SETTINGS, StoreActor
from raywatch.supervisor.timing import start_task

_Actor = ray.remote(num_cpus=0, enable_task_events=False, runtime_env={"env_vars": MALLOC_SETTINGS})(StoreActor)
_RETRY_S = 0.2


class RayStores:
    """Implements `Stores`, on the supervisor's loop. The actors belong to this process, and die with it."""

    def __init__(self, run_id: str, emit: Callable[..., None]) -> None:
        self._run_id, self._emit = run_id, emit
        self._links: dict[str, _RayStoreLink] = {}
        self._orders = ThreadPoolExecutor(1, "raywatch-stores")

    def at(self, node: str) -> "_RayStoreLink":
        if node not in self._links or self._links[node].lost.done():
            self._links[node] = _RayStoreLink(self._orders, self._run_id, node, self._actor_at, self._emit)
        return self._links[node]

    def end(self, node: str) -> None:
        if link := self._links.pop(node, None):
            link.end()

    def _actor_at(self, node: str) -> Any:
        link = self._links.get(node)
        return None if link is None else link.handle


class _RayStoreLink(RayActor):
    def __init__(
        self, orders: Executor, run_id: str, node: str, actor_at: Callable[[str], Any], emit: Callable[..., None]
    ) -> None:
        pinned = NodeAffinitySchedulingStrategy(node, soft=False)
        super().__init__(orders, lambda: _Actor.options(scheduling_strategy=pinned).remote(run_id))
        self._node, self._actor_at, self._emit = node, actor_at, emit
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._listener = asyncio.ensure_future(self._pass_on_warnings())

    @property
    def handle(self) -> Any:
        """The actor's handle, or None before it exists and after its death."""
        exists = self._created.done() and not self._created.exception() and not self.lost.done()
        return self._created.result() if exists else None

    async def holdings(self) -> frozenset[str]:
        return await self._call("holdings")

    async def prepare(self, sizes: Sequence[int]) -> None:
        await self._call("prepare", tuple(sizes))

    async def fetch(self, sources: Sources, mirror: bool) -> frozenset[str]:
        return await self._call("fetch", dict(sources), mirror, sources=sources)

    def drop(self, names: Collection[str]) -> None:
        if names and not self.lost.done():
            start_task(self._answer("drop", tuple(names)))

    async def keep_only(self, names: Collection[str]) -> None:
        await self._call("keep_only", tuple(names))

    async def read_left(self, pid: int, key: Key) -> tuple[Key, Own] | None:
        return await self._call("read_left", pid, key)

    async def write(self, snapshot: Snapshot, sources: Sources, storage: Storage, folder: str, file: str) -> dict:
        return await self._call("write", snapshot, dict(sources), storage, folder, file, sources=sources)

    async def load(self, storage: Storage, folder: str, manifest: Manifest) -> Snapshot:
        return await self._call("load", storage, folder, manifest)

    async def load_data(self, storage: Storage, folder: str, manifest: Manifest, shards: Sequence[Shard]) -> None:
        await self._call("load_data", storage, folder, manifest, tuple(shards))

    def end(self, why: str = "it was ended") -> None:
        if not self.lost.done():
            self.lost.set_result(why)
            self.kill()

    async def _call(self, method: str, *arguments: Any, sources: Sources | None = None) -> Any:
        peers = {node: self._actor_at(node) for nodes in (sources or {}).values() for node in nodes}
        result, error = await self._answer("call", method, peers, *arguments)
        if error is not None:
            raise error
        return result

    async def _answer(self, method: str, *arguments: Any) -> Any:
        while not self.lost.done():
            answer = self.call(method, *arguments)
            try:
                await asyncio.wait([answer, self.lost], return_when=asyncio.FIRST_COMPLETED)
                if answer.done():
                    return answer.result()
            except ActorUnavailableError:  # The connection broke. Ray does not know yet whether the process has died.
                await asyncio.sleep(_RETRY_S)
            except RayTaskError as error:  # It lives, but could not unpickle something, such as the user's filesystem.
                raise OSError(f"the store on node {self._node[:8]} failed: {_last_line(error)}") from error
            except RayError as error:
                self.end(_last_line(error))
            finally:
                answer.cancel()
        raise StoreLost(f"the shard store on node {self._node[:8]} has gone: {self.lost.result()}")

    async def _pass_on_warnings(self) -> None:
        """Also notices the store's death, so that `at` starts another."""
        with contextlib.suppress(StoreLost):
            while True:
                message, key = await self._answer("next_warning")
                self._emit("warning", key=key, message=f"{message} (node {self._node[:8]})")


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2]
