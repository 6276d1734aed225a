"""Trains a small GPT on the bytes of a text file, in a loop that has steps and no epochs.

    python examples/gpt.py --steps 2000 --text book.txt

Without --text it learns to write sums.
"""

import argparse
import os
from pathlib import Path

import ray.train
import ray.train.torch
import torch
from torch import nn

import raywatch

CONTEXT, WIDTH, BATCH = 32, 64, 16


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        layers = (nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True, norm_first=True) for _ in range(2))
        self.layers = nn.ModuleList(layers)
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens):
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=tokens.device)
        hidden = self.tokens(tokens) + self.places.weight[:length]
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden)


def train(config):
    torch.manual_seed(ray.train.get_context().get_world_rank())  # Each rank draws its own batches.
    text = torch.frombuffer(bytearray(config["text"]), dtype=torch.uint8).to(ray.train.torch.get_device())
    windows = text.unfold(0, CONTEXT + 1, 1)
    model = ray.train.torch.prepare_model(GPT())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=10)

    state = raywatch.track(model=model, optimizer=optimizer, warm_up=warm_up)
    for step in state.steps(config["steps"]):
        # Random numbers follow from the step, so a step that is redone after a fault draws the same batch.
        batch = windows[torch.randint(len(windows), (BATCH,))].long()
        loss = nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        warm_up.step()
        if (step + 1) % 50 == 0 or step + 1 == config["steps"]:
            ray.train.report({"step": step + 1, "loss": loss.item()})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--name", default="gpt")
    parser.add_argument("--storage", default=os.environ.get("RAYWATCH_STORAGE"), help="an absolute path or a bucket")
    args = parser.parse_args()

    sums = "".join(f"{a} + {b} = {a + b}\n" for a in range(50) for b in range(50))
    text = args.text.read_bytes() if args.text else sums.encode()
    if len(text) <= CONTEXT:
        parser.error(f"{args.text} must be longer than {CONTEXT} bytes")
    result = raywatch.FaultTolerantTrainer(
        train,
        train_loop_config={"text": text, "steps": args.steps},
        scaling_config=ray.train.ScalingConfig(num_workers=args.workers, use_gpu=args.gpu),
        run_config=ray.train.RunConfig(name=args.name, storage_path=args.storage),
        # With no epochs to end, the clock alone decides when a checkpoint is written.
        watch_config=raywatch.WatchConfig(checkpoint_every_s=60),
    ).fit()
    print(f"Finished with loss {result.metrics['loss']:.3f}. The model is in {result.checkpoint.path}")


if __name__ == "__main__":
    main()
