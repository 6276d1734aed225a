"""Sharded state in real processes over Gloo, with the real coordinator and stores."""

import pytest

import raywatch
from tests.state.harness import Fault, ProcessCrew, folder
from tests.state.run import Run
from tests.state.sharded_jobs import Job

pytestmark = pytest.mark.slow

KINDS = {
    **dict.fromkeys(["fsdp2", "fsdp2_with_extras", "compiled", "lora", "tp", "zero", "fsdp1", "fsdp1_original"], 2),
    **dict.fromkeys(["experts", "stages", "deepspeed1", "deepspeed2", "deepspeed3"], 2),
    **dict.fromkeys(["hsdp", "fsdp2_over_tp", "ddp_over_tp"], 4),
}


def faultless(tmp_path, job, workers):
    return Run(folder(tmp_path / "faultless"), crew=ProcessCrew).finish(job, workers)


def as_lists(state):
    return {key: value.float().tolist() for key, value in state.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_ends_on_the_weights_of_a_run_with_no_fault(kind, storage, tmp_path):
    job, workers = Job(kind), KINDS[kind]
    expected = faultless(tmp_path, job, workers)
    run = Run(storage, crew=ProcessCrew)
    moved = run.fail(job, workers, Fault("move", 1, "top", 0, 2))
    assert (moved.source, moved.why) == ("rescue", "") and moved.step == run.reached[-1]
    run.fail(job, workers, Fault("kill", 1, "top", 1, 1))
    run.fail(job, workers, Fault("kill_node", 0, "top", 1, 2))
    assert run.finish(job, workers) == expected
    assert run.unsaved is None
    print(run.rescues, run.said("warning"), run.said("note"), run.notes)
    saved = raywatch.load(storage.path)["model"]
    if kind not in ("experts", "stages"):
        assert as_lists(saved) == expected[0][0]
