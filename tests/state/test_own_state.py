"""What only one rank knows outlives that rank, and what differs between ranks is never mixed up in silence."""

import threading
from functools import partial

import pytest
import torch
from torch import nn

from raywatch.checkpoint.folders import CheckpointFolders
from raywatch.diagnose.causes import Cause
from raywatch.messages.link import KnownFault
from raywatch.messages.snapshots import Staged
from raywatch.worker.objects.pickles import loads
from tests.state.harness import Fault, ProcessCrew, ThreadCrew, folder, wait_until
from tests.state.run import Run, on_loop

LARGE = 1_500_000
LOSSES = [5, 1, 4, 3, 6, 7, 8, 9]


def parts():
    torch.manual_seed(0)
    model = nn.Linear(2, 1)
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def update(me, model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(2) + me.rank).sum().backward()
    for parameter in model.parameters():
        parameter.grad = me.mean(parameter.grad)
    with me.aside():
        optimizer.step()


def stored_ranks(run, index):
    folders = CheckpointFolders(run.storage)
    manifest = folders.manifests(print)[index]
    return on_loop(lambda: run.nodes.at("home").load(run.storage, folders.path(manifest.name), manifest)).ranks


def early_stopping(me):
    """Rank 0 alone keeps the best score, and a copy of something large with it."""
    model, optimizer = parts()
    best = {"loss": float("inf"), "bad": 0}
    state = me.track(model=model, optimizer=optimizer, best=best)
    for epoch in state.epochs(len(LOSSES)):
        me.wait_for_storage()
        for batch in state.batches(range(3)):
            me.point("top", epoch, batch)
            update(me, model, optimizer)
        if me.rank == 0 and LOSSES[epoch] < best["loss"]:
            best.update(loss=LOSSES[epoch], bad=0, copy=torch.full((LARGE,), float(epoch)))
        elif me.rank == 0:
            best["bad"] += 1
        if me.mean(torch.tensor(float(best["bad"] >= 3))):
            break
    return epoch, best["loss"], "copy" in best and best["copy"].mean().item()


@pytest.mark.parametrize("kind", ["kill", "kill_node"])
@pytest.mark.parametrize("rank", [0, 1])
def test_the_best_score_stays_with_the_rank_that_keeps_it(storage, kind, rank):
    run = Run(storage)
    assert run.fail(early_stopping, 2, Fault(kind, rank, "top", 3, 1)).step == 10
    assert run.finish(early_stopping, 2) == [(4, 1, 1.0), (4, float("inf"), False)]
    if kind == "kill":
        assert run.notes == []
    else:
        assert [f"rank {rank} " in note and "best['loss']" in note and "step 9" in note for note in run.notes] == [True]


class Bank:
    def __init__(self):
        self.memory = torch.zeros(LARGE)

    def state_dict(self):
        return {"memory": self.memory}

    def load_state_dict(self, state):
        self.memory.copy_(state["memory"])


def large_values(me):
    model, optimizer = parts()
    model.register_buffer("queue", torch.zeros(LARGE))
    bank, sums = Bank(), {"own": torch.zeros(LARGE), "alike": torch.zeros(LARGE)}
    state = me.track(model=model, optimizer=optimizer, bank=bank, sums=sums)
    for step in state.steps(8):
        me.point("top", 0, step)
        update(me, model, optimizer)
        for tensor in (bank.memory, sums["own"], model.queue):
            tensor[step] += me.rank + 1
        sums["alike"] += 1
    return [tensor.sum().item() for tensor in (bank.memory, model.queue, *sums.values())]


@pytest.mark.parametrize("crew", [ThreadCrew, pytest.param(ProcessCrew, marks=pytest.mark.slow)])
def test_a_failed_rank_gets_its_own_values_whatever_their_size(storage, crew):
    run = Run(storage, crew=crew)
    assert run.fail(large_values, 2, Fault("kill", 1, "top", 0, 5)).step == 5
    run.snapshots.secure()
    assert sorted(stored_ranks(run, 0)[1].large) == ["bank['memory']", "model['queue']", "sums['own']"]
    assert Run(storage, crew=crew).finish(large_values, 2) == [[8, 8, 8, 8 * LARGE], [16, 16, 16, 8 * LARGE]]


def counting(me):
    model, optimizer = parts()
    sums = {"tokens": 0, "steps": 0}
    state = me.track(model=model, optimizer=optimizer, sums=sums)
    for step in state.steps(9):
        me.point("top", 0, step)
        update(me, model, optimizer)
        me.point("updated", 0, step)
        sums["tokens"] += 10 + me.rank
        sums["steps"] += 1
    return sums


