"""Fine-tunes a pretrained language model with FSDP2 on a text file. It needs `transformers`.

    python examples/fsdp_language_model.py --text book.txt --out tuned
    raywatch export fsdp-lm tuned

Then `AutoModelForCausalLM.from_pretrained("tuned")` opens it.

Without --text it learns from the Python Language Reference, as pydoc has it
(copyright Python Software Foundation, under the PSF License).
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import ray.train
import ray.train.torch
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import raywatch

VALIDATION_ROWS = 8


def read_rows(path, tokenizer, length):
    """Returns rows of `length` tokens for training, and the last few for validation."""
    if path:
        text = path.read_text(encoding="utf-8")
    else:  # Topics overlap, so each paragraph is taken once.
        text = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    rows = tokens[: len(tokens) // length * length].view(-1, length)
    return rows[:-VALIDATION_ROWS], rows[-VALIDATION_ROWS:]


def train(config):
    context, device = ray.train.get_context(), ray.train.torch.get_device()
    torch.manual_seed(context.get_world_rank())  # Each rank has its own dropout, the same in every run.
    model = AutoModelForCausalLM.from_pretrained(config["model"], config=config["architecture"], dtype=torch.float32)
    model.get_input_embeddings().requires_grad_(not config["freeze_embeddings"])
    mesh = init_device_mesh(device.type, (context.get_world_size(),))
    for block in [module for module in model.modules() if type(module).__name__ in model._no_split_modules]:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=config["lr"])
    loader = ray.train.torch.prepare_data_loader(DataLoader(config["rows"], config["batch"], shuffle=True))
    validation = config["validation"].to(device)

    state = raywatch.track(model=model, optimizer=optimizer)
    for epoch in state.epochs(config["epochs"]):
        model.train()
        for batch in state.batches(loader, limit=config["steps_per_epoch"]):
            model(batch, labels=batch, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        model.eval()
        with torch.no_grad():  # On every rank, since a forward pass gathers the weights from all of them.
            loss = model(validation, labels=validation, use_cache=False).loss
        ray.train.report({"epoch": epoch, "val_loss": loss.item()})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="on the Hub, or a folder that all nodes have")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--out", type=Path, default="tuned", help="gets the config and the tokenizer, for the export")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--steps-per-epoch", type=int, help="by default, an epoch is the whole text")
    parser.add_argument("--length", type=int, default=128, help="tokens in a row")
    parser.add_argument("--batch", type=int, default=4, help="rows for each worker")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--layers", type=int, help="keep only the first so many, for a quick trial")
    parser.add_argument("--freeze-embeddings", action="store_true", help="do not train the token embeddings")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--spares", type=int, default=0)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--name", default="fsdp-lm")
    parser.add_argument("--storage", default=os.environ.get("RAYWATCH_STORAGE"), help="an absolute path or a bucket")
    args = parser.parse_args()

    tokenizer, architecture = AutoTokenizer.from_pretrained(args.model), AutoConfig.from_pretrained(args.model)
    if args.layers:
        architecture.num_hidden_layers = min(args.layers, architecture.num_hidden_layers)
    rows, validation = read_rows(args.text, tokenizer, args.length)
    if len(rows) < args.workers:
        parser.error(f"the text must have at least {(VALIDATION_ROWS + args.workers) * args.length:,} tokens")
    config = {
        name: getattr(args, name) for name in ("model", "epochs", "steps_per_epoch", "batch", "lr", "freeze_embeddings")
    }
    result = raywatch.FaultTolerantTrainer(
        train,
        train_loop_config={**config, "architecture": architecture, "rows": rows, "validation": validation},
        scaling_config=ray.train.ScalingConfig(num_workers=args.workers, use_gpu=args.gpu),
        run_config=ray.train.RunConfig(name=args.name, storage_path=args.storage),
        watch_config=raywatch.WatchConfig(spares=args.spares),
    ).fit()
    architecture.save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)
    print(f"Finished with loss {result.metrics['val_loss']:.6f}.")
    print(f"To add the weights to {args.out}: raywatch export {args.name} {args.out}")


if __name__ == "__main__":
    main()
