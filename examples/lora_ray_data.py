"""Fine-tunes a pretrained language model with LoRA, Hugging Face's Trainer and Ray Data.

    pip install peft
    python examples/lora_ray_data.py

It learns the prose of Python's own manual, or the lines of the files that you give as --text. After a fault it goes on
from the step that it had reached, with the rows that it had not yet seen. Ray Data needs CPUs beyond the workers' own.
"""

import argparse
import os
import tempfile
from pydoc_data.topics import topics

import peft
import ray.data
import ray.train
from ray.train.huggingface.transformers import prepare_trainer
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import raywatch
import raywatch.huggingface


def load_datasets(model, length, files=None):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.eos_token

    def tokenize(batch):
        rows = tokenizer(
            list(batch["text"]), max_length=length, truncation=True, padding="max_length", return_tensors="np"
        )
        labels = rows["input_ids"].copy()
        labels[rows["attention_mask"] == 0] = -100
        return {**rows, "labels": labels}

    if files:
        text = ray.data.read_text(files)
    else:
        paragraphs = {" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n")}
        rows = [{"text": each} for each in sorted(paragraphs) if len(each) > 200]
        text = ray.data.from_items(rows, override_num_blocks=8)  # Each block's task unpickles the tokenizer.
    held_out, training = text.split_at_indices([32])
    return {"train": training.map_batches(tokenize), "eval": held_out.map_batches(tokenize).materialize()}


def build_trainer(config):
    set_seed(0)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.05)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(config["model"]), lora)
    arguments = TrainingArguments(
        output_dir=tempfile.mkdtemp(),  # It need not be shared, nor outlive the node.
        max_steps=config["steps"],
        per_device_train_batch_size=config["batch_size"],
        learning_rate=1e-3,
        logging_steps=10,
        eval_strategy="steps",
        eval_steps=config["eval_steps"],
        save_steps=config["eval_steps"],
        save_total_limit=1,
        load_best_model_at_end=True,
        use_cpu=not config["gpu"],
        disable_tqdm=True,
    )
    training = ray.train.get_dataset_shard("train").iter_torch_batches(
        batch_size=config["batch_size"], local_shuffle_buffer_size=64, local_shuffle_seed=0
    )
    held_out = ray.train.get_dataset_shard("eval").iter_torch_batches(batch_size=config["batch_size"])
    return prepare_trainer(Trainer(model, arguments, train_dataset=training, eval_dataset=held_out))


def train(config):
    raywatch.huggingface.train(build_trainer(config))  # was: build_trainer(config).train()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--text", nargs="+", help="text files with one sample a line")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--eval-steps", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=64, help="tokens in a sample")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--name", default="lora")
    parser.add_argument("--storage", default=os.environ.get("RAYWATCH_STORAGE"), help="an absolute path or a bucket")
    args = parser.parse_args()

    result = raywatch.FaultTolerantTrainer(
        train,
        train_loop_config={name: vars(args)[name] for name in ("model", "steps", "eval_steps", "batch_size", "gpu")},
        datasets=load_datasets(args.model, args.length, args.text),
        scaling_config=ray.train.ScalingConfig(num_workers=args.workers, use_gpu=args.gpu),
        run_config=ray.train.RunConfig(name=args.name, storage_path=args.storage),
    ).fit()
    print(f"Finished with loss {result.metrics['eval_loss']:.3f}. The best adapter is in {result.checkpoint.path}")


if __name__ == "__main__":
    main()
