"""One small training job in each way of sharding, for `ProcessCrew` and for real workers."""

import contextlib
import os
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

EPOCHS, SAMPLES, GLOBAL_BATCH = 2, 48, 12


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 12), nn.Linear(12, width)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, values):
        return values + self.down(self.up(self.norm(values)).relu())


class Net(nn.Module):
    """Its sizes do not divide evenly, one rank gets none of `gate`, and its ends are tied."""

    def __init__(self, width=7):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, width), nn.Linear(width, 11, bias=False)
        self.blocks, self.gate = nn.Sequential(Block(width), Block(width)), nn.Linear(width, 1)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        self.blocks[0].calls += 1
        values = self.blocks(self.embed(tokens))
        return self.head(values * self.gate(values).sigmoid())


@dataclass
class Built:
    tracked: dict
    step: object
    data_rank: int
    data_ranks: int


def _mesh(**sizes):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def _shard(model, mesh, **options):
    from torch.distributed.fsdp import fully_shard

    for block in model.blocks:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def _parallelize(model, mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    for block in model.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def loss_of(logits, batch):
    return nn.functional.cross_entropy(logits.float(), batch[1])


def _plain(model, optimizer=None, data=None, then=None, **more):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)

    def step(batch, point):
        optimizer.zero_grad()
        loss = loss_of(model(batch[0]), batch)
        loss.backward()
        optimizer.step()
        point("after update")
        schedule.step()
        if then:
            then()
        return loss.detach()

    data = (dist.get_rank(), dist.get_world_size()) if data is None else data
    return Built({"model": model, "optimizer": optimizer, "schedule": schedule, **more}, step, *data)


def fsdp2(model):
    return _plain(_shard(model, _mesh(dp=dist.get_world_size())))


def fsdp2_with_extras(model):
    """Mixed precision, activation checkpointing, and a moving average in a dict."""
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import MixedPrecisionPolicy

    model.blocks[1] = checkpoint_wrapper(model.blocks[1])
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    _shard(model, _mesh(dp=dist.get_world_size()), mp_policy=policy)
    average = {"weights": {key: value.detach().clone() for key, value in model.named_parameters()}, "count": 0}

    def then():
        average["count"] += 1
        for key, value in model.named_parameters():
            average["weights"][key].lerp_(value.detach(), 0.5)

    return _plain(model, then=then, average=average)


def compiled(model):
    return _plain(torch.compile(_shard(model, _mesh(dp=dist.get_world_size())), backend="aot_eager"))


def lora(_):
    model = Net(width=2048)
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(key.startswith("gate"))
    _shard(model, _mesh(dp=dist.get_world_size()))
    return _plain(model, torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.01))


