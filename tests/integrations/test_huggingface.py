import json
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

transformers = pytest.importorskip("transformers")

import torch  # noqa: E402
from ray.train import Checkpoint  # noqa: E402

import raywatch.huggingface  # noqa: E402
from raywatch import frameworks  # noqa: E402
from raywatch.node import progress, scratch  # noqa: E402
from tests.integrations.harness import Script, files_in  # noqa: E402
from tests.integrations.hf import SAVE_STEPS, STEPS  # noqa: E402
from tests.runs.faults import Fault  # noqa: E402

MODEL = "distilbert/distilgpt2"


@pytest.fixture
def model_folder(cluster):
    """The nodes have no route out. They get one layer with a narrow MLP and 256 tokens, which keeps saving quick."""
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, n_layer=1)
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    model.resize_token_embeddings(256)
    small = transformers.GPT2LMHeadModel(transformers.GPT2Config(**{**model.config.to_dict(), "n_inner": 32}))
    small.load_state_dict(
        {name: each for name, each in model.state_dict().items() if ".mlp." not in name}, strict=False
    )
    small.save_pretrained(cluster.shared / "distilgpt2")
    return str(cluster.shared / "distilgpt2")


def test_it_resumes_after_a_lost_node_and_moves_on_a_notice(cluster, model_folder):
    loss, notice = SAVE_STEPS + 6, SAVE_STEPS + 3
    faults = [Fault("vanish", rank=0, step=loss), Fault("notice", step=notice, after=0, seconds=600)]
    run = Script(cluster, "hf", faults, env={"HF_HUB_OFFLINE": "1"}, linger=True, model=model_folder)
    run.wait(lambda: run.fired(0), "the fault")
    run.wait(lambda: run.fired(1), "the notice")
    run.wait(lambda: any(report["interim"] for report in run.lines("reports")), "a save on the notice")
    cluster.add_node()
    run.wait(lambda: len(run.incidents) == 2, "the move")
    run.hurry()

    assert run.value() == [STEPS, STEPS], "training a finished run again must take no step"
    lost, moved = run.incidents
    assert (lost["cause"], lost["resumed_step"]) == ("node_lost", SAVE_STEPS)
    assert (moved["cause"], moved["action"]) == ("preemption", "move") and moved["resumed_step"] > notice
    reports = run.lines("reports")
    assert [report["step"] for report in reports if not report["interim"]] == [30, 60, 90, STEPS]
    assert reports[-1]["loss"] < reports[0]["loss"]

    # A redone step ends on the same weights only if the optimizer, the data and each rank's dropout were restored.
    weights = run.lines("weights-0") + run.lines("weights-1")
    assert [step for step, _ in weights].count(SAVE_STEPS + 1) == 4
    assert len(set(map(tuple, weights))) == STEPS
    kept = sorted(run.path.glob("checkpoint_*/checkpoint/trainer_state.json"))
    assert [json.loads(path.read_text())["global_step"] for path in kept] == [90, STEPS], "num_to_keep is 2"
    left = {path.name for path in run.folder.glob("*/*") if "checkpoint" in path.name or "interim" in path.name}
    assert left <= {f"checkpoint-{step}" for step in (30, 60, 90, STEPS)}
    expected = {"model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state_0.pth", "rng_state_1.pth"}
    assert {f"checkpoint/{name}" for name in expected} <= files_in(run.finish()["checkpoint"])


@pytest.mark.parametrize(
    ("only_model", "every_s", "complaint"), [(True, 1, "save_only_model"), (False, 0, "save_every_s must be")]
)
def test_settings_that_could_not_resume_are_refused(only_model, every_s, complaint):
    trainer = SimpleNamespace(args=SimpleNamespace(save_only_model=only_model))
    with pytest.raises(ValueError, match=complaint):
        raywatch.huggingface.train(trainer, save_every_s=every_s)


