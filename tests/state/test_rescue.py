"""Whom the keeper takes the state from, when ranks and messages fail."""

import threading
from concurrent.futures import Future
from dataclasses import replace

import pytest
import torch

from raywatch.checkpoint.folders import CheckpointFolders
from raywatch.checkpoint.snapshot import Position, Written, stride_for
from raywatch.messages.snapshots import Give, Halt, Received, Saving
from raywatch.worker.marks import Mark, Marks
from raywatch.worker.objects.group import Group
from raywatch.worker.vault import Vault
from tests.state.harness import Fault, ThreadCrew, wait_until
from tests.state.run import PATIENT, Run
from tests.state.loops import Loop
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
@pytest.mark.parametrize("request_type", [Halt, Give])
def test_another_donor_steps_in(storage, mishap, request_type):
    donors = []

    def mishandle(rank, request):
        if rank == 0 and isinstance(request, request_type):
            return mishap()
        donors.extend([rank] if isinstance(request, Give) else [])

    run = Run(storage, crew=crew_that(mishandle), deadlines=replace(PATIENT, other_answers_s=1, copy_s=3))
    rescue = run.fail(Loop(), 3, MIDDLE)
    assert (rescue.step, rescue.source, donors) == (7, "rescue", [1])
    assert_ends_well(run)


def test_a_silent_blamed_rank_is_not_waited_for(storage):
    silent = crew_that(lambda rank, request: Future() if rank == 2 and isinstance(request, Halt) else None)
    forever = replace(PATIENT, first_answer_s=1e4, other_answers_s=1e4, last_resort_s=1e4, blamed_s=0.01)
    assert Run(storage, crew=silent, deadlines=forever).fail(Loop(), 3, MIDDLE).step == 7


def test_a_blamed_rank_gives_at_most_its_kept_copy(storage):
    rescue = Run(storage).fail(Loop(), 1, Fault("raise", 0, "forward", 0, 4))
    assert (rescue.step, rescue.source) == (4, "snapshot")
    assert "no healthy worker" in rescue.why


def test_with_no_step_there_is_nothing_to_rescue_or_write(storage):
    run = Run(storage)
    rescue = run.fail(Loop(), 2, Fault("raise", 0, "forward", 0, 0))
    assert (rescue.step, rescue.source, run.snapshots.newest_checkpoint()) == (None, "nothing", None)


def test_rescued_state_outlives_all_workers_and_storage_over_several_attempts(storage, monkeypatch):
    run, release, write = Run(storage), threading.Event(), CheckpointFolders.write
    monkeypatch.setattr(Store, "write", lambda *args: (args[2] != "rescue" or release.wait(120)) and write(*args))
    run.fail(Loop(), 3, MIDDLE)
    for _ in range(2):
        assert run.fail(Loop(), 3, Fault("kill_all", 0, "above", 1)).step == run.snapshots.start_step == 7
    assert 7 not in run.saved_steps()
    release.set()
    assert_ends_well(run)
    assert 7 in run.saved_steps()


def test_the_controller_lets_go_once_the_state_is_written_and_training_has_moved_on(storage):
    run = Run(storage)
    run.fail(Loop(), 3, MIDDLE)
    run.snapshots.secure()
    run.snapshots.tick(7, 0.1)
    assert run.snapshots.rescue([], set(), 0).source == "rescue"
    run.snapshots.tick(8, 0.1)
    assert run.snapshots.rescue([], set(), 0).source == "checkpoint"
    assert_ends_well(run)
    assert run.snapshots.start_step == 7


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
        return (
            isinstance(message, (Saving, Written, Received))
            and type(message) not in lost
            and not lost.add(type(message))
        )

    run = Run(storage, crew=crew_that(lambda rank, request: failed() if first_time(request) else None))
    receive = run.snapshots.receive
    run.snapshots.receive = lambda rank, message: first_time(message) or receive(rank, message)
    run.finish(Loop(epochs=1), 2)
    assert (run.saved_steps(), len(lost)) == ([5], 3)


def test_only_holders_and_the_donor_copy_parameters(storage, monkeypatch):
    copiers, copy = [], Group.copy
    monkeypatch.setattr(Group, "copy", lambda self, *args: copiers.append(self) or copy(self, *args))
    run = Run(storage)
    run.fail(Loop(), 4, MIDDLE)
    assert set(copiers) == {run.crew.attachments[rank].vault._group for rank in (0, 1)}


def test_live_state_that_goes_while_it_is_copied_is_taken_from_its_kept_copy(storage, monkeypatch):
    """A move finds the state clean between two epochs, and the next epoch begins before it has been handed over."""
    giving, gone = threading.Event(), threading.Event()
    copy, edge, between_epochs = Group.copy, Vault.edge, Vault.between_epochs

    def held_edge(self, save=False):
        if save and self._halt:
            giving.wait(60)
        edge(self, save)

    def held_copy(*arguments):
        if not giving.is_set() and "ThreadPoolExecutor" in threading.current_thread().name:  # the actor's thread
            giving.set()
            gone.wait(60)
        return copy(*arguments)

    def noted_between_epochs(self, *arguments):
        between_epochs(self, *arguments)
        if self._halt:
            gone.set()

    monkeypatch.setattr(Group, "copy", held_copy)
    monkeypatch.setattr(Vault, "edge", held_edge)
    monkeypatch.setattr(Vault, "between_epochs", noted_between_epochs)
    run = Run(storage)
    rescue = run.fail(Loop(), 1, Fault("move", 0, "update", 1, 4))
    assert giving.is_set() and rescue.step == run.reached[0] == 10
    assert_ends_well(run, 1)


def test_a_mark_is_remembered_for_four_strides():
    marks = Marks()
    for step in range(1, 600):
        marks.add(Mark(Position(step).key, None, {}))
        for stride in (1, 2, 8, 64):
            for earlier in range(step - step % stride, max(0, step - 4 * stride), -stride):
                assert marks.find(Position(earlier).key), (step, earlier)
    assert [stride_for(steps) for steps in (0, 0.3, 1, 1.1, 4, 5)] == [1, 1, 1, 2, 4, 8]
