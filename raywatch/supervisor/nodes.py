"""The cluster's nodes, their sentinels and their heartbeats."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raywatch import _ray
from raywatch.diagnose.deadlines import SLOW_S
from raywatch.diagnose.faults import is_lost
from raywatch.diagnose.snapshot import NodeView
from raywatch.messages.heartbeat import INTERVAL_S, Heartbeat, Watched
from raywatch.node.knock import Knock, await_answers
from raywatch.sentinel.sentinel import Sentinel
from raywatch.supervisor.timing import Clock, in_thread, reply, reply_within, spawn, start_task

logger = logging.getLogger(__name__)

QUIET_S = 1.5 * INTERVAL_S
"""Silence that is worth a knock on the node's kernel."""
_STUCK_SENTINEL_S, _UNNEEDED_S, _DEFAULT_NOTICE_S = 30.0, 10.0, 120.0
_ANSWER_S, _KNOCK_LASTS_S = 0.2, 0.9
_SENTINEL_STARTS_WITHIN_S = 180.0
"""A head without CPUs starts one process at a time, so a new sentinel may queue behind others."""
_SentinelActor = ray.remote(num_cpus=0)(Sentinel)


class Node:
    def __init__(self, info: dict[str, Any], now: float, runs_driver: bool = False) -> None:
        self.id: str = info["NodeID"]
        self.runs_driver = runs_driver
        self.address: str = info["NodeManagerAddress"]
        self.port: int = info["NodeManagerPort"]
        self.labels: dict[str, str] = info.get("Labels", {})
        self.gone: str | None = None
        self.leaves_at: float | None = None
        """The Unix time at which its preemption notice runs out."""
        self.drill_until = 0.0
        self.retired = False
        self.giving_back: asyncio.Task | None = None
        self.cut_off_from: Node | None = None
        self.doubted = False
        """The last knock got no answer."""
        self.heard_at = self.answered_at = self.needed_at = self.knocked_at = now
        self.knocks: dict[Knock, float] = {}
        """Those without an answer so far, and when each was made."""
        self.sentinel: Any = None
        self.listener: asyncio.Task | None = None
        self.watched: dict[int, Watched] = {}
        self.clock_offsets_s: deque[float] = deque(maxlen=20)

    @property
    def shunned(self) -> bool:
        """No new seat should be placed here."""
        return bool(self.doubted or self.retired or self.leaves_at or self.cut_off_from)

    @cached_property
    def autoscaled(self) -> bool:
        try:
            return _ray.is_autoscaled(self.id)
        except Exception as error:
            logger.warning("raywatch: cannot tell whether an autoscaler owns %s (%s), so it stays", self.address, error)
            return False

    def knock(self, now: float) -> Knock:
        if self.listener is None and not self.doubted:
            self.answered_at = now  # Nobody has listened so far, so its silence starts here.
        knock = Knock(self.address, self.port)
        self.knocks[knock] = self.knocked_at = now
        return knock

    def read_knocks(self, now: float) -> None:
        for knock, made_at in list(self.knocks.items()):
            answer = knock.answer()
            if answer:
                self.answered_at, self.doubted, self.gone = now, False, None
            elif answer is False:
                self.gone, self.doubted = self.gone or f"Ray has stopped on {self.address}", True
            elif now - made_at >= _ANSWER_S and max(self.heard_at, self.answered_at) <= made_at:
                self.doubted = True
            if answer is not None or now - made_at >= _KNOCK_LASTS_S:
                del self.knocks[knock]
                knock.close()

    def view(self, now: float) -> NodeView:
        unanswered_s = now - max(self.heard_at, self.answered_at) if self.doubted else 0.0
        draining = self.leaves_at is not None
        return NodeView(self.id, self.address, now - self.heard_at, unanswered_s, self.gone, draining, self.runs_driver)


