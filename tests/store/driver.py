"""Drives the stores of three nodes from an actor, as the controller does. Prints what it saw."""

import asyncio
import hashlib
import json
import os
import pickle
import random
import signal
import sys
import tempfile
import time

import psutil
import ray
from pyarrow.fs import LocalFileSystem
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raywatch.checkpoint.folders import RANKS, Damaged, Manifest
from raywatch.checkpoint.snapshot import Position, Shard
from raywatch.checkpoint.storage import Storage
from raywatch.ray_train.stores import RayStores


def on(node):
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False), "num_cpus": 0}


@ray.remote(num_cpus=0)
class Hands:
    """Sees the store's process on its node."""

    def stores(self):
        found = psutil.process_iter(["cmdline", "status"])
        return [each.pid for each in found if "ray::StoreActor" in "".join(each.info["cmdline"] or ())]

    def signal(self, number):
        (pid,) = self.stores()
        os.kill(pid, number)


class Foreign:
    def __reduce__(self):
        return __import__, ("a_module_that_the_node_lacks",)


async def outcome(call):
    try:
        return await call
    except Exception as error:
        return type(error).__name__


@ray.remote(num_cpus=0)
class Owner:
    async def drive(self, nodes, hands, folder):
        seen, warnings = {}, []
        self.stores = stores = RayStores("stores", lambda kind, key, message: warnings.append(key))
        a, b, c = (stores.at(node) for node in nodes)
        large = {0: {"bank": random.randbytes(30_000_000)}}
        content = pickle.dumps({"common": b"", "ranks": {0: (b"", {}, None)}, "large": large})
        files = {RANKS: {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}}
        manifest, storage = Manifest("", 1, Position(), {}, {}, files), Storage(LocalFileSystem(), folder, 1, 1)
        try:
            await a.load(storage, folder, manifest)
        except Damaged as damage:
            seen["damage"] = str(damage)
        seen["an argument that cannot be unpickled"] = await outcome(a.load(Foreign(), folder, manifest))
        with open(f"{folder}/{RANKS}", "wb") as file:
            file.write(content)
        snapshot = await a.load(storage, folder, manifest)
        await b.fetch(dict.fromkeys(snapshot.shards, nodes[:1]), False)
        await b.fetch({Shard("vast", 1 << 50): nodes[:1]}, True)

        await hands.signal.remote(signal.SIGSTOP)
        waiting = asyncio.ensure_future(outcome(a.holdings()))
        fetched = await c.fetch(dict.fromkeys(snapshot.shards, nodes[:2]), False)
        seen["fetched past a stopped store"] = fetched == {shard.name for shard in snapshot.shards}
        await hands.signal.remote(signal.SIGKILL)
        seen["after a kill"] = [await waiting, await outcome(a.holdings()), list(await stores.at(nodes[0]).holdings())]

        os.unlink(f"{folder}/{RANKS}")
        await stores.at(nodes[0]).write(snapshot, dict.fromkeys(snapshot.shards, nodes[2:]), storage, folder, RANKS)
        with open(f"{folder}/{RANKS}", "rb") as file:
            seen["written from another node"] = pickle.load(file)["large"] == large
        stores.end(nodes[1])
        return {**seen, "after an end": await outcome(b.holdings()), "warnings": warnings}


def main():
    ray.init()
    home = ray.get_runtime_context().get_node_id()
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeID"] != home][:3]
    owner, hands = Owner.options(**on(home)).remote(), Hands.options(**on(nodes[0])).remote()
    seen = ray.get(owner.drive.remote(nodes, hands, tempfile.mkdtemp(dir=sys.argv[1])))
    ray.kill(owner)
    deadline = time.monotonic() + 60
    while (left := ray.get(hands.stores.remote())) and time.monotonic() < deadline:
        time.sleep(0.1)
    print(json.dumps({**seen, "left by a dead owner": left}))


if __name__ == "__main__":
    main()
