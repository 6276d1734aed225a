"""Training functions, written as users write them."""

import hashlib
import os
import tempfile
import time
from pathlib import Path

import ray.train
import ray.train.collective
import ray.train.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import raywatch
from tests.runs.faults import Injector

SAMPLES, BATCH = 160, 4


class Points(Dataset):
    def __init__(self, fault=None):
        self.x = torch.randn(SAMPLES, 16, generator=torch.Generator().manual_seed(1))
        self.fault, self.fetched = fault, 0

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        if self.fault:
            self.fetched += 1
            self.fault("sample", self.fetched)
        return index, self.x[index] + 0.01 * torch.randn(16), self.x[index].sum(0, keepdim=True)


def build():
    """Over 1 MB, since Ray treats smaller objects differently."""
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Linear(16, 384), nn.ReLU(), nn.Dropout(0.2), nn.Linear(384, 384), nn.ReLU(), nn.Linear(384, 1)
    )
    model = ray.train.torch.prepare_model(net, move_to_device=False)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-3)


def fingerprint(model):
    return hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest()


def pace(config):
    """Slow while the test holds the run open, so that it neither ends too soon nor lasts longer than needed."""
    time.sleep(
        config.get("step_s", 0.02) if not Path(config["folder"], "linger").exists() else config.get("linger_s", 1)
    )


def tracked(config):
    """20 batches an epoch with two workers, and a step for every two."""
    fault = Injector(config)
    model, optimizer = build()
    fault("setup")
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=7, gamma=0.8)
    scaler = torch.amp.GradScaler("cpu", growth_interval=5)
    data = Points(fault if config.get("loader_workers") else None)
    loader = DataLoader(data, batch_size=BATCH, shuffle=True, num_workers=config.get("loader_workers", 0))
    loader = ray.train.torch.prepare_data_loader(loader, move_to_device=False)
    sums = {"batches": 0}
    state = raywatch.track(model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler, sums=sums)
    fault("restored")
    for epoch in state.epochs(config.get("epochs", 4)):
        for indices, x, y in state.batches(loader):
            fault("step", state.step)
            loss = nn.functional.mse_loss(model(x), y)
            scaler.scale(loss).backward()
            pace(config)
            sums["batches"] += 1
            if sums["batches"] % config.get("accumulate", 2) == 0:
                scaler.step(optimizer)
                scaler.update()
                scheduler.step()
                optimizer.zero_grad()
            if config.get("log_samples"):
                with Path(config["folder"], f"samples-{os.getpid()}-{fault.rank}").open("a") as log:
                    print(epoch, state.step, time.time(), *indices.tolist(), file=log)
        fault("evaluation", epoch)
        ray.train.report({"epoch": epoch, "loss": loss.item()})
    return fingerprint(model)


def untracked(config):
    """Saves and resumes by itself. 10 steps an epoch."""
    fault = Injector(config)
    model, optimizer = build()
    start = 0
    if config.get("resume", True) and (checkpoint := ray.train.get_checkpoint()):
        fault("load")
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "state.pt"))
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        start = saved["epoch"] + 1
    for epoch in range(start, config.get("epochs", 4)):
        torch.manual_seed(epoch)
        for step in range(10 * epoch, 10 * epoch + 10):
            fault("step", step)
            optimizer.zero_grad()
            model(torch.randn(BATCH, 16)).square().mean().backward()
            optimizer.step()
            pace(config)
        metrics = {"epoch": epoch}
        if config.get("heed_notices"):
            metrics["preempted"] = (info := ray.train.get_preemption_info()) and info.preempted_ranks
        with tempfile.TemporaryDirectory() as folder:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
            torch.save(state, Path(folder, "state.pt"))
            save = fault.rank == 0 and config.get("save", True)
            checkpoint = ray.train.Checkpoint.from_directory(folder) if save else None
            validation = save and config.get("validate", False)
            ray.train.report(
                metrics, checkpoint=checkpoint, checkpoint_dir_name=f"epoch-{epoch}", validation=validation
            )
    return fingerprint(model)


