"""Whom the state is taken from, when ranks, nodes and messages fail."""

import threading
from concurrent.futures import Future
from dataclasses import replace

import pytest
import torch

from raywatch.checkpoint.folders import CheckpointFolders
from raywatch.messages.snapshots import Halt, Save, Saved, Stage, Staged
from tests.state.harness import Fault, ThreadCrew, wait_until
from tests.state.loops import Loop
from tests.state.run import PATIENT, Run, on_loop
from tests.state.test_exactness import without_fault

MIDDLE = Fault("kill", 2, "forward", 1, 2)


def crew_that(mishandle):
    """`mishandle(rank, request)` returns a future to use instead of the real one, or None."""

    class Crew(ThreadCrew):
        def ask(self, rank, request):
            return mishandle(rank, request) or super().ask(rank, request)

    return Crew


def failed():
    future = Future()
    future.set_exception(ConnectionError())
    return future


def assert_ends_well(run, world_size=3):
    assert run.finish(Loop(), world_size)[0]["shared"] == without_fault(Loop(), world_size)[0]["shared"]


@pytest.mark.parametrize("mishap", [Future, failed], ids=["goes silent", "dies"])
@pytest.mark.parametrize("request_type", [Halt, Stage])
def test_a_survivor_takes_over_the_parts_of_one_that_fails(storage, mishap, request_type):
    mishaps = []

    def mishandle(rank, request):
        if rank == 1 and isinstance(request, request_type):
            mishaps.append(request)
            return mishap()

    run = Run(storage, crew=crew_that(mishandle), deadlines=replace(PATIENT, other_answers_s=1, copy_s=3))
    rescue = run.fail(Loop(), 3, MIDDLE)
    assert mishaps and (rescue.step, rescue.source) == (7, "rescue")
    assert_ends_well(run)


def test_a_rescue_has_one_deadline_however_many_survivors_are_stuck(storage):
    asked = []

    def mishandle(rank, request):
        if isinstance(request, Stage):
            asked.append(rank)
            return Future()

    run = Run(storage, crew=crew_that(mishandle), deadlines=replace(PATIENT, copy_s=0.2))
    rescue = run.fail(Loop(), 6, MIDDLE)
    assert asked == [0, 1, 3, 4, 5], "side by side, and once each"
    assert (rescue.step, rescue.source) == (5, "snapshot") and "failed while it handed over" in rescue.why


def test_a_silent_blamed_rank_is_not_waited_for(storage):
    silent = crew_that(lambda rank, request: Future() if rank == 2 and isinstance(request, Halt) else None)
    forever = replace(PATIENT, first_answer_s=1e4, other_answers_s=1e4, last_resort_s=1e4, blamed_s=0.01)
    assert Run(storage, crew=silent, deadlines=forever).fail(Loop(), 3, MIDDLE).step == 7


def test_a_blamed_rank_gives_at_most_its_last_snapshot(storage):
    rescue = Run(storage).fail(Loop(), 1, Fault("raise", 0, "forward", 0, 4))
    assert (rescue.step, rescue.source) == (4, "snapshot")
    assert "no healthy worker" in rescue.why


def test_with_no_step_there_is_nothing_to_rescue_or_write(storage):
    run = Run(storage)
    rescue = run.fail(Loop(), 2, Fault("raise", 0, "forward", 0, 0))
    assert (rescue.step, rescue.source, run.snapshots.newest_checkpoint()) == (None, "nothing", None)


def test_rescued_state_outlives_all_workers_and_storage_over_several_attempts(storage, monkeypatch):
    run, release, begin = Run(storage), threading.Event(), CheckpointFolders.begin
    monkeypatch.setattr(CheckpointFolders, "begin", lambda *args: (args[1] != 7 or release.wait(120)) and begin(*args))
    run.fail(Loop(), 3, MIDDLE)
    threading.Thread(target=run.snapshots.secure).start()
    for _ in range(2):
        assert run.fail(Loop(), 3, Fault("kill_all", 0, "above", 1)).step == run.snapshots.start_step == 7
    assert 7 not in run.saved_steps()
    release.set()
    assert_ends_well(run)
    assert 7 in run.saved_steps()


def test_rescued_state_outlives_each_node_in_turn(storage):
    run = Run(storage)
    run.fail(Loop(), 3, replace(MIDDLE, kind="kill_node"))
    for rank in (0, 1):
        assert run.fail(Loop(), 3, Fault("kill_node", rank, "forward", 1, 2)).step == 7
    assert len(run.nodes.lost) == 3
    assert_ends_well(run)