@pytest.fixture
def alone(monkeypatch, tmp_path):
    """Trains in this process, with a folder in place of Ray Train and a notice at every step."""
    run = SimpleNamespace(reports=[], newest=None, fail_at=None)

    def report(metrics, checkpoint, checkpoint_dir_name):
        if metrics["step"] == run.fail_at:
            raise ConnectionError("the planted fault")
        assert bool(checkpoint_dir_name) == metrics["interim"]
        kept = tempfile.mkdtemp(dir=tmp_path)
        run.reports.append((metrics["step"], metrics["interim"], Checkpoint(checkpoint.to_directory(kept))))

    monkeypatch.setattr(frameworks, "barrier", lambda: None)
    monkeypatch.setattr(frameworks, "broadcast_from_rank_zero", lambda value: value)
    monkeypatch.setattr(frameworks.SaveClock, "due", lambda _: True)
    monkeypatch.setattr("ray.train.get_context", lambda: SimpleNamespace(get_world_rank=lambda: 0))
    monkeypatch.setattr("ray.train.get_checkpoint", lambda: run.newest)
    monkeypatch.setattr("ray.train.report", report)

    def train(folder=None, start=raywatch.huggingface.train, **settings):
        """Returns the step, the weights and what is in `output_dir`."""
        monkeypatch.setattr(frameworks, "_first_trainer", None)
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1))
        data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (3, 4))]
        folder = folder or tempfile.mkdtemp(dir=tmp_path)
        settings = {"max_steps": 5, "per_device_train_batch_size": 1, "use_cpu": True, "report_to": "none", **settings}
        arguments = transformers.TrainingArguments(folder, **settings)
        output = start(transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data))
        assert arguments.save_total_limit == settings.get("save_total_limit")
        return output.global_step, model.lm_head.weight.tolist(), sorted(path.name for path in Path(folder).iterdir())

    run.train = train
    return run


@pytest.mark.parametrize("save_strategy", ["no", "epoch"])
@pytest.mark.slow
def test_resuming_from_any_checkpoint_gives_the_same_weights(alone, save_strategy):
    expected, saved = alone.train(save_strategy=save_strategy)[:2], list(alone.reports)
    assert [step for step, interim, _ in saved if interim] == [1, 2, 3, 4, 5]
    assert [step for step, interim, _ in saved if not interim] == ([5] if save_strategy == "no" else [3, 5])
    for step, _, alone.newest in saved:
        assert alone.train(save_strategy=save_strategy)[:2] == expected, step


BEST = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}


@pytest.mark.parametrize(
    "settings",
    [
        {"save_steps": 3},
        {"save_steps": 3, "save_total_limit": 2},
        {"save_strategy": "epoch", "save_total_limit": 2},
        {"save_steps": 4, "save_total_limit": 1, "load_best_model_at_end": True, **BEST},
        {"save_strategy": "best", **BEST},
        {"save_strategy": "best", **BEST, "eval_steps": 1},
    ],
    ids=str,
)
def test_interim_saves_leave_output_dir_and_the_model_as_they_are_without_them(alone, settings):
    expected = alone.train(start=transformers.Trainer.train, max_steps=7, **settings)
    assert alone.train(max_steps=7, **settings) == expected
    assert any(interim for _, interim, _ in alone.reports) or settings["eval_steps"] == 1


def test_an_interim_save_that_a_fault_cut_short_does_not_stay_in_output_dir(alone, tmp_path):
    settings, alone.fail_at = {"folder": str(tmp_path / "output"), "save_steps": 3, "save_total_limit": 2}, 4
    with pytest.raises(ConnectionError, match="planted"):
        alone.train(**settings)
    alone.newest, alone.fail_at = alone.reports[-1][2], None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(frameworks.SaveClock, "due", lambda _: False)
        assert alone.train(**settings)[2] == ["checkpoint-3", "checkpoint-5"]


@pytest.mark.parametrize("another_came_first", [False, True])
def test_the_node_deletes_the_interim_save_of_a_worker_that_has_ended(alone, tmp_path, monkeypatch, another_came_first):
    monkeypatch.setattr(progress, "_current", progress.Progress(tmp_path, os.getpid()))
    output, alone.fail_at = tmp_path / "output", 3
    with pytest.raises(ConnectionError, match="planted"):
        alone.train(str(output), save_strategy="epoch")
    claims = scratch.claims_of(tmp_path, os.getpid())
    assert len(claims) == 1 and (output / "checkpoint-3").is_dir()
    if another_came_first:  # The node was cut off, and the next worker saved that step for good on the shared disk.
        alone.newest, alone.fail_at = alone.reports[-1][2], None
        alone.train(str(output), save_strategy="epoch")
    scratch.delete_claimed(claims)
    assert sorted(os.listdir(output)) == (["checkpoint-3", "checkpoint-5"] if another_came_first else [])
