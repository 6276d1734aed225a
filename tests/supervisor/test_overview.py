import asyncio
from unittest import mock

import pytest

from raywatch.diagnose.evidence import Activity
from raywatch.diagnose.phases import Phase
from raywatch.messages.heartbeat import Vitals
from raywatch.node.progress import Position
from raywatch.supervisor.overview import Overview
from tests.supervisor.parts import HandClock, attempt_of_one

STEPPING = Vitals(Position(1, 0, Phase.STEP))
IN_PDB = Vitals(Position(1, 0, Phase.STEP, paused=True))
IN_GDB = Vitals(Position(1, 0, Phase.STEP), Activity(0, 0, traced=True))


@pytest.mark.parametrize("paused", [IN_PDB, IN_GDB])
def test_a_ranks_row_shows_a_pause_and_its_end_at_once(paused):
    clock, announcer = HandClock(), mock.Mock()

    async def play():
        attempt, overview = attempt_of_one(clock), Overview(mock.Mock(), announcer, clock)
        (worker,) = attempt.workers
        for vitals in (STEPPING, STEPPING, paused, paused, STEPPING):
            worker.hear(vitals, clock.now())
            overview.refresh(attempt, 0)

    asyncio.run(play())
    assert [call.args[3][0]["phase"] for call in announcer.journal.observe.call_args_list] == ["step", "paused", "step"]
