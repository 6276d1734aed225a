import json
from dataclasses import replace

import pytest

from raywatch.diagnose.causes import Cause
from raywatch.diagnose.words import duration, format_ranks
from raywatch.journal.incident import Incident

HANG = Incident(1, "run", 1, 5.0, Cause.HANG, (3,), "192.0.2.14", 4812, "rank 3 hung", ("idle",), "restart", "Fix it.")


def test_the_message_gains_its_second_line_with_the_downtime():
    assert str(HANG) == "raywatch: rank 3 hung"
    assert str(replace(HANG, downtime_s=11.23, resumed_step=4812, steps_redone=0)) == (
        "raywatch: rank 3 hung\n          training again after 11.2 s, from step 4,812 (0 steps redone)"
    )


def test_advice_is_printed_only_when_a_person_is_needed():
    lines = str(replace(HANG, note="A note.", needs_person=True)).splitlines()
    assert [line.strip() for line in lines[1:]] == ["A note.", "Fix it."]


def test_the_dict_survives_json():
    assert json.loads(json.dumps(HANG.to_dict())) == HANG.to_dict()
    assert HANG.to_dict()["cause"] == "hang"


@pytest.mark.parametrize(
    ("seconds", "text"), [(-1, "0.0 s"), (2580, "43 min"), (7199, "2 h 0 min"), (7 * 86400, "7 d 0 h")]
)
def test_durations(seconds, text):
    assert duration(seconds) == text


def test_rank_lists():
    assert format_ranks([3]) == "rank 3"
    assert format_ranks([12, *range(8)]) == "ranks 0-7, 12"
    assert format_ranks(range(0, 40, 2), most_spans=6) == "ranks 0, 2, 4, 6, 8, 10 and 14 more"
