import sys

import pytest
import torch

transformers = pytest.importorskip("transformers")

from huggingface_hub import snapshot_download  # noqa: E402

import raywatch  # noqa: E402
from examples import fsdp_language_model as example  # noqa: E402
from tests.integrations.harness import Script  # noqa: E402
from tests.integrations.test_examples import figure  # noqa: E402
from tests.runs.faults import Fault  # noqa: E402

MODEL, LENGTH, STEPS_PER_EPOCH = "distilbert/distilgpt2", 16, 3


@pytest.fixture
def model_folder():
    """The nodes have no route out."""
    try:
        return snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")


def test_after_a_lost_node_the_exported_model_is_that_of_a_run_with_no_fault(cluster, model_folder):
    out, env = cluster.shared / "tuned", {"HF_HUB_OFFLINE": "1"}
    small = f"--layers 1 --freeze-embeddings --length {LENGTH} --batch 2 --steps-per-epoch {STEPS_PER_EPOCH}"
    arguments = ["--model", model_folder, "--out", str(out), *small.split()]
    calm = cluster.head.run(
        [sys.executable, example.__file__, *arguments, "--name", "calm", "--storage", cluster.shared / "runs"], env
    )
    assert calm.returncode == 0, calm.stdout + calm.stderr

    run = Script(cluster, "fsdp_example", [Fault("vanish", step=STEPS_PER_EPOCH + 1)], env=env, arguments=arguments)
    run.wait(lambda: run.process.poll() is not None, "its end")
    assert run.process.returncode == 0 and run.fired(0), run.output
    (incident,) = run.incidents
    assert (incident["cause"], incident["ranks"]) == ("node_lost", [1])
    assert incident["resumed_step"] >= STEPS_PER_EPOCH
    run.command("export", out, check=True)

    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    weights = raywatch.load(str(cluster.shared / "runs" / "calm"), names=["model"])["model"]
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    _, rows = example.read_rows(None, transformers.AutoTokenizer.from_pretrained(out), LENGTH)
    untrained = transformers.AutoModelForCausalLM.from_pretrained(model_folder, config=model.config)
    with torch.no_grad():
        loss, loss_before = (each(rows, labels=rows).loss.item() for each in (model, untrained))
    assert loss == pytest.approx(figure("loss", calm.stdout), abs=1e-4)
    assert loss < loss_before - 0.01
