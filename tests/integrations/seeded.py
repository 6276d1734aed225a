"""A tracked script that seeds after `track`, at the top of each epoch, in a step and in its loader's workers."""

import ray.train
import torch
from ray.train.torch import prepare_data_loader, prepare_model
from torch.utils.data import DataLoader

import raywatch
from tests.integrations.launch import launch, note
from tests.runs.faults import Injector


class Noisy:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.tensor([index / 24, torch.rand(())])


def train(config):
    fault, rank = Injector(config), ray.train.get_context().get_world_rank()
    torch.manual_seed(0)
    model = prepare_model(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    state = raywatch.track(model=model, optimizer=optimizer)
    torch.manual_seed(1 + rank)
    # Python 3.14's default cannot pickle this script's classes, and `prepare_data_loader` drops a loader's own context.
    torch.multiprocessing.set_start_method("fork", force=True)
    workers = {"num_workers": 1, "worker_init_fn": lambda _: torch.manual_seed(rank)}
    loader = prepare_data_loader(DataLoader(Noisy(), 2, shuffle=True, **workers))
    for epoch in state.epochs(3):
        loader.sampler.set_epoch(100 + epoch)
        if epoch == 2:
            torch.manual_seed(10 + rank)
        for inputs in state.batches(loader):
            fault("step", state.step)
            noise = torch.rand(())
            note(config, f"drawn-{rank}", [state.step, noise.item(), inputs[0, 1].item()])
            optimizer.zero_grad()
            (model(inputs) - noise).square().mean().backward()
            optimizer.step()
            if state.step == 7:
                torch.manual_seed(20 + rank)
    return [parameter.tolist() for parameter in model.parameters()]


if __name__ == "__main__":
    launch(train)
