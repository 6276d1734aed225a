"""Starts worker actors in seats."""

import math
from typing import Any

import ray
from ray.train.v2._internal.execution.worker_group import WorkerGroup
from ray.train.v2._internal.util import bundle_to_remote_args
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raywatch import _ray
from raywatch.ray_train.worker import Settings, WatchedWorker
from raywatch.supervisor.seats import Seat

_UNITS = 10_000
"""Ray counts resources in these parts."""


class Launcher:
    """The seat reserves all resources. An actor asks only for half of its accelerator, so two get the same one."""

    def __init__(self, settings: Settings, resources: dict[str, float], runtime_env: dict[str, Any]) -> None:
        accelerators = {name: amount for name, amount in resources.items() if name in _ray.accelerator_names()}
        self.shares_seat = all(amount <= 1 for amount in accelerators.values())
        halves = {name: math.floor(amount * _UNITS / 2) / _UNITS for name, amount in accelerators.items()}
        self._settings = settings
        self._actor_class = ray.remote(
            runtime_env=WorkerGroup._get_worker_runtime_env(runtime_env),
            **bundle_to_remote_args(halves if self.shares_seat else accelerators),
        )(WatchedWorker)

    def launch(self, seat: Seat) -> tuple[Any, Any, Any]:
        strategy = PlacementGroupSchedulingStrategy(seat.group, seat.index)
        actor = self._actor_class.options(scheduling_strategy=strategy).remote(self._settings)
        return actor, actor.__ray_ready__.remote(), actor.warm.remote()
