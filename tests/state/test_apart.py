"""Modules and optimizers that no structure makes replicas: they count as such only while they are seen to be alike."""

from functools import partial

import pytest
import torch
from torch import nn

import raywatch
from raywatch.messages.link import KnownFault
from tests.state.harness import Fault, ProcessCrew, folder
from tests.state.run import Run


def differing(me, how):
    torch.manual_seed(me.rank if how == "unseeded" else 0)
    model, late = nn.Linear(2, 2 + me.rank * (how == "stages")), nn.Linear(2, 2)
    layers = nn.ModuleList([model, nn.Linear(2, 2)] if how == "half an optimizer" else [model])
    stepped = layers[me.rank] if how == "half an optimizer" else model
    optimizer = torch.optim.Adam(stepped.parameters(), lr=0.1)
    state = me.track(model=layers, late=late, optimizer=optimizer)
    for epoch in state.epochs(3):
        for batch in state.batches(range(6)):
            me.point("top", epoch, batch)
            layers.zero_grad()
            loss = sum(layer(torch.ones(2) + me.rank).square().sum() for layer in layers)
            me.backward(loss, layers) if how in ("late", "half an optimizer") else loss.backward()
            me.mean(torch.zeros(1))
            with me.aside():
                optimizer.step()
            if how == "late" and state.step >= 8:
                late.bias.data += 1 + me.rank
    return [parameter.tolist() for parameter in (*layers.parameters(), *late.parameters())]


@pytest.mark.parametrize("how", ["unseeded", "stages", "seeded alike", "half an optimizer", "late"])
def test_each_rank_gets_its_own_back(how, storage, tmp_path):
    function = partial(differing, how=how)
    expected = Run(folder(tmp_path / "faultless")).finish(function, 2)
    assert expected[0] != expected[1]
    run = Run(storage)
    for fault in (Fault("kill", 0, "top", 0, 3), Fault("kill", 1, "top", 1, 3), Fault("kill_node", 0, "top", 2, 2)):
        assert run.fail(function, 2, fault).source != "rescue" or (how, fault.epoch) == ("late", 0)
    assert run.finish(function, 2) == expected
    meant = how in ("stages", "half an optimizer")
    said = run.said("note" if meant else "warning")
    assert any("differs between ranks 0 and 1" in each and "needs 2 workers" in each for each in said)
    assert any("prepare_model" in each for each in said) != meant
    name, key = ("late", "bias") if how == "late" else ("model", "0.bias")
    saved = raywatch.load(storage.path)[name]["ranks"]
    assert [saved[rank][key].tolist() for rank in range(2)] == [each[-1 if how == "late" else 1] for each in expected]


def test_weights_that_have_only_just_begun_to_change_are_not_taken_from_a_peer(storage):
    rescue = Run(storage).fail(partial(differing, how="late"), 2, Fault("kill", 1, "top", 1, 3))
    assert rescue.step <= 8 and "not yet known to be the same on all ranks" in rescue.why


def test_another_number_of_workers_is_refused_and_overwrites_nothing(storage, tmp_path):
    function = partial(differing, how="unseeded")
    run = Run(storage)
    run.fail(function, 2, Fault("move", 0, "top", 1, 2))
    run.snapshots.secure()
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for each in (run, Run(storage)):  # from the stores, and from storage
        with pytest.raises(KnownFault, match=r"needs 2 workers, and the run has 3\. Nothing was overwritten") as error:
            each.finish(function, 3)
        assert error.value.lasting
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def drifting(me):
    torch.manual_seed(0)
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in me.track(model=me.wrap(model), optimizer=optimizer).steps(12):
        optimizer.zero_grad()
        model(torch.ones(2) + me.rank).sum().backward()
        optimizer.step()


@pytest.mark.slow
def test_ddp_ranks_that_drift_apart_are_noticed(storage):
    run = Run(storage, crew=ProcessCrew)
    run.finish(drifting, 2)
    assert ["drifted apart: model (weight)" in warning for warning in run.said("warning")] == [True]
