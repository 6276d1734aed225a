import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest

from benchmarks.simulated import Actor, answer
from raywatch.diagnose.evidence import Activity
from raywatch.diagnose.phases import Phase
from raywatch.messages.heartbeat import Vitals
from raywatch.node.progress import Position
from raywatch.supervisor.attempt import Attempt
from raywatch.supervisor.nodes import Node
from raywatch.supervisor.overview import Overview
from raywatch.supervisor.process import Process

STEPPING = Vitals(Position(1, 0, Phase.STEP))
IN_PDB = Vitals(Position(1, 0, Phase.STEP, paused=True))
IN_GDB = Vitals(Position(1, 0, Phase.STEP), Activity(0, 0, traced=True))


@pytest.mark.parametrize("paused", [IN_PDB, IN_GDB])
def test_a_ranks_row_shows_a_pause_and_its_end_at_once(paused):
    clock, announcer = SimpleNamespace(now=lambda: 1000.0), mock.Mock()

    async def play():
        node = Node({"NodeID": "a", "NodeManagerAddress": "192.0.2.2", "NodeManagerPort": 1}, clock.now())
        worker = Process(Actor(), answer(), answer(after_s=600), node, None)
        attempt, overview = Attempt(1, [SimpleNamespace(node=node)], [worker], clock), Overview("run", announcer, clock)
        for vitals in (STEPPING, STEPPING, paused, paused, STEPPING):
            worker.hear(vitals, clock.now())
            overview.refresh(attempt, 0)

    with mock.patch("raywatch.supervisor.overview.Metrics"):
        asyncio.run(play())
    assert [call.args[3][0]["phase"] for call in announcer.journal.observe.call_args_list] == ["step", "paused", "step"]
