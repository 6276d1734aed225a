"""A sharded model, which `track` refuses, saved through `ray.train.report`."""

import tempfile

import ray.train
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.integrations.launch import launch, note
from tests.runs.faults import Injector


def train(config):
    fault = Injector(config)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2))
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters())

    def gather(epoch):
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "epoch": epoch}

    state = {"epoch": 0}
    if checkpoint := ray.train.get_checkpoint():
        state = gather(0)
        with checkpoint.as_directory() as folder:
            dcp.load(state, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    for epoch in range(state["epoch"], 3):
        for step in range(5 * epoch, 5 * epoch + 5):
            fault("step", step)
            torch.manual_seed(2 * step + fault.rank)
            loss = model(torch.randn(4, 8)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            note(config, f"losses-{fault.rank}", [step, loss.item()])
        with tempfile.TemporaryDirectory() as folder:
            dcp.save(gather(epoch + 1), checkpoint_id=folder)
            ray.train.report({"epoch": epoch}, checkpoint=ray.train.Checkpoint.from_directory(folder))


if __name__ == "__main__":
    launch(train)
