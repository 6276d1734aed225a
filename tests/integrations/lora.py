"""Runs examples/lora_ray_data.py with faults, and notes the rows that it trains on."""

import runpy
import sys
from pathlib import Path

from transformers import TrainerCallback

from tests.integrations.launch import note, read_config
from tests.runs.faults import Injector


def watched(build_trainer, config):
    def build(settings):
        trainer, fault, rows = build_trainer(settings), Injector(config), []

        def see(model, _, given):
            if model.training:
                rows.extend(given["input_ids"].tolist())

        class Witness(TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                fault("step", state.global_step)

            def on_step_end(self, args, state, control, **_):
                note(config, f"rows-{fault.rank}", rows)
                rows.clear()

        trainer.model.register_forward_pre_hook(see, with_kwargs=True)
        trainer.add_callback(Witness)
        return trainer

    return build


if __name__ == "__main__":
    config = read_config()
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "lora_ray_data.py"))["main"]
    main.__globals__["build_trainer"] = watched(main.__globals__["build_trainer"], config)
    sys.argv[1:] = ["--name", config["name"], "--storage", config["storage"], *config["flags"]]
    main()
