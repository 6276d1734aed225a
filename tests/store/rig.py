"""Stores and tracked ranks in one process, with no supervisor."""

import asyncio
import time
from dataclasses import replace
from pathlib import Path

import torch
from pyarrow.fs import LocalFileSystem
from torch import nn

from raywatch.checkpoint.folders import RANKS, Manifest
from raywatch.checkpoint.snapshot import Deal, Own, Position
from raywatch.checkpoint.storage import Storage
from raywatch.messages.link import Link
from raywatch.messages.snapshots import Resume
from raywatch.store.shard_store import ShardStore
from raywatch.worker import restore
from raywatch.worker.objects.group import Group
from raywatch.worker.staging import Stager

run = asyncio.run


def until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came to that"
        time.sleep(0.005)
    return result


class Nodes:
    """`limits` has the memory that a node can spare in all."""

    def __init__(self, path):
        self.path, self.stores, self.peers, self.limits, self.warnings = Path(path), {}, {}, {}, []
        self.storage = Storage(LocalFileSystem(), str(self.path / "storage"), 3, 300.0)

    def __getitem__(self, node):
        if node not in self.stores:
            warn = lambda message, key: self.warnings.append((node, key))  # noqa: E731
            self.stores[node] = ShardStore(self.folder(node), self._peer, warn, lambda: self._room(node))
        return self.stores[node]

    def folder(self, node):
        return self.path / (node + "-longer-than-the-address-of-a-socket" * 3)

    def kill(self, node):
        self.stores.pop(node).close()

    def close(self):
        for node in list(self.stores):
            self.kill(node)

    def holdings(self, node):
        return run(self[node].holdings())

    def sources(self, snapshot):
        held = {node: self.holdings(node) for node in self.stores}
        return {shard: [node for node in held if shard.name in held[node]] for shard in snapshot.shards}

    def fetch(self, node, snapshot, mirror=False):
        return run(self[node].fetch(self.sources(snapshot), mirror))

    def write(self, node, snapshot, name="checkpoint"):
        folder = self.path / name
        folder.mkdir(exist_ok=True)
        arguments = snapshot, self.sources(snapshot), self.storage, str(folder)
        names = [*(f"{each}.pt" for each in snapshot.objects), RANKS]
        files = {file: run(self[node].write(*arguments, file)) for file in names}
        return folder, Manifest(name, 1, snapshot.position, snapshot.optimizers, {}, files)

    def load(self, node, folder, manifest):
        return run(self[node].load(self.storage, str(folder), manifest))

    def _peer(self, node):
        return self.peers.get(node) or self.stores[node]

    def _room(self, node):
        pool = self.stores[node]._pool if node in self.stores else None
        used = sum(each.size - each.untouched() for each in (*pool._free, *pool._taken)) if pool else 0
        return self.limits.get(node, 1 << 40) - used


def network(width=256, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Linear(width, width))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


class Rank:
    def __init__(self, nodes, node, objects=None, rank=0, attempt="first"):
        self.objects, self.step = objects or network(), 0
        self.group = Group(self.objects)
        resume = Resume(attempt, Deal(1, ((0,),)))
        self.link = Link(rank, 2, nodes.storage, resume, None, lambda message: None, nodes.folder(node))
        self.stager = Stager(self.link, self.group)

    def train(self):
        model, optimizer = self.objects["model"], self.objects["optimizer"]
        optimizer.zero_grad()
        inputs = torch.randn(4, model[0].in_features, generator=torch.Generator().manual_seed(self.step))
        model(inputs).square().mean().backward()
        optimizer.step()
        self.step += 1
        return self

    def capture(self):
        return self.group.capture(Position(self.step, inside=True))

    def stage(self, parts=(0,), count=1, needed=True, capture=None, large=None, timeout_s=60, **options):
        capture = capture or self.capture()
        own = Own(capture.own, {"seed": 1}, None, large or {})
        return self.stager.stage(capture, own, parts, Deal(count, ()), needed=needed, timeout_s=timeout_s, **options)

    def routine(self, **options):
        """The first routine snapshot that finds a buffer."""
        return until(lambda: (staged := self.stage(needed=False, **options)).held and staged)

    def snapshot(self, **options):
        staged = self.stage(**options)
        return replace(staged.snapshot, ranks={self.link.rank: staged.own})

    def restore(self, snapshot):
        values = restore.open_snapshot(self.link, snapshot)
        restore.require_alike(self.group, values)
        restore.restore(self.group, values, self.link.rank)
        self.step = snapshot.position.step
        return self

    def state(self):
        return {name: _comparable(each) for name, each in self.objects.items()}


def _comparable(tracked):
    state = tracked if isinstance(tracked, dict) else tracked.state_dict()
    return state["state"] if isinstance(tracked, torch.optim.Optimizer) else state


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def names(shards):
    return {shard.name for shard in shards}
