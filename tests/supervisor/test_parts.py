import pytest

from raywatch.supervisor.selectors import matches, narrow
from raywatch.supervisor.timing import TICK_S, Clock

NODE = "ray.io/node-id"


@pytest.mark.parametrize(
    ("given", "avoid", "only", "expected"),
    [
        ({}, [], None, {}),
        ({"pool": "spot"}, ["b", "a"], None, {"pool": "spot", NODE: "!in(a,b)"}),
        ({NODE: "!c"}, ["a"], None, {NODE: "!in(a,c)"}),
        ({NODE: "in(a, b)"}, ["a"], None, {NODE: "in(b)"}),
        ({NODE: "a"}, ["a"], None, {NODE: "in(none)"}),
        ({}, [], "a", {NODE: "in(a)"}),
        ({NODE: "!a"}, [], "a", {NODE: "in(none)"}),
    ],
)
def test_narrowing_keeps_what_the_user_asked_for(given, avoid, only, expected):
    assert narrow(tuple(given.items()), avoid, only) == expected


@pytest.mark.parametrize(
    ("condition", "expected"), [("a", True), ("!a", False), ("in(b,c)", False), ("!in(b,c)", True)]
)
def test_matching(condition, expected):
    assert matches((("zone", condition),), {"zone": "a"}) is expected


def test_the_clock_leaves_out_the_controllers_own_stall():
    readings = iter([0.0, 0.25, 30.25, 30.5])
    clock = Clock(lambda: next(readings), float)
    assert [clock.now() for _ in range(3)] == [0.25, 0.25 + TICK_S, 0.5 + TICK_S]
