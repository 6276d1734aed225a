"""`raywatch export` and `raywatch checkpoints`."""

import errno
import json
import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import raywatch as api
from raywatch.checkpoint.reading import entries, safetensors
from tests.journal.simulated import SimulatedRun
from tests.reading.written import CUTS, assert_same, varied, write
from tests.state.run import Run
from tests.ui.test_status_and_logs import raywatch

load_file = pytest.importorskip("safetensors.torch").load_file
both = pytest.mark.parametrize("sharded", [False, True], ids=["whole", "sharded"])


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@both
@pytest.mark.parametrize("block_bytes", [16, 100, 1 << 20])
def test_an_export_has_every_value(run, tmp_path, monkeypatch, sharded, block_bytes):
    monkeypatch.setattr(entries, "BLOCK_BYTES", block_bytes)
    state = varied()
    state["tied"] = state["grid"]
    write(run, 5, sharded, CUTS, model=state)
    assert "model of step 5" in raywatch("export", run, tmp_path / "out.safetensors")
    assert_same(load_file(tmp_path / "out.safetensors"), state)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("fixture", ["format_1_varied", "format_2"])
def test_an_export_of_each_format_has_what_torch_reads_there(tmp_path, fixture):
    [checkpoint] = (Path(__file__).parents[1] / "state" / fixture).glob("raywatch/checkpoints/*")
    whole = checkpoint / "model.pt"
    if fixture == "format_2":
        dcp_to_torch_save(checkpoint / "model", whole := tmp_path / "model.pt")
    raywatch("export", checkpoint, tmp_path / "out")
    assert_same(load_file(tmp_path / "out/model.safetensors"), torch.load(whole, weights_only=True))
    [row] = json.loads(raywatch("checkpoints", checkpoint, "--json"))
    assert (row["step"], row["problem"]) == (6, None) and {"model", "optimizer", "schedule"} < set(row["names"])


@pytest.mark.slow
def test_from_pretrained_opens_a_trained_model_with_tied_weights(storage, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, tie_word_embeddings=True, **sizes)
    model, tokens = transformers.LlamaForCausalLM(config), torch.arange(8)[None]
    config.dtype = torch.bfloat16  # as a published model says, which is then trained in float32
    config.save_pretrained(base := tmp_path / "base")
    for name in ("tokenizer.json", "model.safetensors.index.json", "pytorch_model.bin"):
        (base / name).write_text("{}")

    def train(me):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in me.track(model=model, optimizer=optimizer).steps(2):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()

    Run(storage).finish(train, 1)
    raywatch("export", storage.path, out := tmp_path / "new" / "model", "--config", base)
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors", "tokenizer.json"]
    opened, report = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    assert opened.lm_head.weight is opened.model.embed_tokens.weight
    assert_same(opened.state_dict(), model.state_dict())


def test_choosing_a_step_an_object_and_a_submodule(run, tmp_path):
    one, two = torch.ones(2), torch.zeros(2)
    write(run, 1, net={"body.w": one, "body_2.w": two, "body.note": "text"}, sums={"seen": [one, {"x": two}]})
    write(run, 2, net={"body.w": two})
    assert "has no 'model'. It has net" in raywatch("export", run, tmp_path / "a", code=1)
    assert "Its steps: 1, 2" in raywatch("export", run, tmp_path / "a", "--step", 3, code=1)
    assert "begins with 'x.'" in raywatch("export", run, tmp_path / "a", "--name", "net", "--prefix", "x", code=1)
    said = raywatch("export", run, tmp_path / "a", "--step", 1, "--name", "net", "--prefix", "body")
    assert "no tensor: note" in said and "also needs config.json" in said
    assert_same(load_file(tmp_path / "a/model.safetensors"), {"w": one})
    raywatch("export", run, tmp_path / "b", "--step", 1, "--name", "sums")
    assert_same(load_file(tmp_path / "b/model.safetensors"), {"seen.0": one, "seen.1.x": two})


def test_where_the_ranks_differ_one_is_chosen_or_all(run, tmp_path):
    one, two, out = torch.ones(2), torch.zeros(2), tmp_path / "out.safetensors"
    write(run, 1, True, model={"ranks": {0: {"expert": one}, 1: {"expert": two}}, "gate": one})
    assert "different values for expert" in raywatch("export", run, out, code=1)
    assert "only of [0, 1]" in raywatch("export", run, out, "--rank", 2, code=1)
    raywatch("export", run, out, "--rank", 1)
    assert_same(load_file(out), {"expert": two, "gate": one})
    raywatch("export", run, out, "--rank", "all", "--force")
    assert_same(load_file(out), {"ranks.0.expert": one, "ranks.1.expert": two, "gate": one})


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"w": torch.eye(2).to_sparse()}, "w is sparse"),
        ({"w": torch.ones(2, dtype=torch.complex128)}, "w is complex128"),
        ({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, "would have the key a.b"),
        ({"epoch": 1}, "has no tensor"),
    ],
)
def test_what_safetensors_cannot_hold_is_refused(run, tmp_path, state, words):
    write(run, 1, model=state)
    assert words in raywatch("export", run, tmp_path / "out", code=1)
    assert os.listdir(tmp_path) == ["run"]