class Nodes:
    def __init__(
        self, run_id: str, clock: Clock, on_heartbeat: Callable[[Node, Heartbeat], None], warn: Callable[..., None]
    ) -> None:
        context = ray.get_runtime_context()
        self._arguments = (run_id, context.get_actor_id())
        self._home = context.get_node_id()
        self.clock, self._on_heartbeat, self._warn = clock, on_heartbeat, warn
        self._nodes: dict[str, Node] = {}
        self._listed_at = self._drains_at = -1e9
        self.silence_s = SLOW_S
        self.stalled = False
        """Sentinels look more closely while this is set."""

    def __iter__(self) -> Iterator[Node]:
        return iter(list(self._nodes.values()))

    def get(self, node_id: str) -> Node | None:
        if node_id not in self._nodes:
            self._list()
        return self._nodes.get(node_id)

    def is_lost(self, node: Node) -> bool:
        return is_lost(node.view(self.clock.now()), self.silence_s)

    def is_quiet(self, node: Node) -> bool:
        return node.doubted and self.clock.now() - node.heard_at > QUIET_S

    def refresh(self, needed: set[Node]) -> None:
        """Keep a sentinel on each node that is `needed`, and knock on those that are quiet."""
        now = self.clock.now()
        if now - self._listed_at >= 2:
            self._list()
        if now - self._drains_at >= INTERVAL_S:
            self._read_drains()
        needed = needed | {node.cut_off_from for node in self if node.cut_off_from}
        for node in self:
            if node in needed or node.watched or node.id == self._home:
                self.need(node)
            elif node.listener and now - node.needed_at > (0 if node.leaves_at or node.retired else _UNNEEDED_S):
                spawn(self._dismiss(node))
            elif node.retired and node.listener is None and node.giving_back is None and node.autoscaled:
                node.giving_back = spawn(self._give_back(node))
            quiet = node.listener is not None and now - node.heard_at > QUIET_S
            node.read_knocks(now)
            if (quiet or node.doubted) and now - node.knocked_at >= (1 if self.is_lost(node) else _ANSWER_S):
                node.knock(now)

    def need(self, node: Node) -> None:
        node.needed_at = self.clock.now()
        if node.listener is None and not node.gone:
            node.heard_at = node.answered_at = node.needed_at
            self._appoint(node)
            node.listener = spawn(self._listen(node))

    async def knock_on_all(self) -> None:
        """Ray would place seats on a vanished node for a minute, and wait on it. So look first."""
        self._list()
        self._read_drains()
        await await_answers([node.knock(self.clock.now()) for node in self if not node.doubted], 1.5 * _ANSWER_S)
        for node in self:
            node.read_knocks(self.clock.now())

    def watch(self, node: Node, watched: Watched) -> None:
        self.need(node)
        node.watched[watched.pid] = watched
        if node.sentinel:
            node.sentinel.watch.remote(watched)

    def shun_until_reachable(self, node: Node, peer: Node) -> None:
        async def await_mending() -> None:
            while not node.gone and not peer.gone and not peer.leaves_at:
                await asyncio.sleep(2)
                if peer.sentinel and await reply_within(
                    peer.sentinel.reaches.remote([(node.address, node.port)]), 5
                ) == [True]:
                    break
            node.cut_off_from = None

        node.cut_off_from = peer
        spawn(await_mending())

    async def close(self) -> None:
        await asyncio.gather(*(self._dismiss(node) for node in self if node.listener))

    async def _give_back(self, node: Node) -> None:
        """The autoscaler would keep it: it counts towards `min_workers`, and towards what the run has asked for."""
        while not node.gone:
            try:
                if await in_thread(_ray.end_node_if_idle, node.id, "raywatch retired it after a hardware fault"):
                    return
            except Exception as error:
                self._warn("give back", f"{node.address} is retired, but could not be given back yet ({error})")
            await asyncio.sleep(1)

    def _list(self) -> None:
        self._listed_at = now = self.clock.now()
        alive = {info["NodeID"]: info for info in ray.nodes() if info["Alive"]}
        for node_id in alive.keys() - self._nodes.keys():
            self._nodes[node_id] = Node(alive[node_id], now, node_id == self._home)
        for node_id in self._nodes.keys() - alive.keys():
            node = self._nodes.pop(node_id)
            while node.knocks:
                node.knocks.popitem()[0].close()
            node.gone = node.gone or f"Ray has marked {node.address} as dead"
            spawn(self._dismiss(node))

    def _read_drains(self) -> None:
        self._drains_at = self.clock.now()
        draining = _ray.draining_nodes()
        for node in self:
            if node.id in draining:
                node.leaves_at = draining[node.id] or node.leaves_at or time.time() + _DEFAULT_NOTICE_S
            elif node.drill_until:
                node.leaves_at = node.drill_until if time.time() < node.drill_until else None
                node.drill_until = node.leaves_at or 0.0

    def _appoint(self, node: Node) -> None:
        strategy = NodeAffinitySchedulingStrategy(node.id, soft=False)
        node.sentinel = _SentinelActor.options(lifetime="detached", scheduling_strategy=strategy).remote(
            *self._arguments
        )
        for watched in node.watched.values():
            node.sentinel.watch.remote(watched)

    async def _listen(self, node: Node) -> None:
        wait_s = 0.0
        while True:
            asked_at = self.clock.now()
            answer = start_task(reply(node.sentinel.beat.remote(self.stalled, wait_s)))
            patience_s = _STUCK_SENTINEL_S if wait_s else _SENTINEL_STARTS_WITHIN_S
            while not answer.done() and (node.doubted or self.clock.now() - asked_at < patience_s):
                await asyncio.wait([answer], timeout=5)
            if answer.done() and not answer.exception():
                heartbeat = answer.result()
                node.heard_at, node.doubted, wait_s = self.clock.now(), False, INTERVAL_S
                node.clock_offsets_s.append(heartbeat.wall_clock_s - time.time())
                try:
                    self._on_heartbeat(node, heartbeat)
                except Exception as error:
                    self._warn("heartbeat", f"a heartbeat could not be read ({error!r}); training goes on")
                continue
            await asyncio.sleep(2)  # Time for the knocks to show whether the whole node has gone.
            if not node.gone and not node.doubted and not node.leaves_at:
                why = type(answer.exception()).__name__ if answer.done() else "it does not answer"
                self._warn("sentinel", f"the sentinel on {node.address} failed ({why}) and is started again")
                ray.kill(node.sentinel)
                self._appoint(node)
                wait_s = 0.0

    async def _dismiss(self, node: Node) -> None:
        listener, sentinel, node.listener, node.sentinel = node.listener, node.sentinel, None, None
        if listener is None:
            return
        listener.cancel()
        if not node.gone and not node.doubted:
            await reply_within(sentinel.close.remote(), 6)
        with contextlib.suppress(Exception):
            ray.kill(sentinel)
