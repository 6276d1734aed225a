"""A job on Ray Data, whose weights count how often each row was trained on."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import ray.data
import ray.train.torch
import torch

import raywatch
from tests.runs.faults import Injector
from tests.runs.jobs import pace

ROWS, BATCH, EPOCHS = 701, 8, 2


def is_kept(row):
    return row["id"] % 7 != 3


def rename(batch):
    assert list(batch) == ["id"]
    return {"row": batch["id"]}


def from_parquet(config):
    ray.data.DataContext.get_current().enable_progress_bars = False
    folder = Path(config["parquet"])
    if not folder.exists():
        folder.mkdir()
        for number, ids in enumerate(np.array_split(np.arange(ROWS), 6)):
            pa.parquet.write_table(pa.table({"id": ids}), folder / f"{number}.parquet", row_group_size=30)
    dataset = ray.data.read_parquet(str(folder), shuffle="files")
    return dataset.filter(is_kept).map_batches(rename, batch_size=16)


def from_memory(config):
    ray.data.DataContext.get_current().enable_progress_bars = False
    dataset = ray.data.from_items([{"id": row} for row in range(ROWS)], override_num_blocks=9)
    return dataset.filter(is_kept).random_shuffle().map_batches(rename, batch_size=16)


class Counts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.counts = torch.nn.Parameter(torch.zeros(EPOCHS, ROWS))

    def forward(self, epoch, rows):
        return -self.counts[epoch, rows].sum() * torch.distributed.get_world_size()


def count_rows(config):
    fault, counts = Injector(config), Counts()
    model = ray.train.torch.prepare_model(counts, move_to_device=False)
    # With momentum, an update can be taken back, so the rescue uses the weights from after it.
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=1e-9)
    shard = ray.train.get_dataset_shard("train")
    loader = shard.iter_torch_batches(batch_size=BATCH, prefetch_batches=3, local_shuffle_buffer_size=40)
    state = raywatch.track(model=model, optimizer=optimizer)
    for epoch in state.epochs(EPOCHS):
        for batch in state.batches(loader):
            assert list(batch) == ["row"]
            fault("step", state.step)
            with Path(config["folder"], f"rows-{fault.rank}-{os.getpid()}").open("a") as log:
                print(state.step, *batch["row"].tolist(), file=log)
            optimizer.zero_grad()
            model(epoch, batch["row"]).backward()
            optimizer.step()
            fault("updated", state.step)
            torch.distributed.barrier()
            if state.step >= config.get("slow_from", 0):
                pace(config)
    return counts.counts.round().int().tolist()
