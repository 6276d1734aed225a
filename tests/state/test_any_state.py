"""Any state comes back from a rescue and from a checkpoint as it was: the next ten steps agree bit for bit."""

import enum
import re
import shutil
import tempfile
import zlib
from collections import OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from raywatch.checkpoint.layout import SnapshotLayout
from raywatch.checkpoint.tensors import byte_view
from raywatch.store import loading
from tests.state.harness import Fault, folder
from tests.state.run import Run

DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)
# Not those that torch itself can neither copy nor save: quantised, opaque bits, and less than a byte.
DTYPES = [each for each in DTYPES if not re.search(r"\.q|bits|int[1-7]$|float4", str(each))]
Pair = namedtuple("Pair", "first second")


class Mood(enum.Enum):
    CALM = 1


class Tagged(torch.Tensor):
    pass


@dataclass
class Box:
    content: object
    count: int = 0


def noise(dtype, *shape):
    high = 2 if dtype == torch.bool else 256
    return torch.randint(high, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


def views():
    base = torch.randn(4, 6)
    return [base[1:, ::2], base.view(-1)[5:9], base.t(), base]


def tagged():
    tensor = torch.randn(3, 2).t().as_subclass(Tagged)
    tensor.tag = "mine"
    return tensor


def local_object():
    class Local:  # as a class from the user's script, it cannot be imported
        pass

    value = Local()
    value.total = torch.randn(2)
    return value


LEAVES = {
    **{str(dtype): partial(noise, dtype, 2, 3) for dtype in DTYPES},
    "channels last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "transposed": lambda: torch.randn(3, 4).t(),
    "gaps": lambda: torch.randn(6, 6)[1::2, 2:5],
    "one value with a stride": lambda: torch.randn(5, 5)[:1, 2],
    "expanded": lambda: torch.randn(1, 3).expand(4, 3),
    "views": views,
    "tied": lambda: [torch.randn(3)] * 2,
    "large views": lambda: list(torch.randn(2, 600_000).t().unbind(1)),
    "empty": lambda: torch.empty(0, 3),
    "0-dim": lambda: torch.randn(()),
    "sparse": lambda: torch.randn(3, 3).relu().to_sparse(),
    "sparse rows": lambda: torch.randn(3, 3).relu().to_sparse_csr(),
    "subclass": tagged,
    "wrapper": lambda: TwoTensor(torch.randn(3), torch.randn(3)),
    "array": lambda: np.random.rand(2, 3),
    "number": lambda: np.float32(np.random.rand()),
    "text": lambda: "text",
    "set": lambda: {1, 2},
    "enum": lambda: Mood.CALM,
    "local object": local_object,
}
CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "deque": lambda items: deque(items, 5),
    "dict": lambda items: dict(enumerate(items)),
    "ordered": lambda items: OrderedDict((str(index), item) for index, item in enumerate(items)),
    "default": lambda items: defaultdict(list, {(index, "key"): item for index, item in enumerate(items)}),
    "named": lambda items: Pair(items[0], items[1:]),
    "object": Box,
}
recipes = st.recursive(
    st.sampled_from([name for name in LEAVES if not name.startswith("torch.")]) | st.sampled_from(list(LEAVES)),
    lambda inner: st.tuples(st.sampled_from(list(CONTAINERS)), st.lists(inner, min_size=1, max_size=3)),
    max_leaves=5,
)


def make(recipe):
    return LEAVES[recipe]() if isinstance(recipe, str) else CONTAINERS[recipe[0]]([make(each) for each in recipe[1]])