def validate(checkpoint):
    return {"score": 7}


def tour(config):
    """Uses all that Ray Train offers a function, and reports what it sees."""
    context = ray.train.get_context()
    rows = sum(len(batch["id"]) for batch in ray.train.get_dataset_shard("train").iter_batches())
    ray.train.collective.barrier()
    names = ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "RANK", "WORLD_SIZE", "LOCAL_RANK", "FROM_RUNTIME_ENV")
    seen = {
        "rows": rows,
        "shared": ray.train.collective.broadcast_from_rank_zero(context.get_world_rank() + 41),
        "ranks": [context.get_world_rank(), context.get_local_rank(), context.get_node_rank()],
        "environment": {name: os.environ.get(name) for name in names},
        "threads": torch.get_num_threads(),
        "gpus": ray.get_gpu_ids(),
        "folder": Path.cwd().name == context.get_experiment_name(),
        "checkpoint": ray.train.get_checkpoint(),
    }
    for index, score in enumerate((3, 1, 2)):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, f"rank-{seen['ranks'][0]}").write_text(str(index))
            checkpoint = ray.train.Checkpoint.from_directory(folder)
            mode = ray.train.CheckpointUploadMode.ASYNC if index == 1 else ray.train.CheckpointUploadMode.SYNC
            ray.train.report(
                {**seen, "score": score},
                checkpoint=checkpoint,
                checkpoint_dir_name=f"saved-{index}",
                checkpoint_upload_mode=mode,
                delete_local_checkpoint_after_upload=False,
            )
            kept = ray.train.get_all_reported_checkpoints()
    return [each.metrics["score"] for each in kept]


def environment(config):
    """Reports the settings that were in force when the process group was made."""
    Injector(config)("step")
    names = [name for name in os.environ if "NCCL" in name] + ["CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"]
    at_rendezvous = torch.distributed.init_process_group.environment
    seen = {name: at_rendezvous.get(name) for name in names}
    ray.train.report({**seen, "node": ray.util.get_node_ip_address(), "gpus": ray.get_gpu_ids()})


def lopsided(config):
    """Rank 1 is slow. It runs for as long as the test lingers, and on the CPU whatever its seat has."""
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    state = raywatch.track(model=model, optimizer=optimizer)
    for _ in state.steps(10**6):
        time.sleep(0.3 if torch.distributed.get_rank() == 1 else 0.05)
        model(torch.ones(1, 4)).sum().backward()
        optimizer.step()
        go_on = torch.tensor([int(Path(config["folder"], "linger").exists())])
        torch.distributed.broadcast(go_on, src=0)
        if not go_on:
            break


def misaligned(config):
    """The ranks disagree, in the way that `config["mistake"]` names."""
    model, optimizer = build()
    rank, mistake = ray.train.get_context().get_world_rank(), config["mistake"]
    state = raywatch.track(model=model, optimizer=optimizer)
    for _ in state.epochs(1):
        for index in state.batches(range(5 if mistake == "uneven" and rank == 1 else 8)):
            model(torch.ones(1, 16)).sum().backward()
            optimizer.step()
            if index == 3 and mistake == "report" and rank == 0:
                ray.train.report({})  # the lone report
            if index == 3 and mistake == "collectives":
                if rank == 0:
                    torch.distributed.broadcast(torch.zeros(4), src=1)
                else:
                    torch.distributed.all_reduce(torch.zeros(4))
        ray.train.report({})


def starved(config):
    model, optimizer = build()
    state = raywatch.track(model=model, optimizer=optimizer)
    for _ in state.steps(2):
        model(torch.ones(1, 16)).sum().backward()
        optimizer.step()
    for _ in ray.train.get_dataset_shard("train").iter_batches():
        pass
