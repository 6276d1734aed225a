"""A cluster that exists only in memory, behind the few Ray calls that the supervisor makes."""

import asyncio
import contextlib
import itertools
import pickle
import time
from concurrent.futures import Future
from types import SimpleNamespace
from unittest import mock

from raywatch.diagnose.evidence import Activity, Exit, GpuReading, Output
from raywatch.diagnose.phases import Phase
from raywatch.messages.heartbeat import Heartbeat, Vitals, Watched
from raywatch.node.progress import Position
from raywatch.supervisor.process import Hello

PER_NODE, STEP_S = 8, 0.1


def answer(make=lambda: None, after_s=0.0):
    """Stands for an object reference."""
    future = Future()
    future.set_running_or_notify_cancel()
    if after_s:
        asyncio.get_running_loop().call_later(after_s, lambda: future.set_result(make()))
    else:
        future.set_result(make())
    return SimpleNamespace(future=lambda: future)


class Actor:
    """Its methods are called as Ray's are. Those that it lacks answer None."""

    def __init__(self, **methods):
        self._methods = methods

    def __getattr__(self, name):
        return SimpleNamespace(remote=self._methods.get(name, lambda *arguments: answer()))


class AnsweredKnock:
    def __init__(self, address, port):
        pass

    def answer(self):
        return True

    def close(self):
        pass


class SimulatedCluster:
    shares_seat = True

    def __init__(self, ranks, pace=1.0):
        self._nodes = [f"{number:056x}" for number in range(-(-ranks // PER_NODE))]
        self._pids = itertools.count(1)
        self._pace = pace
        self.dead = set()
        self.began = time.monotonic()
        self.first_step = 0
        self.own_cpu_s = 0.0
        """Spent on playing the nodes, which a real controller would not pay."""

    def launch(self, seat):
        hello = Hello(Watched(next(self._pids), ("0",), None), None, None)
        return Actor(), answer(), answer(lambda: hello)

    @contextlib.contextmanager
    def in_place_of_ray(self):
        infos = [
            {"NodeID": node, "NodeManagerAddress": f"10.0.{n // 250}.{n % 250}", "NodeManagerPort": 1, "Alive": True}
            for n, node in enumerate(self._nodes)
        ]

        def table(bundles):
            return {"state": "CREATED", "bundles_to_node_id": {n: self._nodes[n // PER_NODE] for n in range(bundles)}}

        context = SimpleNamespace(get_actor_id=lambda: "controller", get_node_id=lambda: self._nodes[0])
        replacements = {
            "ray.nodes": lambda: infos,
            "ray.kill": lambda actor: None,
            "ray.get_runtime_context": lambda: context,
            "ray.util.placement_group": lambda bundles, **_: len(bundles),
            "ray.util.placement_group_table": table,
            "ray.util.remove_placement_group": lambda group: None,
            "raywatch._ray.draining_nodes": dict,
            "raywatch.supervisor.nodes.Knock": AnsweredKnock,
            "raywatch.supervisor.nodes._SentinelActor": SimpleNamespace(
                options=lambda **_: SimpleNamespace(remote=lambda *_: self._sentinel())
            ),
        }
        with contextlib.ExitStack() as stack:
            for name, replacement in replacements.items():
                stack.enter_context(mock.patch(name, replacement))
            yield self

    def _sentinel(self):
        pids = set()

        def watch(watched):
            pids.add(watched.pid)

        def stop(pid, timeout_s):
            pids.discard(pid)
            self.dead.discard(pid)
            return answer(lambda: (True, Vitals()))

        def heartbeat():
            began = time.thread_time()
            sent = pickle.dumps(Heartbeat({pid: self._vitals(pid) for pid in pids}, time.time()))
            self.own_cpu_s += time.thread_time() - began
            return pickle.loads(sent)

        return Actor(watch=watch, stop=stop, beat=lambda stalled, wait_s: answer(heartbeat, wait_s * self._pace))

    def _vitals(self, pid):
        age_s = time.monotonic() - self.began
        step = self.first_step + 1 + int(age_s / STEP_S / self._pace)
        position = Position(step, 0, Phase.STEP, step, 0.0, self.first_step, age_s, 0.0, tracked=True)
        gpu = GpuReading(pid % PER_NODE, f"GPU-{pid}", "simulated", 97.0, 60.0, 45.0, 300.0, 400.0, 2**34, 2**36)
        ended = Exit(9, None) if pid in self.dead else None
        return Vitals(position, Activity(age_s, 0), ended, (gpu,), Output(f"step {step}\n" if step % 50 == 0 else ""))