def stir(value):
    """Changes all that can be changed in place, through every view, and returns all that can be seen of it."""
    kind = type(value).__name__
    if isinstance(value, TwoTensor):
        return kind, stir(value.a), stir(value.b)
    if isinstance(value, torch.Tensor) and value.layout != torch.strided:
        return str(value.layout), stir(value.mul_(1.5).to_dense())
    if isinstance(value, torch.Tensor):
        if value.dtype in (torch.float32, torch.int64) and 0 not in value.stride():
            value.detach().add_(1)
        data = zlib.crc32(byte_view(value).numpy())
        strides = [stride for stride, size in zip(value.stride(), value.shape, strict=True) if size > 1]
        return kind, value.dtype, value.shape, value.numel() and strides, data, dict(vars(value))
    if isinstance(value, np.ndarray):
        value += 1
        return value.tolist()
    if isinstance(value, dict):
        return kind, [(key, stir(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple, deque)):
        return kind, getattr(value, "maxlen", None), [stir(item) for item in value]
    if isinstance(value, Box):
        value.count += 1
    return (kind, stir(vars(value))) if kind in ("Box", "Local") else (kind, value)


class Holder(nn.Module):
    content = None

    def get_extra_state(self):
        return self.content

    def set_extra_state(self, state):
        self.content = state


class Keeps:
    content = None

    def state_dict(self):
        return {"content": self.content}

    def load_state_dict(self, state):
        self.content = state["content"]


def train(me, recipe, early):
    """With `early`, the state exists before `track`, and a local variable holds it."""
    torch.manual_seed(0), np.random.seed(0)
    known = local_object()
    model = nn.ModuleDict({"layer": nn.Linear(2, 2, dtype=torch.bfloat16), "holder": Holder()})
    optimizer, sums, thing = torch.optim.SGD(model.parameters(), lr=0.1), {}, Keeps()
    entry = lambda: optimizer.state[model.layer.weight]  # noqa: E731

    def create():
        entry()["content"], sums["content"], thing.content, model.holder.content = (make(recipe) for _ in range(4))

    if early:
        create()
    held = sums.get("content")
    state, seen = me.track(model=model, optimizer=optimizer, sums=sums, thing=thing), []
    for step in state.steps(14):
        me.point("top", 0, step)
        me.mean(torch.zeros(1))
        with me.aside():
            optimizer.step()
        if step == 1 and not early:
            torch.manual_seed(0), np.random.seed(0)
            create()
        places = entry().get("content"), sums.get("content"), thing.content, model.holder.content
        seen.append([stir(place) for place in places])
    changeable = isinstance(held, (list, dict, deque, Box, np.ndarray))
    return seen[-10:], not changeable or held is sums["content"], type(known).__name__


def agrees(function, path):
    expected = Run(folder(f"{path}/whole")).finish(function, 2)
    run = Run(folder(f"{path}/rescued"))
    assert run.fail(function, 2, Fault("kill", 1, "top", 0, 4)).step == 4
    run.snapshots.secure()
    torch.load(f"{run.snapshots.newest_checkpoint()}/optimizer.pt", weights_only=True)
    shutil.copytree(f"{path}/rescued", f"{path}/stored")
    for each in (run, Run(folder(f"{path}/stored"))):
        assert each.finish(function, 2) == expected
        assert (each.snapshots.start_step, each.said("warning"), each.notes) == (4, [], [])


@pytest.mark.filterwarnings("ignore:Sparse|ComplexHalf")
@pytest.mark.slow
@pytest.mark.parametrize("early", [False, True])
@pytest.mark.slow
def test_every_kind_of_value(tmp_path, early):
    agrees(partial(train, recipe=("list", list(LEAVES)), early=early), tmp_path)


@pytest.mark.filterwarnings("ignore:Sparse|ComplexHalf")
@settings(max_examples=15, derandomize=True, database=None, deadline=None, phases=[Phase.generate])
@given(recipe=recipes, early=st.booleans())
def test_any_nesting(recipe, early):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as path:
        agrees(partial(train, recipe=recipe, early=early), path)


def convolution(me, optimizer):
    torch.manual_seed(0)
    model = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    optimizer = optimizer(model.parameters())
    state = me.track(model=model, optimizer=optimizer)
    for step in state.steps(20):
        me.point("top", 0, step)
        optimizer.zero_grad()
        me.backward(model(torch.randn(2, 3, 8, 8)).square().mean(), model)
        with me.aside():
            optimizer.step()
    return model.weight.tolist()


FUSED = [partial(torch.optim.AdamW, lr=0.01, fused=True), partial(torch.optim.SGD, lr=0.1, momentum=0.9, fused=True)]


@pytest.mark.parametrize("optimizer", FUSED)
def test_channels_last_under_a_fused_optimizer(tmp_path, optimizer):
    agrees(partial(convolution, optimizer=optimizer), tmp_path)


@pytest.mark.parametrize("optimizer", FUSED)
def test_a_checkpoint_without_strides_gets_those_of_the_parameters(tmp_path, monkeypatch, optimizer):
    """As the first release wrote them."""
    monkeypatch.setattr(loading, "SnapshotLayout", lambda objects, exact: SnapshotLayout(objects, None))
    agrees(partial(convolution, optimizer=optimizer), tmp_path)


def test_a_run_goes_on_in_another_dtype(storage):
    def function(me, dtype, steps):
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).to(dtype)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in me.track(model=model, optimizer=optimizer).steps(steps):
            model(torch.randn(4, 2, dtype=dtype)).square().sum().backward()
            optimizer.step()
        moments = optimizer.state[model[0].weight]
        return moments["step"].item(), moments["exp_avg"].dtype, model[1].running_mean.dtype

    Run(storage).finish(partial(function, dtype=torch.float32, steps=3), 1)
    assert Run(storage).finish(partial(function, dtype=torch.float64, steps=5), 1) == [(5, *[torch.float64] * 2)]
