"""Of the checkpoints that raywatch adds by the clock, only the newest is kept, and never in place of the user's."""

from pathlib import Path

import pytest

from tests.integrations.harness import Script
from tests.runs.faults import Fault

SAVES = [(1, True, 9), (2, False, 5), (3, True, 1), (4, True, 1), (5, False, 6), (6, False, 7), (7, True, 1)]
BY_LOSS = {"num_to_keep": 2, "checkpoint_score_attribute": "loss", "checkpoint_score_order": "min"}


@pytest.mark.parametrize(
    ("keep", "last_two", "best_and_top"),
    [
        ({}, [[2, 5, 6], [2, 5, 6, 7]], [2, 6]),
        ({"num_to_keep": 2}, [[5, 6], [5, 6, 7]], [5, 6]),
        (BY_LOSS, [[2, 5, 6], [2, 5, 7]], [2, 2]),
    ],
    ids=["defaults", "num_to_keep", "by score"],
)
def test_only_the_newest_is_kept(cluster, keep, last_two, best_and_top):
    run = Script(cluster, "timed", saves=SAVES, keep=keep)
    assert run.value() == [*best_and_top, 7]
    assert run.lines("stored") == [[1], [2], [2, 3], [2, 4], [2, 5], *last_two]


def test_a_relaunch_replaces_it_but_not_by_one_with_a_nan_loss(cluster):
    first = Script(cluster, "timed", saves=SAVES[:3], keep={"num_to_keep": 1})
    assert first.value() == [2, 2, 3]
    saves = [(4, True, "nan"), (5, True, "nan"), (6, True, 1)]
    again = Script(cluster, "timed", name=first.name, saves=saves, keep={"num_to_keep": 1})
    assert again.value() == [2, 2, 6]
    assert (again.lines("resumed"), again.lines("stored")) == ([[3]], [[2, 3, 4], [2, 3, 5], [2, 6]])


def test_a_worker_that_is_killed_in_a_save_leaves_no_folder_behind(cluster):
    run = Script(cluster, "timed", [Fault("kill", 0, 2, point="reported")], saves=SAVES[:2], keep={})
    run.value()
    assert len(run.lines("scratch")) == 4 and not any(Path(folder).exists() for folder in run.lines("scratch"))
