import asyncio
import time
from types import SimpleNamespace

import pytest

from benchmarks.simulated import Actor, answer
from raywatch import WatchConfig
from raywatch.diagnose.phases import Phase
from raywatch.diagnose.retries import Allowance
from raywatch.recover.attempt import Attempt
from raywatch.recover.lessons import Lessons
from raywatch.recover.nodes import Node
from raywatch.recover.process import Process
from raywatch.recover.referee import Referee
from raywatch.recover.saves import Saves
from raywatch.watch.heartbeat import Vitals
from raywatch.watch.progress import Position


@pytest.mark.parametrize(("worked_s", "deadline_s"), [(5, 120), (300, 300), (900, 600)])
def test_an_untracked_runs_deadline_grows_with_its_unsaved_work_but_not_with_the_stall(
    monkeypatch, worked_s, deadline_s
):
    clock = SimpleNamespace(at=1000.0, now=lambda: clock.at)
    monkeypatch.setattr(time, "time", clock.now)

    async def deadline_after(stalled_s):
        node = Node({"NodeID": "a", "NodeManagerAddress": "192.0.2.2", "NodeManagerPort": 1}, clock.at)
        worker = Process(Actor(), answer(), answer(after_s=600), node, None)
        attempt = Attempt(1, [SimpleNamespace(node=node)], [worker], clock)
        referee = Referee(attempt, WatchConfig(), Lessons(Allowance()), None, None, Saves(None, 300))
        worker.hear(Vitals(Position(50, 0, Phase.STEP, moves=50, first_step_s=worked_s)), clock.at)
        referee.judge(tracked=False, has_spare=False)
        clock.at += stalled_s
        referee.judge(tracked=False, has_spare=False)
        return referee.limits.idle_s

    assert [asyncio.run(deadline_after(stalled_s)) for stalled_s in (0, 119, 500)] == [deadline_s] * 3