def test_with_every_node_lost_the_run_goes_back_to_its_checkpoint(storage):
    run = Run(storage)
    run.fail(Loop(), 3, MIDDLE)
    run.snapshots.secure()
    for rank in range(3):
        on_loop(run.nodes.lose, rank)
    assert run.snapshots.rescue([], set(), 0).source == "checkpoint"
    assert_ends_well(run)
    assert run.snapshots.start_step == 7


def test_a_node_is_needed_while_it_alone_holds_unsaved_state(storage):
    run = Run(storage)
    run.fail(Loop(), 1, Fault("move", 0, "forward", 1, 2))
    assert run.snapshots.needs(run.nodes.of(0))
    run.snapshots.secure()
    wait_until(lambda: not run.snapshots.needs(run.nodes.of(0)))
    assert run.saved_steps()[-1] == run.reached[0]


def test_attempts_that_fail_before_a_step_cost_no_state(storage):
    run = Run(storage)
    for epoch in (0, 1):
        run.fail(Loop(), 3, Fault("kill", 2, "forward", epoch, 2))
    for _ in range(2):
        assert run.fail(Loop(), 3, Fault("raise", 2, "forward", 1, 2)).step == 7
    assert_ends_well(run)
    assert (run.snapshots.start_step, run.said("note")) == (7, [])


def test_non_finite_weights_are_never_rescued(storage, monkeypatch):
    def diverging(me):
        torch.manual_seed(0)
        model = torch.nn.Linear(1, 1)
        model.mask = torch.nn.Parameter(torch.tensor(-torch.inf), requires_grad=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        state = me.track(model=model, optimizer=optimizer)
        for epoch in state.epochs(2):
            me.wait_for_storage()
            for batch in state.batches(range(4)):
                me.point("top", epoch, batch)
                model.weight.grad = me.mean(torch.full((1, 1), torch.nan if epoch else 1.0))
                optimizer.step()

    monkeypatch.setattr(ThreadCrew, "on_non_finite", "warn")
    rescue = Run(storage).fail(diverging, 2, Fault("kill", 1, "top", 1, 2))
    assert rescue.step == 4 and "not finite" in rescue.why


def test_after_a_rescue_no_worker_updates(storage):
    run = Run(storage)
    crew = run.start(Loop(epochs=10**6), 2)
    wait_until(lambda: crew.step() > 3)
    rescue = run.snapshots.rescue([0, 1], set(), patience_s=60)
    with pytest.raises(AssertionError):
        wait_until(lambda: crew.step() != rescue.step, timeout_s=0.3)
    crew.kill()


def test_lost_messages_lose_no_checkpoint(storage):
    lost = set()

    def first_time(message):
        last = isinstance(message, Saved) or (isinstance(message, Staged) and message.save is Save.FINAL)
        return last and type(message) not in lost and not lost.add(type(message))

    run = Run(storage, crew=crew_that(lambda rank, request: failed() if first_time(request) else None))
    receive = run.receive
    run.receive = lambda number, rank, message: first_time(message) or receive(number, rank, message)
    run.finish(Loop(epochs=1), 2)
    assert (run.saved_steps(), len(lost)) == ([5], 2)


def test_each_rank_copies_only_its_share(storage):
    def wide(me):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(200, 200, bias=False) for _ in range(8)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        state = me.track(model=model, optimizer=optimizer)
        for _ in state.epochs(2):
            for _ in state.batches(range(2)):
                me.backward(model(torch.ones(200)).sum(), model)
                optimizer.step()

    run, copied = Run(storage), {}
    receive = run.receive

    def note(number, rank, message):
        if isinstance(message, Staged) and message.save is Save.EPOCH:
            copied.setdefault(rank, sum(shard.size for shard in message.held) / (8 * 200 * 200 * 4))
        receive(number, rank, message)

    run.receive = note
    run.finish(wide, 8)
    assert len(copied) == 8 and all(0.25 <= share < 0.3 for share in copied.values()), copied


def test_a_move_at_the_end_of_an_epoch_costs_no_step(storage):
    """The state is clean between two epochs, and the next epoch begins before it has been asked for."""

    def late(rank, request):
        if isinstance(request, Stage):
            wait_until(lambda: run.crew.attachments[0].link.progress.calls[-1] != ("advance", 9, 1))

    run = Run(storage, crew=crew_that(late))
    rescue = run.fail(Loop(), 1, Fault("move", 0, "update", 1, 4))
    assert rescue.step == run.reached[0] == 10
    assert_ends_well(run, 1)