def test_a_rank_that_dies_inside_a_step_has_the_others_alike_values_and_its_own_older_ones(storage):
    run = Run(storage)
    assert run.fail(counting, 2, Fault("kill", 1, "updated", 0, 4)).step == 5
    assert run.finish(counting, 2) == [{"tokens": 90, "steps": 9}, {"tokens": 88, "steps": 9}]
    assert run.notes == [
        "rank 1 left no state after step 4: it has its own sums['tokens'] of then, and a peer's sums['steps'], "
        "alike until then"
    ]


def test_a_resize_neither_copies_nor_drops_a_sum_in_silence(storage):
    run = Run(storage)
    run.fail(counting, 2, Fault("move", 0, "top", 0, 3))
    run.fail(counting, 3, Fault("move", 0, "top", 0, 6))
    (grew,) = run.notes
    assert "its initial sums['tokens']" in grew and "a copy of sums['steps']" in grew
    assert run.finish(counting, 2) == [{"tokens": 90, "steps": 9}, {"tokens": 99, "steps": 9}]
    assert "rank 2 left" in run.notes[1] and "sums['tokens'] (36)" in run.notes[1]


def test_a_slow_controller_makes_no_rank_miss_its_turn(tmp_path):
    run, late, heard = Run(folder(tmp_path, keep=1000)), [], threading.Event()
    receive = run.receive

    def slowly(number, rank, message):
        if isinstance(message, Staged) and message.key[0] > 10 and not heard.is_set():
            late.append((number, rank, message))
        else:
            receive(number, rank, message)

    run.receive = slowly

    def endless(me):
        model, optimizer = parts()
        sums = {"rank": me.rank, "steps": 0}
        state = me.track(model=model, optimizer=optimizer, sums=sums)
        for _ in state.steps(10**9):
            update(me, model, optimizer)
            sums["steps"] += 1

    crew = run.start(endless, 3)
    wait_until(lambda: crew.step() > 10)
    run.snapshots.tick(10, 0.05)
    run.snapshots.save_now()
    wait_until(lambda: late and crew.step() > late[0][2].key[0] + 100)
    heard.set()
    for message in late:
        receive(*message)
    wait_until(lambda: max(run.saved_steps(), default=0) > 10)
    crew.kill()
    run.wait_for_storage()
    step, ranks = run.saved_steps()[-1], stored_ranks(run, 0)
    assert [loads(ranks[rank].state)["sums"] for rank in range(3)] == [{"rank": r, "steps": step} for r in range(3)]


def test_one_rank_may_load_other_weights_after_the_loop(storage):
    def function(me):
        model, optimizer = parts()
        for _ in me.track(model=model, optimizer=optimizer).steps(4):
            update(me, model, optimizer)
        if me.rank == 0:
            nn.init.zeros_(model.weight)

    run = Run(storage)
    run.finish(function, 2)
    assert (run.saved_steps(), run.said("warning")) == ([4], [])


