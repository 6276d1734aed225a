"""Reports as the framework helpers do, in the order that the config gives, and notes what is stored after each."""

from pathlib import Path

import ray.train

from raywatch.frameworks import report_saved, scratch_folder, scratch_path
from tests.integrations.launch import fit, note, read_config
from tests.runs.faults import Injector


def steps_in(folders):
    return sorted(int(Path(folder, "step").read_text()) for folder in folders)


def train(config):
    fault = Injector(config)
    if checkpoint := ray.train.get_checkpoint():
        note(config, "resumed", steps_in([checkpoint.path]))
    for step, interim, loss in config["saves"]:
        with scratch_folder(scratch_path()) as folder:
            note(config, "scratch", str(folder))
            Path(folder, "step").write_text(str(step))
            report_saved(Path(folder, "step"), "step", {"step": step, "loss": float(loss)}, interim)
            fault("reported", step)
        ray.train.get_all_reported_checkpoints()
        note(config, "stored", steps_in(Path(config["storage"], config["name"]).glob("checkpoint_2*")))


if __name__ == "__main__":
    config = read_config()
    result = fit(train, workers=1, **config["keep"])
    best, last = result.get_best_checkpoint("loss", "min"), result.best_checkpoints[-1][0]
    note(config, "outcome", {"value": [steps_in([each.path])[0] for each in (best, last, result.checkpoint)]})
