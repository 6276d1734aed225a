"""Runs examples/lightning_classifier.py with faults in its steps."""

import runpy
import sys
from pathlib import Path

from tests.integrations.launch import note, read_config
from tests.runs.faults import Injector

if __name__ == "__main__":
    config = read_config()
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "lightning_classifier.py"))["main"]

    class Classifier(main.__globals__["Classifier"]):
        def on_train_batch_start(self, *_):
            Injector(config)("step", self.global_step)

    main.__globals__["Classifier"] = Classifier
    sys.argv[1:] = ["--epochs", "3", "--name", config["name"], "--storage", config["storage"]]
    main()
    note(config, "outcome", {})
