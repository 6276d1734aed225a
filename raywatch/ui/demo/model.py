"""A character-level transformer that learns from Python's own documentation."""

import hashlib
import os
import threading
import time
from pathlib import Path
from pydoc_data.topics import topics

import ray.train
import ray.train.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import raywatch

CONTEXT, WIDTH, BATCH, WORKERS = 32, 64, 16, 2
EPOCHS, STEPS_PER_EPOCH = 3, 60
KILL_AT_STEP, HANG_AT_STEP = 85, 160


class CharTransformer(nn.Module):
    def __init__(self, characters: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(characters, WIDTH)
        self.position = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, nhead=4, dim_feedforward=2 * WIDTH, dropout=0.05, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, num_layers=1)
        self.head = nn.Linear(WIDTH, characters)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        return self.head(self.layers(self.embedding(text) + self.position, mask=mask, is_causal=True))


def passages() -> TensorDataset:
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split()).encode("ascii", "replace")
    size = WORKERS * BATCH * STEPS_PER_EPOCH * (CONTEXT + 1)
    return TensorDataset(torch.tensor(list(text[:size])).view(-1, CONTEXT + 1))


def train(config: dict) -> str:
    """Returns a fingerprint of the weights. With `config["folder"]`, it plays its part in the show."""
    torch.manual_seed(0)
    model = ray.train.torch.prepare_model(CharTransformer(128))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    loader = ray.train.torch.prepare_data_loader(DataLoader(passages(), batch_size=BATCH, shuffle=True))
    state = raywatch.track(model=model, optimizer=optimizer)
    for _ in state.epochs(EPOCHS):
        for (text,) in state.batches(loader):
            if config["folder"]:
                _play_along(Path(config["folder"]), state.step)
            loss = nn.functional.cross_entropy(model(text[:, :-1]).transpose(1, 2), text[:, 1:])
            if state.step % 5 == 0:
                ray.train.report({"loss": loss.item()})
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest()[:16]


def _play_along(folder: Path, step: int) -> None:
    # Steps of a real model are longer, and leave the understudies time to warm up.
    time.sleep(0.06)
    rank = ray.train.get_context().get_world_rank()
    if (step, rank) == (KILL_AT_STEP, 1) and not (folder / "victim").exists():
        (folder / "victim").write_text(f"{os.getpid()}\n")
        time.sleep(5)  # The driver kills it meanwhile.
    if (step, rank) == (HANG_AT_STEP, 0) and not (folder / "hung").exists():
        (folder / "hung").touch()
        wait_for_a_lock_that_nobody_releases()


def wait_for_a_lock_that_nobody_releases() -> None:
    lock = threading.Lock()
    with lock:
        lock.acquire()
