from types import SimpleNamespace

import pytest

transformers = pytest.importorskip("transformers")

import raywatch.huggingface  # noqa: E402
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
    expected = {"model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state_0.pth", "rng_state_1.pth"}
    assert {f"checkpoint/{name}" for name in expected} <= files_in(run.finish()["checkpoint"])


@pytest.mark.parametrize(
    ("only_model", "every_s", "complaint"), [(True, 1, "save_only_model"), (False, 0, "save_every_s must be")]
)
def test_settings_that_could_not_resume_are_refused(only_model, every_s, complaint):
    trainer = SimpleNamespace(args=SimpleNamespace(save_only_model=only_model))
    with pytest.raises(ValueError, match=complaint):
        raywatch.huggingface.train(trainer, save_every_s=every_s)
