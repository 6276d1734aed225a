"""A program that seeds only before `track` draws the numbers that it drew in version 0.1.0."""

import hashlib
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import raywatch


def draw():
    return [torch.randint(1 << 30, ()).item(), int(np.random.randint(1 << 30)), random.getrandbits(30)]


class Noisy(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.tensor([index, *draw()])


class NoisyStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in range(6))


class Eager:
    def __iter__(self):
        return iter(sorted(range(6), key=lambda _: sum(draw())))


class Lazy:
    def __iter__(self):
        return (sum(draw()) % 6 for _ in range(6))


class Counting(DistributedSampler):
    def __iter__(self):
        yield from super().__iter__()
        self.epoch += 1


def generator():
    return torch.Generator().manual_seed(4)


WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}
LOADERS = {
    "shuffled": lambda: DataLoader(Noisy(), 2, True),
    "generator": lambda: DataLoader(Noisy(), 2, True, generator=generator()),
    "distributed": lambda: DataLoader(Noisy(), sampler=DistributedSampler(Noisy(), 2, 1, seed=3)),
    "counting": lambda: DataLoader(Noisy(), sampler=Counting(Noisy(), 2, 1)),
    "weighted": lambda: DataLoader(Noisy(), 2, sampler=WeightedRandomSampler(range(1, 7), 6, generator=generator())),
    "eager": lambda: DataLoader(Noisy(), 2, sampler=Eager()),
    "lazy": lambda: DataLoader(Noisy(), 2, sampler=Lazy()),
    "workers": lambda: DataLoader(Noisy(), 2, True, worker_init_fn=lambda _: draw(), **WORKERS),
    "persistent": lambda: DataLoader(Noisy(), 2, sampler=Eager(), persistent_workers=True, **WORKERS),
    "stream": lambda: DataLoader(NoisyStream(), 2),
    "stateful": lambda: StatefulDataLoader(NoisyStream(), 2),
}


def numbers(shape, loader="shuffled"):
    torch.manual_seed(1), np.random.seed(2), random.seed(3)
    model = torch.nn.Module()
    model.weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    state = raywatch.track(model=model, optimizer=optimizer)
    loader, seen = LOADERS[loader](), [draw()]

    def go(batches, train=True, stop=None):
        for number, batch in enumerate(batches):
            seen.append([torch.as_tensor(batch).tolist(), draw()])
            if train:
                optimizer.step()
            if number == stop:
                break
        if shape == "many draws":
            torch.rand(5_000_000), np.random.rand(500_000), random.randbytes(4_000_000)
        seen.append(draw())

    def evaluate():
        go(state.batches(LOADERS["shuffled"]()), train=False)

    if shape in ("evaluation before", "many draws"):
        go([], train=False) if shape == "many draws" else evaluate()
    if shape == "steps":
        go(state.steps(5))
    for _ in range(3 if shape == "own epochs" else 0):
        go(state.batches(loader))
    for _ in () if shape in ("steps", "own epochs") else state.epochs(3):
        seen.append(draw())
        if shape == "evaluation first":
            evaluate()
        go(state.batches(loader), stop=1 if shape == "break" else None)
        if shape == "evaluation inside":
            evaluate()
    return hashlib.sha256(repr([seen, draw()]).encode()).hexdigest()[:12]


RELEASED = {
    ("epochs", "shuffled"): "280f679df24a",
    ("epochs", "generator"): "b2177672cad6",
    ("epochs", "distributed"): "70e049f3449a",
    ("epochs", "counting"): "a9930f8cd5df",
    ("epochs", "weighted"): "582113a339ad",
    ("epochs", "eager"): "3a97b1388e82",
    ("epochs", "lazy"): "4f47a8109af7",
    ("epochs", "workers"): "280f679df24a",
    ("epochs", "persistent"): "aae69289d9cc",
    ("epochs", "stream"): "fac78643bd0c",
    ("epochs", "stateful"): "b19faf24f119",
    ("steps",): "c5d90e41ed2f",
    ("own epochs",): "8b494dbb801c",
    ("break",): "d46077d00bdd",
    ("evaluation before",): "3b1c55259658",
    ("evaluation first",): "71b3a5e64888",
    ("evaluation inside",): "71b3a5e64888",
    ("many draws",): "52bb03a3bd10",
}


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("case", RELEASED, ids=" ".join)
def test_the_numbers_are_those_of_the_release(case):
    assert numbers(*case) == RELEASED[case]
