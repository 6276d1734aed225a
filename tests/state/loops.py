"""One training loop with a switch for each thing that people do in theirs."""

import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, WeightedRandomSampler

STEP_POINTS = ("top", "forward", "backward", "update", "bottom")
EPOCH_POINTS = ("above", "evaluation", "below")


class Augmented(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor([index / self.size, random.random(), np.random.rand(), torch.rand(())]).float()


class Stream(IterableDataset):
    def __init__(self, size, rank):
        self.size, self.rank, self.next, self.start = size, rank, 0, 0

    def __iter__(self):
        self.next, self.start = self.start, 0
        return (self.take() for _ in range(self.next, self.size))

    def take(self):
        self.next += 1
        return Augmented(self.size)[self.next] + self.rank

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.start = state["next"]


@dataclass(frozen=True)
class Loop:
    epochs: int = 3
    batches: int = 5
    width: int = 8
    accumulate: int = 1
    scaler: bool = False
    batch_norm: bool = False
    ema: str = ""
    two_optimizers: bool = False
    by_hand: bool = False
    reduce_after_step: bool = False
    epoch_schedule: bool = False
    evaluate: bool = False
    leave: str = ""
    skip: bool = False
    data: str = "map"
    loader_workers: int = 0
    compiled: bool = False
    no_epochs: bool = False
    device: str = "cpu"

    def loader(self, me):
        dataset = Augmented(self.batches * 2 * me.world_size)
        sampler = DistributedSampler(dataset, me.world_size, me.rank) if me.world_size > 1 else None
        if self.data == "weighted":
            sampler = WeightedRandomSampler(range(1, len(dataset) + 1), self.batches * 2)
        kind = DataLoader
        if self.data.startswith("stateful"):
            from torchdata.stateful_dataloader import StatefulDataLoader as kind
        if self.data == "stateful_stream":
            return kind(Stream(self.batches * 2, me.rank), batch_size=2)
        workers = {"num_workers": self.loader_workers, "multiprocessing_context": "fork"} if self.loader_workers else {}
        loader = kind(dataset, batch_size=2, sampler=sampler, shuffle=sampler is None, **workers)
        if self.data == "ray":
            from ray.train.torch.train_loop_utils import _WrappedDataLoader

            return _WrappedDataLoader(loader, torch.device(self.device), auto_transfer=True)
        return loader

    def __call__(self, me):
        torch.manual_seed(0)
        norm = nn.BatchNorm1d(self.width) if self.batch_norm else nn.Identity()
        net = nn.Sequential(nn.Linear(4, self.width), norm, nn.Dropout(0.3), nn.Linear(self.width, 1)).to(self.device)
        model = torch.compile(me.wrap(net), backend="eager") if self.compiled else me.wrap(net)
        torch.manual_seed(me.rank), np.random.seed(me.rank), random.seed(me.rank)
        parameters = list(net.parameters())
        optimizers = [torch.optim.AdamW(parameters[:2] if self.two_optimizers else parameters, lr=0.05)]
        if self.two_optimizers:
            optimizers.append(torch.optim.SGD(parameters[2:], lr=0.05, momentum=0.9))
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.9)
        scaler = torch.amp.GradScaler(self.device, init_scale=8, growth_interval=3, enabled=self.scaler)
        ema, sums, loader = AveragedModel(net), {"loss": torch.zeros((), device=self.device)}, self.loader(me)
        objects = {"model": model, "sums": sums, "ema": ema, "scaler": scaler, "schedule": schedule}
        if not self.by_hand:
            objects.update({f"optimizer{i}": optimizer for i, optimizer in enumerate(optimizers)})
        state = me.track(**objects)

        def iteration(inputs):
            where = state.epoch, state.batch
            loss = model(inputs.to(self.device)).pow(2).mean()
            me.point("forward", *where)
            if self.ema == "before":
                ema.update_parameters(net)
            overflow = float("inf") if self.scaler and sum(where) % 4 == 3 else 1.0
            me.backward(scaler.scale(loss * overflow), net)
            sums["loss"] += loss.detach()
            me.point("backward", *where)
            if (state.batch + 1) % self.accumulate == 0:
                for optimizer in optimizers:
                    if self.by_hand:
                        for parameter in parameters:
                            parameter.data -= 0.05 * parameter.grad
                    else:
                        with me.aside():
                            scaler.step(optimizer)
                    me.point("update", *where)
                scaler.update()
                net.zero_grad()
                if not self.epoch_schedule and not self.by_hand:
                    schedule.step()
                if self.ema == "after":
                    ema.update_parameters(net)
            if self.reduce_after_step:
                me.mean(loss.detach())
            me.point("bottom", *where)
            return loss

        if self.no_epochs:
            for step in state.steps(self.epochs * self.batches):
                me.point("top", 0, step)
                loss = iteration(torch.randn(2, 4))
        for epoch in () if self.no_epochs else state.epochs(self.epochs):
            sums["loss"].zero_()
            sums["begun"] = sums.get("begun", 0) + 1
            me.point("above", epoch)
            for inputs in state.batches(loader):
                me.point("top", epoch, state.batch)
                if self.leave == "top" and state.batch == 3:
                    break
                if self.skip and state.batch == 1:
                    continue
                loss = iteration(inputs)
                if self.leave == "bottom" and state.batch == 2:
                    break
            sums["history"] = [*sums.get("history", []), (loss.item(), sums["loss"].item())]
            if self.evaluate:
                # Swapping weights through .data is invisible to torch's count of writes.
                trained = [parameter.detach().clone() for parameter in parameters]
                for parameter in parameters:
                    parameter.data.zero_()
                me.point("evaluation", epoch)
                sums["score"] = me.mean(torch.rand(())).item()
                for parameter, value in zip(parameters, trained, strict=True):
                    parameter.data.copy_(value)
            if self.epoch_schedule:
                schedule.step()
            me.point("below", epoch)
        me.point("after", 0)
        shared = {
            "step": state.step,
            "loss": loss.item(),
            "weights": [parameter.tolist() for parameter in (*parameters, *ema.parameters())],
            "lr": optimizers[0].param_groups[0]["lr"],
            "scale": scaler.get_scale(),
            "begun": sums.get("begun"),
            "score": sums.get("score"),
        }
        own = {"sums": (sums["loss"].item(), sums.get("history")), "buffers": [b.tolist() for b in net.buffers()]}
        return {"shared": shared, "own": own}
