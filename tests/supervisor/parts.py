"""Just enough of a cluster for one part of the supervisor. `tests/simulator` runs the whole of it."""

import asyncio
from types import SimpleNamespace

from raywatch.messages.heartbeat import Inside
from raywatch.supervisor.attempt import Attempt
from raywatch.supervisor.cluster import NodeInfo
from raywatch.supervisor.nodes import Node
from raywatch.supervisor.process import Process


class HandClock:
    at = 1000.0

    def now(self):
        return self.at

    wall = now


class UnstartedWorker:
    def __init__(self):
        self.started, self.warmed = asyncio.Future(), asyncio.Future()

    def inspect(self):
        return asyncio.sleep(0, Inside())


def attempt_of_one(clock):
    node = Node(NodeInfo("a", "192.0.2.2", 1, {}), clock.now())
    worker = Process(UnstartedWorker(), node, SimpleNamespace(clock=clock))
    return Attempt(1, [SimpleNamespace(node=node)], [worker], clock)