def test_nothing_is_replaced_unasked(run, tmp_path):
    write(run, 1, model=varied())
    (out := tmp_path / "out").mkdir()
    (config := out / "config.json").write_text("{}")
    assert "config.json exists" in raywatch("export", run, out, "--config", config, code=1)
    assert "config.json" not in raywatch("export", run, out)
    for words, *arguments in (
        ("model.safetensors exists", out),
        ("model.safetensors exists", out / "model.safetensors"),
        ("is a file", config),
        ("must be a folder", tmp_path / "a.safetensors", "--config", config),
        ("has no config.json", tmp_path / "a", "--config", run),
        ("is no JSON object", tmp_path / "a", "--config", out / "model.safetensors"),
        ("there is no folder", tmp_path / "a", "--config", tmp_path / "typo"),
    ):
        assert words in raywatch("export", run, *arguments, code=1)
    (out / "model.safetensors.index.json").touch()
    assert "holds another model" in raywatch("export", run, out, "--force", code=1)
    assert "on this machine" in raywatch("export", run, "s3://bucket/model", code=2)
    assert sorted(os.listdir(tmp_path)) == ["out", "run"]


def full_disk(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("fault", "code"),
    [(full_disk, 1), (lambda *_: signal.raise_signal(signal.SIGTERM), 143)],
    ids=["full disk", "SIGTERM"],
)
def test_a_failed_export_leaves_the_old_file_and_no_other(run, tmp_path, monkeypatch, fault, code):
    write(run, 1, model=varied())
    (out := tmp_path / "out.safetensors").write_text("old")
    monkeypatch.setattr(safetensors, "_write_block", fault)
    raywatch("export", run, out, "--force", code=code)
    assert out.read_text() == "old" and sorted(os.listdir(tmp_path)) == ["out.safetensors", "run"]


@both
def test_an_export_holds_only_a_few_blocks_of_a_tensor(run, tmp_path, monkeypatch, sharded):
    monkeypatch.setattr(entries, "BLOCK_BYTES", 1 << 16)
    state = {"w": torch.randn(2048, 2048)}
    write(run, 1, sharded, {"w": ([], [1024])}, model=state)
    raywatch("export", run, tmp_path / "imports")
    tracemalloc.start()
    try:
        raywatch("export", run, tmp_path / "out")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < state["w"].nbytes / 8
    assert torch.equal(load_file(tmp_path / "out/model.safetensors")["w"], state["w"])


@pytest.mark.slow
def test_the_commands_import_neither_torch_nor_ray_and_load_no_ray(run, tmp_path):
    write(run, 1, True, CUTS, model=varied())
    script = """
import sys, raywatch
from raywatch.ui.cli import main
for arguments in (["checkpoints", sys.argv[1]], ["export", *sys.argv[1:]]):
    main(arguments, standalone_mode=False)
assert not {"torch", "ray"} & sys.modules.keys()
assert raywatch.load(sys.argv[1])["model"]["count"] == 7 and "ray" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, run, tmp_path / "out"], check=True)
    assert_same(load_file(tmp_path / "out/model.safetensors"), api.load(run)["model"])


def test_the_list_of_checkpoints(run, tmp_path):
    SimulatedRun(run).end()
    assert "has no checkpoint" in raywatch("checkpoints", "run")
    assert json.loads(raywatch("checkpoints", run, "--json")) == []
    assert "no raywatch run" in raywatch("checkpoints", tmp_path, code=1)
    first = write(run, 10, True, metrics={"loss": 1 / 3, "odd": float("nan"), "text": "a\n\x1b[2Jb"}, model=varied())
    (write(run, 20, model=varied()) / "model.pt").unlink()
    (write(run, 30, model=varied()) / "manifest.json").unlink()
    rows = json.loads(raywatch("checkpoints", "run", "--json"), parse_constant=pytest.fail)
    assert rows[0] == {
        "step": 10,
        "epoch": 1,
        "time": pytest.approx(os.path.getmtime(first / "manifest.json"), abs=1),
        "bytes": sum(map(os.path.getsize, (first / "model").iterdir())),
        "metrics": {"loss": 1 / 3, "odd": None, "text": "a\n\x1b[2Jb"},
        "final": False,
        "names": ["model"],
        "path": str(first),
        "problem": None,
    }
    assert [row["problem"] for row in rows[1:]] == ["model.pt is missing", "manifest.json is missing"]
    header, *lines = raywatch("checkpoints", run).splitlines()
    assert header.split() == ["step", "epoch", "time", "size", "metrics"]
    assert lines[0].split()[:2] == ["10", "1"] and lines[0].endswith("kB  loss=0.333333 odd=nan text=a b")
    assert [line.split("CANNOT BE USED: ")[1] for line in lines[1:]] == [row["problem"] for row in rows[1:]]
