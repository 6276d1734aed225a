"""When a rank takes a snapshot, and how much it reads and copies besides."""

from functools import partial

import pytest
import torch
from torch import nn

from raywatch.checkpoint.scores import Score
from raywatch.messages.link import KnownFault
from raywatch.messages.snapshots import Save, Schedule, Staged
from raywatch.node.left import LeftFiles
from raywatch.worker import checks
from raywatch.worker.write_watch import WriteWatch
from tests.state.harness import Fault, ThreadCrew, folder
from tests.state.run import Run
from tests.state.test_own_state import LARGE, parts, update


def listening(run):
    """Rank 0's shares, as they come."""
    shares, receive = [], run.receive

    def listen(number, rank, message):
        if rank == 0 and isinstance(message, Staged):
            shares.append(message)
        receive(number, rank, message)

    run.receive = listen
    return shares


def epochs(me, stride=0, poison=False):
    if stride:
        me.attachment().answer(Schedule(1 << 20, stride, me.attachment().link.resume.deal, urgent=True))
    model, optimizer = parts()
    state = me.track(model=model, optimizer=optimizer)
    for epoch in state.epochs(2):
        for batch in state.batches(range(5)):
            me.point("top", epoch, batch)
            update(me, model, optimizer)
    if poison:
        model.bias.data.fill_(torch.nan)


def test_snapshots_follow_a_schedule_that_came_before_track_and_the_edges_of_epochs(storage):
    shares = listening(run := Run(storage))
    run.finish(partial(epochs, stride=2), 2)
    taken = [(share.key[0], share.save) for share in shares if share.save is not Save.FINAL]
    assert taken == [(1, None), (2, None), (4, None), (5, Save.EPOCH), (6, None), (8, None), (9, None)]


def test_no_snapshot_is_taken_of_the_state_that_an_attempt_began_with(storage):
    run = Run(storage)
    assert run.fail(epochs, 2, Fault("kill", 1, "top", 1, 4)).step == 9
    shares = listening(run)
    run.finish(epochs, 2)
    assert {share.key[0] for share in shares} == {10}


def test_a_final_state_that_is_not_finite_is_reported_as_such(storage, monkeypatch):
    monkeypatch.setattr(ThreadCrew, "on_non_finite", "warn")
    shares = listening(run := Run(storage))
    run.finish(partial(epochs, poison=True), 2)
    assert (shares[-1].save, shares[-1].finite, shares[-1].held) == (Save.FINAL, False, ())
    assert 10 not in run.saved_steps() and "not finite" in run.said("warning")[0]


def test_the_best_model_is_saved_when_an_epoch_ends_within_an_accumulation_and_swaps_its_weights(tmp_path):
    def function(me):
        model, optimizer = parts()
        state, scored = me.track(model=model, optimizer=optimizer), []
        for epoch in state.epochs(3):
            for batch in state.batches(range(3)):
                if batch == 1:
                    update(me, model, optimizer)
            trained = {key: value.clone() for key, value in model.state_dict().items()}
            nn.init.zeros_(model.weight)
            model.load_state_dict(trained)
            scored.append(model.weight.tolist())
            me.report(loss=[3, 1, 2][epoch])
        return scored[1]

    run = Run(folder(tmp_path, keep=1, score=Score("loss", "min")))
    best = run.finish(function, 2)[0]
    assert torch.load(f"{run.snapshots.kept()[-1][0]}/model.pt")["weight"].tolist() == best