def spans(me, large):
    """The second optimizer sums its gradients over three of the first one's steps. One parameter is in no module."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 600_000 if large else 2), nn.Linear(600_000 if large else 2, 2))
    scale = nn.Parameter(torch.ones(()))
    quick = torch.optim.SGD([*model[0].parameters(), scale], lr=1e-6 if large else 0.1)
    slow = torch.optim.SGD(model[1].parameters(), lr=1e-6 if large else 0.1)
    state = me.track(model=model, quick=quick, slow=slow)
    for step in state.steps(6):
        me.point("top", 0, step)
        me.backward((scale * model(torch.randn(2))).square().mean(), model)
        me.point("backward", 0, step)
        for optimizer in (quick, slow) if step % 3 == 2 else (quick,):
            with me.aside():
                optimizer.step()
            optimizer.zero_grad()
    return scale.item(), [parameter.double().sum().item() for parameter in model.parameters()]


@pytest.mark.parametrize("large", [False, True])
def test_gradients_that_span_another_optimizers_step_are_kept(tmp_path, large):
    function = partial(spans, large=large)
    expected = Run(folder(tmp_path / "whole")).finish(function, 2)
    for step in (4,) if large else (2, 3, 4):
        run = Run(folder(tmp_path / str(step)))
        assert run.fail(function, 2, Fault("kill", 1, "top", 0, step)).step == step
        assert run.finish(function, 2) == expected


def hidden_writes(me, how):
    torch.manual_seed(0)
    model = nn.Linear(300, 300)
    optimizer, other = (torch.optim.SGD(model.parameters(), lr=0.01, fused=True) for _ in range(2))
    state = me.track(model=model, optimizer=optimizer)
    for epoch in state.epochs(2):
        for batch in state.batches(range(5)):
            me.point("top", epoch, batch)
            if how == "one value":
                model.weight.data[3, 7] += 1
            elif how == "replaced":
                model.weight.data = model.weight.data * 0.9
            elif how == "once" and (epoch, batch) == (1, 2):
                model.weight.data.mul_(0.9)
            elif how == "fused" and (epoch, batch) == (1, 2):
                model.weight.grad, model.bias.grad = torch.ones(300, 300), None
                other.step()
            optimizer.zero_grad()
            me.backward(model(torch.randn(300)).square().mean(), model)
            with me.aside():
                optimizer.step()
    return model.weight.tolist()


@pytest.mark.parametrize("how", ["one value", "replaced", "once", "fused"])
def test_a_write_that_torch_does_not_count_sends_the_run_back_to_whole_state(tmp_path, storage, how):
    function, run = partial(hidden_writes, how=how), Run(storage)
    rescue = run.fail(function, 2, Fault("kill", 1, "top", 1, 2))
    assert rescue.source != "rescue" and "outside an optimizer's step" in rescue.why
    assert run.finish(function, 2) == Run(folder(tmp_path / "whole")).finish(function, 2)


def test_a_move_costs_such_a_loop_no_step(tmp_path, storage):
    function, run = partial(hidden_writes, how="one value"), Run(storage)
    assert run.fail(function, 2, Fault("move", 1, "top", 1, 1)).step == run.reached[0]
    assert run.finish(function, 2) == Run(folder(tmp_path / "whole")).finish(function, 2)


def diverging(me, poison):
    model, optimizer = parts()
    state = me.track(model=model, optimizer=optimizer)
    for _ in state.epochs(3):
        me.wait_for_storage()
        for _ in state.batches(range(5)):
            update(me, model, optimizer)
            if state.step == poison:
                model.bias.data.fill_(torch.nan)
    return model.weight.tolist()


@pytest.mark.parametrize(("mode", "poison", "back"), [("rollback", 6, 5), ("stop", 6, 5), ("rollback", 14, 14)])
def test_weights_that_turn_nan_are_a_fault_and_the_run_can_go_back(tmp_path, storage, monkeypatch, mode, poison, back):
    monkeypatch.setattr(ThreadCrew, "on_non_finite", mode)
    run = Run(storage)
    with pytest.raises(KnownFault, match=r"model \(bias\) held values that are not finite") as fault:
        run.finish(partial(diverging, poison=poison), 2)
    assert (fault.value.cause, fault.value.lasting) == (Cause.NON_FINITE, mode == "stop")
    healthy = partial(diverging, poison=None)
    assert run.finish(healthy, 2) == Run(folder(tmp_path / "whole")).finish(healthy, 2)
    assert run.snapshots.start_step == back


def test_own_state_leaves_its_node_often_however_costly_the_fingerprints_are(storage, monkeypatch):
    monkeypatch.setattr("raywatch.worker.checks.TIME_SHARE", 1e-12)
    monkeypatch.setattr("raywatch.worker.checks.EVERY_S", 0)
    monkeypatch.setattr("raywatch.worker.checks._SAMPLES_PER_S", 1e12)
    monkeypatch.setattr("raywatch.worker.checks._SAMPLE_BYTES_PER_S", 1e12)
    run = Run(storage)
    run.fail(counting, 2, Fault("kill_node", 1, "top", 0, 7))
    assert (run.finish(counting, 2)[1], run.notes) == ({"tokens": 99, "steps": 9}, [])


def evaluation_first(me):
    """The training loop has no position, and each epoch leaves a batch's gradients to the next."""
    model, optimizer = parts()
    state = me.track(model=model, optimizer=optimizer)
    for epoch in state.epochs(3):
        me.wait_for_storage()
        for _ in state.batches(range(2)):
            me.mean(torch.zeros(1))
        for batch in state.batches(range(3)):
            me.point("top", epoch, batch)
            me.backward(model(torch.randn(2)).sum(), model)
            if state.batch % 2:
                with me.aside():
                    optimizer.step()
                optimizer.zero_grad()
    return model.weight.tolist()


@pytest.mark.parametrize("kind", ["kill", "kill_all"])
def test_gradients_that_a_further_loop_leaves_to_the_next_epoch_are_kept(tmp_path, storage, kind):
    run = Run(storage)
    assert run.fail(evaluation_first, 2, Fault(kind, 1, "top", 2, 0)).step == 2
    assert run.finish(evaluation_first, 2) == Run(folder(tmp_path / "whole")).finish(evaluation_first, 2)
