"""Reports as the framework helpers do, in the order that the config gives, and notes what is stored after each."""

import tempfile
from pathlib import Path

import ray.train

import raywatch
from raywatch.frameworks import report_saved
from tests.integrations.launch import note, read_config


def steps_in(folders):
    return sorted(int(Path(folder, "step").read_text()) for folder in folders)


def train(config):
    if checkpoint := ray.train.get_checkpoint():
        note(config, "resumed", steps_in([checkpoint.path]))
    for step, interim, loss in config["saves"]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "step").write_text(str(step))
            report_saved(Path(folder, "step"), "step", {"step": step, "loss": float(loss)}, interim)
        ray.train.get_all_reported_checkpoints()
        note(config, "stored", steps_in(Path(config["storage"], config["name"]).glob("checkpoint_2*")))


if __name__ == "__main__":
    config = read_config()
    result = raywatch.FaultTolerantTrainer(
        train,
        train_loop_config=config,
        scaling_config=ray.train.ScalingConfig(num_workers=1),
        run_config=ray.train.RunConfig(
            name=config["name"],
            storage_path=config["storage"],
            checkpoint_config=ray.train.CheckpointConfig(**config["keep"]),
        ),
    ).fit()
    best, last = result.get_best_checkpoint("loss", "min"), result.best_checkpoints[-1][0]
    note(config, "outcome", {"value": [steps_in([each.path])[0] for each in (best, last, result.checkpoint)]})