def hsdp(model):
    return _plain(_shard(model, _mesh(replicate=2, shard=dist.get_world_size() // 2)))


def tp(model):
    model = _parallelize(model, _mesh(tp=dist.get_world_size()))
    return _plain(model, torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False), data=(0, 1))


def fsdp2_over_tp(model):
    mesh = _mesh(dp=dist.get_world_size() // 2, tp=2)
    model = _shard(_parallelize(model, mesh["tp"]), mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    return _plain(model, optimizer, data=(mesh["dp"].get_local_rank(), mesh["dp"].size()))


def ddp_over_tp(model):
    from torch.distributed._composable.replicate_with_fsdp import replicate

    mesh = _mesh(dp=dist.get_world_size() // 2, tp=2)
    model = replicate(_parallelize(model, mesh["tp"]), mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    return _plain(model, optimizer, data=(mesh["dp"].get_local_rank(), mesh["dp"].size()))


def zero(model):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(model)
    return _plain(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01))


def fsdp1(model, original=False):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    options = {"device_id": torch.device("cpu"), "auto_wrap_policy": ModuleWrapPolicy([Block])}
    return _plain(FullyShardedDataParallel(model, use_orig_params=original, **options))


def fsdp1_original(model):
    return fsdp1(model, original=True)


def experts(model):
    """Seeded alike. DDP keeps the rest in step."""
    ignored = [key for key, _ in model.named_parameters() if key.startswith("blocks.1.")]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    return _plain(DistributedDataParallel(model))


def stages(model):
    """A pipeline of two."""
    first = dist.get_rank() == 0
    parts = {"embed": model.embed, "first": model.blocks[0]} if first else {"second": model.blocks[1]}
    stage = nn.ModuleDict(parts if first else {**parts, "head": nn.Linear(7, 11)})
    built = _plain(stage, data=(0, 1))
    optimizer = built.tracked["optimizer"]

    def step(batch, point):
        optimizer.zero_grad()
        passed, loss = torch.empty(len(batch[0]), 7), torch.zeros(())
        if first:
            values = stage["first"](stage["embed"](batch[0]))
            dist.send(values.detach(), 1)
            dist.recv(passed, 1)
            values.backward(passed)
        else:
            dist.recv(passed, 0)
            stage["second"].calls += 1
            loss = loss_of(stage["head"](stage["second"](passed.requires_grad_())), batch)
            loss.backward()
            dist.send(passed.grad, 0)
        optimizer.step()
        point("after update")
        return loss.detach()

    built.step = step
    return built


def _deepspeed(model, stage, **more):
    from tests.state.with_deepspeed import deepspeed

    os.environ.update(LOCAL_RANK="0", RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    config = {
        "train_micro_batch_size_per_gpu": GLOBAL_BATCH // dist.get_world_size(),
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 8, "reduce_bucket_size": 1000},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 5}},
        "gradient_clipping": 1.0,
        **more,
    }
    config["zero_optimization"] |= {"allgather_bucket_size": 1000, "stage3_prefetch_bucket_size": 100}
    groups = [{"params": [each for each in model.parameters() if each.dim() == dim]} for dim in (1, 2)]
    engine, optimizer, _, _ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=config)

    def step(batch, point):
        loss = loss_of(engine(batch[0]), batch)
        engine.backward(loss)
        engine.step()
        point("after update")
        return loss.detach()

    return Built({"model": engine, "optimizer": optimizer}, step, dist.get_rank(), dist.get_world_size())


def deepspeed1(model):
    return _deepspeed(model, 1)


def deepspeed2(model):
    return _deepspeed(model, 2, bf16={"enabled": True})


def deepspeed3(model):
    return _deepspeed(model, 3)


class Factored(torch.optim.Optimizer):
    """Its state is a DTensor of another shape, a plain tensor made from the rank's own rows, and a number."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for parameter in (each for each in self.param_groups[0]["params"] if each.dim() == 2):
            state, gradient = self.state[parameter], parameter.grad
            state["rows"] = state.get("rows", 1) + gradient.square().sum(1, keepdim=True)
            state["mine"] = state.get("mine", 1) + gradient.to_local().square().sum()
            state["count"] = state.get("count", 0) + 1
            step = (gradient / state["rows"]).to_local() / state["mine"] / state["count"]
            parameter.to_local().sub_(step, alpha=self.param_groups[0]["lr"])


def fsdp2_with_odd_state(model):
    model = _shard(model, _mesh(dp=dist.get_world_size()))
    return _plain(model, Factored(model.parameters()))


def build(kind):
    torch.manual_seed(0)
    return globals()[kind](Net())


def loader_for(built):
    tokens = torch.randint(11, (2, SAMPLES), generator=torch.Generator().manual_seed(1))
    data = TensorDataset(*tokens)
    sampler = DistributedSampler(data, built.data_ranks, built.data_rank)
    return DataLoader(data, GLOBAL_BATCH // built.data_ranks, sampler=sampler)


def weights_of(built):
    """As the framework itself gathers them, under the keys of the plain model. Every rank must call it."""
    model, gathering = built.tracked["model"], contextlib.nullcontext()
    if type(model).__name__ == "DeepSpeedEngine":
        import deepspeed

        model, gathering = model.module, deepspeed.zero.GatheredParameters(list(model.parameters()))
    with gathering:
        entries = model.state_dict().items()
        whole = {key: value.full_tensor() if hasattr(value, "full_tensor") else value for key, value in entries}
        return {key.removeprefix("module.").removeprefix("_orig_mod."): x.float().tolist() for key, x in whole.items()}


@dataclass(frozen=True)
class Job:
    kind: str
    epochs: int = EPOCHS
    scored: bool = False
    mean_loss: bool = False
    nan_at: int | None = None

    def __call__(self, me):
        built = build(self.kind)
        loader, seen = loader_for(built), {"losses": []}
        state = me.track(**built.tracked, seen=seen)
        me.point("restored", 0)
        for epoch in state.epochs(self.epochs):
            for batch in state.batches(loader):
                me.point("top", epoch, state.batch)
                loss = built.step(batch, lambda name: me.point(name, state.epoch, state.batch))
                if self.mean_loss:
                    me.mean(loss)
                else:
                    seen["losses"].append(loss.item())
                if state.step == self.nan_at and me.rank == 1:
                    built.tracked["model"].embed.weight.to_local().data.fill_(torch.nan)
            if self.scored:
                me.report(score=-abs(epoch - 1) - me.rank * epoch)
        return weights_of(built), seen["losses"]
