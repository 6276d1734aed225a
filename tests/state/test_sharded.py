"""Sharded state in real processes over Gloo, with the real coordinator and stores."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import raywatch
from raywatch import files
from raywatch.checkpoint.plan import find_holders
from raywatch.checkpoint.scores import Score
from tests.state.harness import Fault, ProcessCrew, folder, wait_until
from tests.state.run import Run, on_loop
from tests.state.sharded_jobs import Job, Net

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]

ALONE = ["fsdp2_with_extras", "fsdp2_with_odd_state", "compiled", "lora", "tp", "zero", "fsdp1", "fsdp1_original"]
ALONE += ["experts", "stages", "deepspeed1", "deepspeed2", "deepspeed3"]
WORKERS = {**dict.fromkeys(ALONE, 2), "fsdp2_over_tp": 4, "hsdp": 4, "ddp_over_tp": 4}
FIXTURE = Path(__file__).parent / "format_2"


@pytest.fixture(scope="module", autouse=True)
def preloaded():
    more = "torch.distributed.fsdp", "torch.distributed.optim", "tests.state.with_deepspeed", Job.__module__
    with ProcessCrew.preloading(*more):
        yield


class MirroredRun(Run):
    """A node is lost only once the snapshot of the step in `mirrored` has a mirror."""

    mirrored = None

    def __init__(self, storage):
        super().__init__(storage, crew=ProcessCrew)

    def newest(self):
        return self._snapshots._kept.all[-1] if self._snapshots._kept.all else None

    def lose_nodes(self, fault):
        def has_mirror():
            newest, view = self.newest(), self._snapshots._inventory.view()
            spread = newest and all(len(nodes) > 1 for nodes in find_holders(newest.shards, view).values())
            return spread and newest.position.step >= self.mirrored

        if fault.kind == "kill_node" and self.mirrored is not None:
            wait_until(lambda: on_loop(has_mirror))
        super().lose_nodes(fault)


def faultless(tmp_path, job, workers):
    return MirroredRun(folder(tmp_path / "faultless")).finish(job, workers)


def as_lists(state):
    return {key: value.float().tolist() for key, value in state.items()}


def lasting(snapshot):
    return {shard for shard in snapshot.shards if shard.name.startswith("lasting")}


@pytest.mark.parametrize("kind", WORKERS)
def test_each_kind_ends_on_the_weights_of_a_run_with_no_fault(kind, storage, tmp_path):
    job, workers, replicas = Job(kind), WORKERS[kind], kind in ("hsdp", "ddp_over_tp")
    expected = faultless(tmp_path, job, workers)
    run = MirroredRun(storage)
    moved = run.fail(job, workers, Fault("move", 1, "top", 0, 2))
    assert (moved.step, moved.source, moved.why) == (2, "rescue", "")
    frozen = lasting(run.newest())

    crashed = run.fail(job, workers, Fault("kill", 1, "top", 1, 1))
    assert (crashed.step, crashed.source) == ((5, "rescue") if replicas else (4, "snapshot"))
    assert ("rank 1 could not give" in crashed.why) != replicas

    run.mirrored = crashed.step
    lost = run.fail(job, workers, Fault("kill_node", 0, "top", 1, 2))
    assert lost.step >= crashed.step and lost.source != "checkpoint"
    run.mirrored = lost.step
    assert run.fail(job, workers, Fault("kill_node", 1, "restored", 0)).step == lost.step
    assert lasting(run.newest()) == frozen and bool(frozen) == (kind == "lora")
    warnings = run.said("warning")
    assert len(warnings) == (kind in ("experts", "fsdp2_with_odd_state"))
    assert all("differs between ranks" in each for each in warnings)

    run.snapshots.secure()
    run = MirroredRun(storage)
    outcomes = run.finish(job, workers)
    assert run.snapshots.start_step == lost.step and run.unsaved is None
    # With replicas, the lost node's losses may be a step older than its weights.
    assert [each[:1] if replicas else each for each in outcomes] == [x[:1] if replicas else x for x in expected]

    saved, (final, _) = raywatch.load(storage.path)["model"], expected[0]
    if kind == "experts":
        assert as_lists({key: value for key, value in saved.items() if key != "ranks"} | saved["ranks"][0]) == final
    else:
        assert as_lists(saved) == (final | expected[1][0] if kind == "stages" else final)
    checkpoint = Path(run.snapshots.newest_checkpoint())
    for metadata in checkpoint.glob("*/.metadata"):
        dcp_to_torch_save(metadata.parent, tmp_path / f"{metadata.parent.name}.pt")
    if kind != "experts" and (tmp_path / "model.pt").exists():
        assert as_lists(torch.load(tmp_path / "model.pt")) == as_lists(saved)


def test_hsdp_loses_no_step_with_a_node_even_where_the_others_wait_after_their_update(storage, tmp_path):
    job = Job("hsdp", mean_loss=True)
    run = MirroredRun(storage)
    assert run.fail(job, 4, Fault("kill_node", 3, "top", 0, 2)).step == 2
    assert run.fail(job, 4, Fault("kill_node", 0, "after update", 1, 2)).step == 6
    assert run.newest().updated
    assert run.finish(job, 4) == faultless(tmp_path, job, 4)


@pytest.mark.parametrize("kind", ["fsdp2", "tp", "zero"])
def test_it_goes_from_two_ranks_to_three_and_back_from_the_stores_and_from_storage(kind, storage, tmp_path):
    job = Job(kind, epochs=3)
    faultless(tmp_path, job, 2)
    run = MirroredRun(storage)
    for workers, at, relaunched in ((2, (0, 2), False), (3, (1, 1), False), (2, (1, 2), True), (3, (2, 1), True)):
        assert run.fail(job, workers, Fault("move", 1, "top", *at)).step == 4 * at[0] + at[1]
        if relaunched:
            run.snapshots.secure()
            run = MirroredRun(storage)
    run.finish(job, 2)
    assert run.snapshots.start_step == 9
    saved, expected = (raywatch.load(tmp_path / name) for name in ("run", "faultless"))
    # The batches are the same, but another number of ranks sums them up in another order.
    torch.testing.assert_close(saved["model"], expected["model"], atol=1e-4, rtol=0)
    torch.testing.assert_close(saved["optimizer"]["state"], expected["optimizer"]["state"], atol=1e-5, rtol=1e-3)
    torch.optim.AdamW(Net().parameters()).load_state_dict(saved["optimizer"])


def test_the_best_weights_by_rank_0s_score_are_kept(tmp_path):
    run = MirroredRun(folder(tmp_path / "run", keep=1, score=Score("score", "max")))
    run.finish(Job("fsdp2", epochs=3, scored=True), 2)
    path, metrics = run.snapshots.kept()[-1]
    assert metrics == {"score": 0} and not run.said("warning")
    assert as_lists(raywatch.load(path)["model"]) == faultless(tmp_path, Job("fsdp2", epochs=2), 2)[0][0]


def test_one_ranks_shard_that_is_not_finite_is_never_saved(storage):
    run = MirroredRun(storage)
    crew = run.start(Job("fsdp2", nan_at=5), 2)
    try:
        wait_until(crew.ended)
    finally:
        crew.kill()
    assert any("held values that are not finite" in str(outcome) for outcome in crew.outcomes.values())
    run.snapshots.secure()
    assert max(run.saved_steps()) == 4


def test_format_2_resumes_and_loads_without_raywatch(storage, tmp_path):
    """The fixture is `fsdp2` on two ranks, moved at step 6."""
    shutil.copytree(FIXTURE, storage.path)
    (checkpoint,) = Path(storage.path).glob("raywatch/checkpoints/*")
    assert json.loads((checkpoint / "manifest.json").read_text())["format"] == 2
    script = """if True:
        import json, sys, torch, torch.distributed.checkpoint as dcp
        sys.modules["raywatch"] = None
        model = {"embed.weight": torch.empty(11, 7), "head.weight": torch.empty(11, 7)}
        optimizer = {"state": {0: {"step": torch.zeros(())}}, "param_groups": [{"lr": 0.0}]}
        dcp.load(model, checkpoint_id=f"{sys.argv[1]}/model")
        dcp.load(optimizer, checkpoint_id=f"{sys.argv[1]}/optimizer")
        step = optimizer["state"][0]["step"].item()
        print(json.dumps([model["head.weight"].tolist(), step, optimizer["param_groups"]]))
    """
    printed = subprocess.run([sys.executable, "-c", script, checkpoint], capture_output=True, text=True, timeout=300)
    head = raywatch.load(storage.path)["model"]["head.weight"].tolist()
    assert json.loads(printed.stdout or "null") == [head, 6, [{"lr": 0.0025}]], printed.stderr

    run = MirroredRun(storage)
    (_, losses), _ = run.finish(Job("fsdp2"), 2)
    assert run.snapshots.start_step == 6
    assert losses == pytest.approx(faultless(tmp_path, Job("fsdp2"), 2)[0][1], rel=1e-4)


@pytest.mark.parametrize(
    "kind, message",
    [("lora", r"model: embed.weight had shape \[11, 7\] and now has \[11, 2048\]"), ("zero", "is no longer sharded")],
)
def test_a_checkpoint_of_another_model_is_refused(kind, message, storage):
    shutil.copytree(FIXTURE, storage.path)
    with pytest.raises(RuntimeError, match=f"{message}.*Nothing was overwritten"):
        MirroredRun(storage).finish(Job(kind), 2)


def test_a_checkpoint_with_a_damaged_shard_is_passed_over_on_any_storage(any_storage):
    run, job = MirroredRun(any_storage), Job("fsdp2", epochs=3)
    run.fail(job, 2, Fault("move", 1, "top", 1, 2))
    run.snapshots.secure()
    path = f"{run.snapshots.newest_checkpoint()}/optimizer/__1_0.distcp"
    content = files.read(any_storage.filesystem, path)
    files.put(any_storage.filesystem, path, content[:-1] + b"x")
    run = MirroredRun(any_storage)
    assert run.fail(job, 2, Fault("kill", 1, "restored", 0)).step == 4
    assert ["__1_0.distcp does not match its hash" in each for each in run.said("warning")] == [True]
