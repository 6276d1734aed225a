"""A run with faults ends exactly like one without."""

import functools
import tempfile

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.state.harness import Fault, ProcessCrew, ThreadCrew, folder
from tests.state.loops import EPOCH_POINTS, STEP_POINTS, Loop
from tests.state.run import Run

AFTER_ITS_SHARE = ("backward", "update", "bottom", *EPOCH_POINTS)
SHAPES = {
    "accumulation": Loop(accumulate=2, batches=4),
    "accumulation across epochs": Loop(accumulate=2),
    "scaler": Loop(scaler=True),
    "batch norm and ema": Loop(batch_norm=True, ema="after"),
    "ema before the step": Loop(ema="before"),
    "two optimizers": Loop(two_optimizers=True),
    "no optimizer": Loop(by_hand=True),
    "reduce after the step": Loop(reduce_after_step=True),
    "epoch schedule and evaluation": Loop(epoch_schedule=True, evaluate=True),
    "break at the top": Loop(leave="top", evaluate=True),
    "break at the bottom": Loop(leave="bottom", evaluate=True),
    "continue": Loop(skip=True),
    "stateful stream": Loop(data="stateful_stream"),
    "no epochs": Loop(no_epochs=True, epochs=1),
}


@functools.cache
def without_fault(loop, world_size, crew=ThreadCrew):
    with tempfile.TemporaryDirectory() as path:
        return Run(folder(path), crew=crew).finish(loop, world_size)


def points(loop, epoch):
    """Every place in this epoch that the loop passes."""
    epoch, count = (0, loop.epochs * loop.batches) if loop.no_epochs else (epoch, loop.batches)
    found = []
    for batch in range({"top": 4, "bottom": 3}.get(loop.leave, count)):
        cut_short = not loop.no_epochs and ((loop.leave == "top" and batch == 3) or (loop.skip and batch == 1))
        names = ["top"] if cut_short else STEP_POINTS
        found += [(name, epoch, batch) for name in names if name != "update" or (batch + 1) % loop.accumulate == 0]
    if not loop.no_epochs:
        found += [(name, epoch, None) for name in EPOCH_POINTS if name != "evaluation" or loop.evaluate]
    return [*found, ("after", 0, None)]


def check(loop, world_size, faults, crew=ThreadCrew):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as path:
        run = Run(folder(path), crew=crew)
        for fault in faults:
            run.fail(loop, world_size, fault)
        results = run.finish(loop, world_size)
    assert run.said("warning") == []
    for rank, (result, expected) in enumerate(zip(results, without_fault(loop, world_size, crew), strict=True)):
        assert result["shared"] == expected["shared"], (faults, run.rescues)
        # A rank that dies after its share of a step takes that step's own values with it, and the run says so.
        late = {fault.rank for fault in faults if fault.kind != "move" and fault.point in AFTER_ITS_SHARE}
        assert {int(note.split()[1]) for note in run.notes} <= late, (faults, run.notes)
        if not any(note.startswith(f"rank {rank} ") for note in run.notes):
            assert result["own"]["sums"] == expected["own"]["sums"], (faults, run.rescues)
            if crew is ThreadCrew or not run.notes:  # DDP hands rank 0's buffers to all
                assert result["own"]["buffers"] == expected["own"]["buffers"], (faults, run.rescues)
    return run


@pytest.mark.parametrize(
    "shape", [pytest.param(shape, marks=[] if shape == "no epochs" else pytest.mark.slow) for shape in SHAPES]
)
def test_a_fault_at_every_point_of_an_epoch(shape):
    loop = SHAPES[shape]
    for number, point in enumerate(points(loop, 1)):
        check(loop, 2, [Fault("kill", number % 2, *point)])


@pytest.mark.parametrize("loop", [Loop(evaluate=True), Loop(accumulate=2, batches=4, evaluate=True)], ids=str)
@pytest.mark.slow
def test_steps_are_redone_only_where_no_survivor_is_clean(loop):
    last = loop.batches - 1
    for point, source, redone in [
        (("top", 1, 0), None, 0),
        (("forward", 1, 2), "rescue", 0),
        (("forward", 1, last), "snapshot", 0),
        (("update", 1, 1), "rescue", 0),
        (("update", 1, last), "snapshot", 1),
        (("evaluation", 1, None), "snapshot", 1),
        (("after", 0, None), "snapshot", 1),
    ]:
        run = check(loop, 2, [Fault("kill", 0, *point)])
        assert run.reached[0] - run.rescues[0].step == redone, point
        assert source in (None, run.rescues[0].source), point
        assert bool(run.rescues[0].why) == bool(redone), point
        if point[0] == "evaluation":
            assert "during evaluation" in run.rescues[0].why


