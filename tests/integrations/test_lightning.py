import contextlib
import shutil

import pytest

pl = pytest.importorskip("lightning.pytorch")

import torch  # noqa: E402
from torch.utils.data import DataLoader, DistributedSampler  # noqa: E402
from torchdata.stateful_dataloader import StatefulDataLoader  # noqa: E402

import raywatch.lightning  # noqa: E402
from raywatch import frameworks  # noqa: E402
from tests.integrations.harness import Script, files_in  # noqa: E402
from tests.integrations.lit import EPOCHS, QUIET, STEPS_IN_EPOCH, Module  # noqa: E402
from tests.runs.faults import Fault  # noqa: E402


def test_it_resumes_after_a_crash_and_moves_on_a_notice(cluster):
    crash, notice = STEPS_IN_EPOCH + 20, STEPS_IN_EPOCH + 3
    faults = [Fault("kill", step=crash), Fault("notice", rank=0, step=notice, after=0, seconds=600)]
    run = Script(cluster, "lit", faults, linger=True)
    run.wait(lambda: run.fired(0), "the fault")
    run.wait(lambda: run.fired(1), "the notice")
    run.wait(lambda: len(run.incidents) == 2, "the move")
    run.hurry()

    total = EPOCHS * STEPS_IN_EPOCH
    assert run.value() == {"step": total, "lr": 1e-3 * 0.5**EPOCHS}
    killed, moved = run.incidents
    assert (killed["cause"], killed["resumed_step"]) == ("process_killed", STEPS_IN_EPOCH)
    assert (moved["cause"], moved["action"]) == ("preemption", "move")
    reports = run.lines("reports")
    assert notice < min(report["step"] for report in reports if report["interim"]) <= moved["resumed_step"]
    assert [report["epoch"] for report in reports if not report["interim"]] == list(range(EPOCHS))

    # Where a step was redone, its last batch is the one that counts.
    batches = [{(epoch, step): samples for epoch, step, samples in run.lines(f"batches-{rank}")} for rank in (0, 1)]
    for epoch in range(EPOCHS):
        seen = [sample for rank in batches for at, samples in rank.items() if at[0] == epoch for sample in samples]
        assert sorted(seen) == list(range(4 * STEPS_IN_EPOCH))
    checkpoint = run.finish()["checkpoint"]
    kept = sorted(run.path.glob("checkpoint_*/checkpoint.ckpt"))
    assert [torch.load(path)["global_step"] for path in kept] == [total - STEPS_IN_EPOCH, total], "num_to_keep is 2"
    assert files_in(checkpoint) == {"checkpoint.ckpt"}
    assert torch.load(f"{checkpoint}/checkpoint.ckpt")["global_step"] == total


@pytest.fixture
def fit_alone(monkeypatch, tmp_path):
    """Fits in this process, with a folder in place of Ray Train and a checkpoint wherever one may be taken."""

    def keep(saved, name, metrics, interim):
        shutil.copy(saved, tmp_path / str(metrics["step"]))

    monkeypatch.setattr(raywatch.lightning, "broadcast_from_rank_zero", lambda value: value)
    monkeypatch.setattr(raywatch.lightning, "report_saved", keep)
    monkeypatch.setattr(raywatch.lightning.SaveClock, "due", lambda _: True)

    def fit(loader_class, step=None):
        path = step and str(tmp_path / str(step))
        monkeypatch.setattr(raywatch.lightning, "newest_checkpoint", lambda _: contextlib.nullcontext(path))
        monkeypatch.setattr(frameworks, "_first_trainer", None)
        seen = []
        module = Module(lambda *batch: seen.append(batch))
        trainer = pl.Trainer(max_epochs=3, accumulate_grad_batches=2, accelerator="cpu", **QUIET)
        raywatch.lightning.fit(trainer, module, loader_class(range(6), sampler=DistributedSampler(range(6), 1, 0)))
        return seen, module.layer.weight.tolist()

    return fit


@pytest.mark.filterwarnings("ignore")
def test_a_second_trainer_is_refused(fit_alone):
    fit_alone(DataLoader)
    with pytest.raises(ValueError, match="another Trainer"):
        raywatch.lightning.fit(
            pl.Trainer(max_epochs=3, accelerator="cpu", **QUIET), Module(print), DataLoader(range(6))
        )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("loader_class", "steps"), [(StatefulDataLoader, range(1, 10)), (DataLoader, (3, 6, 9))])
def test_resuming_from_any_checkpoint_gives_the_same_batches_and_weights(fit_alone, loader_class, steps):
    batches, weights = fit_alone(loader_class)
    for step in steps:
        assert fit_alone(loader_class, step) == (batches[2 * step :], weights), step
