"""A user's script that reports checkpoints and tracks its state, on a new bucket. Writes down what it then finds.

It starts the bucket's server itself, since a cluster's loopback is not that of the tests.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import ray.train
import torch

import raywatch
from raywatch import files
from testbed.azure_container import AzureContainer
from testbed.bucket import Bucket
from testbed.google_bucket import GoogleBucket


def train():
    model = torch.nn.Linear(1, 1, bias=False)
    state = raywatch.track(model=model)
    for epoch in state.epochs(3):
        for _ in state.batches(range(2)):
            torch.nn.init.constant_(model.weight, epoch)
        print(f"epoch {epoch} is done")
        with tempfile.TemporaryDirectory() as folder:
            torch.save(model.state_dict(), Path(folder, "model.pt"))
            ray.train.report({"epoch": epoch}, ray.train.Checkpoint.from_directory(folder))


def main(cloud):
    keep = ray.train.CheckpointConfig(num_to_keep=1)
    storage = {"storage_path": cloud.uri("runs")}
    if isinstance(cloud, AzureContainer):  # Azurite cannot delete a folder for the holder of a URI's signature.
        storage = {"storage_path": f"{cloud.name}/runs", "storage_filesystem": cloud.filesystem()}
    run_config = ray.train.RunConfig(name="first", checkpoint_config=keep, **storage)
    result = raywatch.FaultTolerantTrainer(train, run_config=run_config).fit()
    with result.checkpoint.as_directory() as folder:
        weight = torch.load(Path(folder, "model.pt"), weights_only=True)["weight"].item()
    run = cloud.uri("runs/first")
    return {
        "weight": weight,
        "status": json.loads(subprocess.check_output(["raywatch", "status", run, "--json"])),
        "logs": subprocess.check_output(["raywatch", "logs", run], text=True),
        "files": files.sizes(cloud.filesystem(), f"{cloud.name}/runs/first"),
    }


if __name__ == "__main__":
    with {"s3": Bucket, "gcs": GoogleBucket, "azure": AzureContainer}[sys.argv[1]]() as cloud:
        Path(sys.argv[2]).write_text(json.dumps(main(cloud)))