@settings(max_examples=60, derandomize=True, database=None, deadline=None, phases=[Phase.generate])
@given(
    loop=st.builds(
        Loop,
        accumulate=st.sampled_from([1, 1, 2, 3]),
        scaler=st.booleans(),
        batch_norm=st.booleans(),
        ema=st.sampled_from(["", "after", "before"]),
        two_optimizers=st.booleans(),
        reduce_after_step=st.booleans(),
        epoch_schedule=st.booleans(),
        evaluate=st.booleans(),
        leave=st.sampled_from(["", "", "top", "bottom"]),
        skip=st.booleans(),
        data=st.sampled_from(["map", "ray", "weighted", "stateful_map", "stateful_stream"]),
    ),
    world_size=st.integers(1, 3),
    data=st.data(),
)
def test_any_loop_with_any_two_faults(loop, world_size, data):
    faults = []
    for epoch in (data.draw(st.integers(0, 1)), 2):
        kind = data.draw(st.sampled_from(["kill", "kill", "raise", "kill_all"]))
        places = [point for point in points(loop, epoch) if epoch == 2 or point[0] != "after"]
        faults.append(Fault(kind, data.draw(st.integers(0, world_size - 1)), *data.draw(st.sampled_from(places))))
    check(loop, world_size, faults)


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.slow
def test_a_planned_move_redoes_nothing(world_size):
    loop = Loop(reduce_after_step=True, evaluate=True, batch_norm=True)
    for point in [*points(loop, 1)[5:10], ("update", 1, 4), ("evaluation", 1, None)]:
        run = check(loop, world_size, [Fault("move", world_size - 1, *point)])
        assert run.rescues[0].step == run.reached[0], point


EVERYTHING = Loop(accumulate=2, batches=6, scaler=True, batch_norm=True, evaluate=True)


@pytest.mark.parametrize(
    ("loop", "world_size", "faults", "sources"),
    [
        (EVERYTHING, 2, [Fault("kill", 1, "forward", 1, 4), Fault("move", 0, "bottom", 2, 3)], ["rescue", "rescue"]),
        (EVERYTHING, 2, [Fault("kill", 0, "evaluation", 1)], ["snapshot"]),
        (Loop(width=100_000), 2, [Fault("kill", 0, "top", 1, 2), Fault("kill", 1, "above", 1)], ["rescue", "rescue"]),
        (Loop(loader_workers=2, epochs=2), 2, [Fault("kill", 1, "forward", 1, 2)], ["rescue"]),
        (Loop(compiled=True), 2, [Fault("kill", 0, "forward", 1, 2)], ["rescue"]),
        (Loop(), 1, [Fault("move", 0, "forward", 1, 2)], ["rescue"]),
    ],
    ids=["crash, move", "evaluation", "second loss", "loader workers", "compiled", "one worker"],
)
@pytest.mark.slow
def test_real_processes_with_ddp(loop, world_size, faults, sources):
    run = check(loop, world_size, faults, ProcessCrew)
    assert [rescue.source for rescue in run.rescues] == sources


@pytest.mark.slow
def test_three_real_processes_agree_up_to_rounding(storage):
    run = Run(storage, crew=ProcessCrew)
    assert run.fail(Loop(), 3, Fault("kill", 1, "forward", 1, 2)).step == 7
    found, expected = run.finish(Loop(), 3)[0], without_fault(Loop(), 3, ProcessCrew)[0]
    for weights in zip(found["shared"]["weights"], expected["shared"]["weights"], strict=True):
        torch.testing.assert_close(*map(torch.tensor, weights), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("fault", [Fault("kill", 1, "forward", 1, 4), Fault("kill", 1, "above", 2)], ids=str)
@pytest.mark.slow
def test_a_new_controller_resumes_from_the_checkpoint(storage, fault):
    first = Run(storage, crew=ProcessCrew)
    step = first.fail(EVERYTHING, 2, fault).step
    first.snapshots.secure()
    second = Run(storage, crew=ProcessCrew)
    assert second.finish(EVERYTHING, 2)[0] == without_fault(EVERYTHING, 2, ProcessCrew)[0]
    assert second.said("note") == [f"resuming from step {step}"]
