from types import SimpleNamespace

import pytest

from raywatch.messages.heartbeat import Vitals
from raywatch.node.progress import Position
from raywatch.supervisor.attempt import Attempt
from tests.supervisor.parts import HandClock


@pytest.mark.parametrize("tracked", [True, False])
def test_a_report_that_overtakes_the_heartbeat_does_not_settle_the_attempt(tracked):
    """Until that heartbeat, the run would seem to have started again from step 0."""
    worker = SimpleNamespace(vitals=Vitals(), heard_wall_s=HandClock.at - 1)
    attempt = Attempt(2, [SimpleNamespace()], [worker], HandClock())
    attempt.note_report()
    assert attempt.under_way_at is None

    worker.vitals, worker.heard_wall_s = Vitals(Position(239, start_step=239, tracked=tracked)), HandClock.at + 1
    assert attempt.under_way_at == (None if tracked else attempt.reported_at)
