"""What raywatch relies on in Ray's private code, and what it promises of its own imports."""

import inspect
import pickle
import subprocess
import sys
import threading

import pytest
import ray.cloudpickle
from ray.exceptions import RayTaskError
from ray.train.torch import config as torch_config
from ray.train.v2._internal.execution.worker_group import WorkerGroup

import raywatch
from raywatch.ray_train.shipping import ShippedError, ShippedFunction
from raywatch.ray_train.understudy import shell_for
from raywatch.ray_train.worker import RENDEZVOUS_FUNCTION, WatchedWorker
from tests.private_ray import private_imports
from tests.runs.faults import AwkwardError


def test_the_rendezvous_is_where_raywatch_looks_for_it():
    assert "init_process_group" in inspect.getsource(getattr(torch_config, RENDEZVOUS_FUNCTION))
    start = inspect.getsource(torch_config._TorchBackend.on_start)
    assert "world_rank=i" in start and "init_method=url" in start


def test_a_seated_group_calls_every_start_hook_that_ray_does():
    from raywatch.ray_train.group import SeatedGroup

    hooks = [name for name in vars(inspect.getmodule(WorkerGroup).WorkerGroupCallback) if name.endswith("_start")]
    assert len(hooks) == 4 and all(hook in inspect.getsource(SeatedGroup.start) for hook in hooks)


def test_a_tune_session_has_what_a_trial_uses():
    from ray.train._internal import session, storage

    assert all(
        f"self.{name}" in inspect.getsource(session) for name in ("stop_event", "_inter_actor_queue", "iteration")
    )
    assert "self._timestamp" in inspect.getsource(storage.StorageContext)


def test_the_sentinel_imports_neither_torch_nor_ray_train():
    code = "import sys, raywatch.sentinel.sentinel; print([name in sys.modules for name in ('torch', 'ray.train')])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[False, False]"


def test_a_worker_actor_loads_without_torch_and_ray_train():
    """Its sentinel hears of it only once it has loaded."""
    shell = ray.cloudpickle.dumps(shell_for(WatchedWorker))
    code = "import pickle, sys; shell = pickle.load(sys.stdin.buffer); print({'torch', 'ray.train'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], input=shell).strip() == b"set()"


def test_private_imports_are_found():
    source = "import ray.util\nfrom ray._private import state\nfrom ray import _raylet\nfrom raywatch import _ray"
    assert list(private_imports(source)) == ["ray._private.state", "ray._raylet"]


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (KeyError("label"), KeyError),
        (ValueError("x" * 5_000_000), ValueError),
        (ValueError(threading.Lock()), ValueError),
        (AwkwardError(None, "its constructor takes two arguments"), RuntimeError),
    ],
)
def test_any_exception_can_be_shipped(error, kind):
    shipped = pickle.dumps(ShippedError.of(error))
    assert len(shipped) < 100_000
    assert type(pickle.loads(shipped).unpack()) is kind
    assert type(error).__name__ in pickle.loads(shipped).raised.headline


def test_an_error_from_a_task_within_a_task_is_named_by_its_own_message():
    error = KeyError("label")
    for task in ("MapBatches", "SplitCoordinator"):
        error = RayTaskError(task, f"Traceback (most recent call last):\n{error!r}", error, pid=1, ip="192.0.2.1")
        error = error.as_instanceof_cause()
    raised = ShippedError.of(error).raised
    assert raised.headline == "KeyError: 'label'" and "RayTaskError" in raised.text


def test_a_function_that_cannot_be_pickled_is_refused_with_the_cause():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"cannot be pickled.*lock"):
        ShippedFunction(lambda: lock)


@pytest.mark.parametrize(
    "setting",
    [
        {"spares": -1},
        {"spares": 1.5},
        {"hang_timeout_s": 0},
        {"heartbeat_timeout_s": 0.1},
        {"on_hang": "stop"},
        {"on_incident": 3},
        {"on_incident": lambda: None},
        {"on_incident": lambda incident, channel: None},
        {"post_mortem": "false"},
        {"post_mortem": 1},
        {"on_non_finite": "ignore"},
        {"checkpoint_every_s": "300"},
        {"capacity_timeout_s": float("nan")},
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        raywatch.WatchConfig(**setting)


@pytest.mark.parametrize("hook", [print, [].append, lambda *all: None, lambda incident, channel="ops": None])
def test_any_function_that_can_take_an_incident_is_accepted(hook):
    assert raywatch.WatchConfig(on_incident=hook).on_incident is hook


@pytest.mark.slow
def test_a_warm_worker_has_imported_what_ray_trains_calls_need():
    code = """
import contextlib, sys, ray.train
from raywatch.ray_train import warmup
from raywatch.ray_train import worker
warmup.import_torch()
before = set(sys.modules)
with contextlib.suppress(RuntimeError):  # There is no run.
    ray.train.get_context()
print(sorted(set(sys.modules) - before))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
