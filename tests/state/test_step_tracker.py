"""`StepTracker`'s transitions."""

import threading

import pytest

from raywatch.checkpoint.snapshot import Position
from raywatch.messages.snapshots import Halt
from raywatch.worker.objects.group import WRITTEN_OUTSIDE, Capture
from raywatch.worker.step_tracker import StepState, StepTracker
from tests.state.harness import wait_until

BOUNDARY = Capture(Position(step=3, inside=True), b"", {}, None, [])
EVENTS = {
    "capture": lambda tracker: tracker.begin_capture(),
    "clean": lambda tracker: tracker.end_capture(BOUNDARY),
    "untrusted": lambda tracker: tracker.end_capture(BOUNDARY, trusted=False),
    "queued": lambda tracker: tracker.end_capture(BOUNDARY._replace(events=["a GPU's"])),
    "begin": lambda tracker: tracker.begin_update(),
    "end": lambda tracker: tracker.end_update("a step"),
    "unnoted": lambda tracker: tracker.end_update(None),
    "raise": lambda tracker: tracker.interrupt(),
    "dirty": lambda tracker: tracker.dirty("in an evaluation"),
}


def after(events):
    tracker = StepTracker(3)
    for event in events.split():
        EVENTS[event](tracker)
    return tracker


@pytest.mark.parametrize(
    ("events", "state", "step", "live", "steps"),
    [
        ("", StepState.DIRTY, 3, False, None),
        ("capture", StepState.CAPTURING, 3, False, None),
        ("capture clean", StepState.CLEAN, 3, True, None),
        ("clean raise", StepState.CLEAN, 3, True, None),
        ("clean dirty", StepState.DIRTY, 3, False, None),
        ("untrusted", StepState.CLEAN, 3, False, None),
        ("clean begin", StepState.UPDATING, 4, False, None),
        ("clean begin raise", StepState.DIRTY, 4, False, None),
        ("clean begin end", StepState.UPDATED, 4, False, 1),
        ("clean begin end begin", StepState.UPDATING, 4, False, None),
        ("clean begin end begin end", StepState.UPDATED, 4, False, 2),
        ("clean begin begin end", StepState.UPDATING, 4, False, None),
        ("clean begin begin end end", StepState.UPDATED, 4, False, 1),
        ("clean begin unnoted begin end", StepState.UPDATED, 4, False, None),
        ("clean dirty begin end", StepState.UPDATED, 4, False, None),
        ("clean begin end raise", StepState.INTERRUPTED, 4, False, 1),
        ("clean begin end raise begin end", StepState.UPDATED, 5, False, None),
        ("clean begin end dirty", StepState.DIRTY, 4, False, None),
        ("clean begin end capture", StepState.CAPTURING, 4, False, 1),
        ("clean begin end capture clean", StepState.CLEAN, 3, True, None),
        ("clean begin end capture queued", StepState.CLEAN, 3, True, 1),
    ],
)
def test_what_each_state_has_to_offer(events, state, step, live, steps):
    status = after(events).status()
    found = status.state, status.step, status.live is not None, status.update and len(status.update.steps)
    assert found == (state, step, live, steps)


def test_why_there_is_no_clean_state():
    whys = [after(events).status().why for events in ("untrusted", "clean dirty", "clean begin")]
    assert whys == [WRITTEN_OUTSIDE, "in an evaluation", "the fault came in the middle of an update"]


def test_a_rescue_waits_only_for_a_boundary_that_can_come(monkeypatch):
    monkeypatch.setattr("raywatch.worker.step_tracker.monotonic", lambda: 100.0)
    waits = [after(f"clean begin {rest}").status().settles_in_s for rest in ("", "end", "end raise", "raise")]
    assert waits == pytest.approx([5, 0.15, 0, 0])
    assert after("clean begin end capture clean begin end").status().usually_in_s == pytest.approx(0.02)


@pytest.mark.parametrize(
    ("events", "halt", "held"),
    [
        ("clean", Halt(3), True),
        ("clean", Halt(4), False),
        ("untrusted", Halt(3), False),
        ("dirty", Halt(3), False),
        ("clean begin end", Halt(3), False),
        ("dirty", Halt(even_if_dirty=True), True),
    ],
)
def test_a_halt_holds_only_the_update_that_would_spoil_clean_state(monkeypatch, events, halt, held):
    monkeypatch.setattr("raywatch.worker.step_tracker.HALT_TIMEOUT_S", 0)
    tracker = after(events)
    tracker.request_halt(halt)
    if held:
        with pytest.raises(RuntimeError, match="the move never came"):
            tracker.begin_update()
    else:
        tracker.begin_update()
    assert (tracker.state is StepState.UPDATING) != held


def test_a_later_halt_lets_a_held_rank_catch_up():
    tracker = after("clean")
    tracker.request_halt(Halt(3))
    threading.Thread(target=tracker.begin_update, daemon=True).start()
    tracker.request_halt(Halt(4))
    wait_until(lambda: tracker.state is StepState.UPDATING)
    assert tracker.step == 4