def wide(me, how=""):
    """Too large for every check to read it whole."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 1), nn.Embedding(1200, 1000))
    optimizer, table = torch.optim.SGD(model[0].parameters(), lr=0.1, momentum=0.9), model[1].weight.data
    table[17] += 1e3 * me.rank * (how == "one row differs")
    state = me.track(model=model, optimizer=optimizer)
    for epoch in state.epochs(2):
        for batch in state.batches(range(10)):
            me.point("top", epoch, batch)
            table[3, 7] += 1e3 * (how == "one value is written")
            update(me, model[0], optimizer)
            if how == "one value is NaN" and state.step == 4:
                table[3, 7] = torch.nan


def test_a_large_model_is_read_whole_only_round_its_first_step(storage, monkeypatch):
    whole, summarize = [], checks.summarize
    monkeypatch.setattr(checks, "TIME_SHARE", 1e-12)
    monkeypatch.setattr(
        checks,
        "summarize",
        lambda tensors, deep=True: whole.append(deep and len(tensors) == 3) or summarize(tensors, deep),
    )
    Run(storage).finish(wide, 1)
    assert sum(whole) == 4


def test_a_few_values_of_a_large_model_are_still_enough_to_be_noticed(tmp_path):
    run = Run(folder(tmp_path / "differs"))
    run.finish(partial(wide, how="one row differs"), 2)
    assert ["model differs between ranks 0 and 1 at step 0" in each for each in run.said("warning")] == [True]
    run = Run(folder(tmp_path / "written"))
    rescue = run.fail(partial(wide, how="one value is written"), 2, Fault("kill", 1, "top", 0, 5))
    assert rescue.source != "rescue" and "outside an optimizer's step" in rescue.why
    run = Run(folder(tmp_path / "nan"))
    with pytest.raises(KnownFault, match=r"model \(1.weight\) held values that are not finite"):
        run.finish(partial(wide, how="one value is NaN"), 2)
    assert run.saved_steps() == []


def with_table(me, written_at=()):
    model, optimizer = parts()
    model.register_buffer("table", torch.zeros(LARGE))
    state, cloned = me.track(model=model, optimizer=optimizer), []
    for step in state.steps(8):
        me.point("top", 0, step)
        cloned.append(me.attachment().rank.tracker.live.large["model", "table"] is not model.table)
        if step in written_at:
            model.table.data[7] += 1
        update(me, model, optimizer)
    return model.table.sum().item(), any(cloned)


def test_a_large_buffer_that_never_changes_is_never_cloned(storage):
    run = Run(storage)
    assert run.fail(with_table, 2, Fault("kill", 1, "top", 0, 5)).source == "rescue"
    assert run.finish(with_table, 2) == [(0, False)] * 2


@pytest.mark.parametrize(("written_at", "rescued"), [((5,), False), (range(8), True)])
def test_one_value_that_is_written_to_a_large_buffer_unseen_is_not_applied_twice(storage, written_at, rescued):
    run, function = Run(storage), partial(with_table, written_at=written_at)
    assert (run.fail(function, 2, Fault("kill", 1, "top", 0, 5)).source == "rescue") == rescued
    assert [total for total, _ in run.finish(function, 2)] == [len(written_at)] * 2


def test_own_state_that_does_not_change_is_not_written_again(storage, monkeypatch):
    slots, write = [], LeftFiles.write
    monkeypatch.setattr(LeftFiles, "write", lambda files, slot, *rest: slots.append(slot) or write(files, slot, *rest))
    run = Run(storage)
    assert run.fail(with_table, 2, Fault("kill", 1, "top", 0, 6)).step == 6
    assert 0 < sum(slot.startswith("recent") for slot in slots) <= 4
    run.finish(with_table, 2)
    assert run.notes == []


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.float64, torch.complex128])
def test_the_watch_names_the_tensor_that_was_written_whatever_its_layout(dtype):
    base = torch.zeros(70, 90, dtype=dtype)
    shapes = [base.clone(), base.clone().T, base.clone()[3::2, 5:], base[0, 0].clone(), base[0, :1].clone().expand(5)]
    tensors, watch = [*shapes, base[:0]], WriteWatch()
    for tensor in shapes:
        before = watch.read(tensors)
        tensor.data.fill_(1)
        assert list(map(id, watch.read(tensors).changed_since(before, torch.Tensor.cpu))) == [id(tensor)]
