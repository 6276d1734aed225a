from unittest.mock import Mock

import pytest

from raywatch.journal.incident import DOWNTIME_PARTS
from raywatch.supervisor.announcer import Announcer
from raywatch.supervisor.downtime import Startup, split_downtime
from raywatch.supervisor.incidents import Incidents
from tests.supervisor.parts import HandClock


@pytest.mark.parametrize(("state", "action"), [("waiting", "wait"), ("starting", "warn")])
def test_a_run_without_progress_calls_for_a_person_once(state, action):
    clock, heard = HandClock(), []
    journal = Mock(next_incident=1, status=lambda: {"state": state, "detail": "2 of 3 GPUs", "step": 0})
    incidents = Incidents("run", Announcer(journal, heard.append), clock, alert_after_s=900)
    for _ in range(4):
        clock.at += 600
        incidents.expect_progress(None)
    (alert,) = heard
    assert (alert.action, alert.needs_person) == (action, True)
    assert f"no progress for 20 min: the run is {state} (2 of 3 GPUs)" in alert.summary


@pytest.mark.parametrize(
    ("detection_s", "rescued_at", "startup", "parts"),
    [
        (2, 103, Startup(103.5, 109, 1.5), [2, 1, 0.5, 4, 1.5, 1]),
        (0, 99.9, Startup(101, 110.2), [0, 0, 1, 9, 0, 0]),  # a planned move of an untracked function
        (2, 103, Startup(), [2, 1, 7, 0, 0, 0]),  # The next fault came before the function began.
        (2, 103, Startup(104), [2, 1, 1, 6, 0, 0]),
        (12, 113, Startup(), [10, 0, 0, 0, 0, 0]),
    ],
)
def test_the_parts_of_a_downtime_add_up_and_none_is_negative(detection_s, rescued_at, startup, parts):
    assert split_downtime(100, 10, detection_s, rescued_at, startup) == dict(zip(DOWNTIME_PARTS, parts, strict=True))
