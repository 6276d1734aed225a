"""Reports a file at each step, as the framework helpers do."""

from pathlib import Path

from raywatch.frameworks import report_saved, scratch_folder, scratch_path
from tests.integrations.launch import launch, note
from tests.runs.faults import Injector


def train(config):
    fault = Injector(config)
    for step in (1, 2):
        with scratch_folder(scratch_path()) as folder:
            note(config, "scratch", str(folder))
            Path(folder, "step").write_text(str(step))
            report_saved(Path(folder, "step"), "step", {"step": step})
            fault("reported", step)


if __name__ == "__main__":
    launch(train)
