"""A move one step before an epoch's end, which the rehearsal hits only by chance."""

import time
from types import SimpleNamespace
from unittest.mock import Mock

from raywatch.recover.attempt import Attempt
from raywatch.recover.restart import Restart
from raywatch.recover.timing import Clock
from raywatch.watch.progress import Position


def test_a_report_that_overtakes_the_heartbeat_does_not_count_the_whole_run_as_redone():
    last_heard_before_track = SimpleNamespace(vitals=SimpleNamespace(position=Position()))
    attempt = Attempt(2, [], [], Clock())
    attempt.launch(start_step=239)
    attempt.workers, attempt.reported_at = [last_heard_before_track], time.time()
    restart = Restart(Mock(tracked=True), *(Mock() for _ in range(6)))
    restart.settle(attempt)
    restart.incidents.close.assert_called_once_with(attempt.reported_at, 239)
