"""A Hugging Face script that fine-tunes what is left of distilgpt2."""

import hashlib
import os

import ray.util
import torch
from ray.train.huggingface.transformers import RayTrainReportCallback, prepare_trainer
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

import raywatch.huggingface
from tests.integrations.launch import launch, note, pace
from tests.runs.faults import Injector

STEPS, SAVE_STEPS = 110, 30


def train(config):
    fault = Injector(config)
    model = AutoModelForCausalLM.from_pretrained(config["model"])

    class Witness(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            fault("step", state.global_step)
            pace(config)

        def on_step_end(self, args, state, control, **_):
            weights = hashlib.sha256(model.transformer.ln_f.weight.detach().numpy().tobytes()).hexdigest()
            note(config, f"weights-{fault.rank}", [state.global_step, weights])

    tokens = torch.randint(model.config.vocab_size, (100, 8), generator=torch.Generator().manual_seed(0))
    arguments = TrainingArguments(
        # The test's nodes share a disk, and real ones do not.
        output_dir=os.path.join(config["folder"], ray.util.get_node_ip_address()),
        max_steps=STEPS,
        save_steps=SAVE_STEPS,
        save_total_limit=1,
        logging_steps=SAVE_STEPS,
        per_device_train_batch_size=2,
        use_cpu=True,
        disable_tqdm=True,
        report_to="none",
    )
    data = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = prepare_trainer(
        Trainer(model, arguments, train_dataset=data, callbacks=[Witness, RayTrainReportCallback])
    )
    step = raywatch.huggingface.train(trainer).global_step
    return [step, raywatch.huggingface.train(trainer).global_step]


if __name__ == "__main__":
    launch(train)
