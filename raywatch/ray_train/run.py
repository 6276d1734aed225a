"""Sets up raywatch's side of a run from Ray Train's configuration, and bridges the two event loops."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import ray
from ray.train import PreemptionInfo

from raywatch import files
from raywatch.checkpoint.reach import leave_marker
from raywatch.checkpoint.scores import Score
from raywatch.checkpoint.storage import Storage
from raywatch.config import WatchConfig
from raywatch.diagnose.retries import Allowance
from raywatch.ray_train.launcher import Launcher
from raywatch.ray_train.worker import Settings
from raywatch.supervisor.announcer import Announcer
from raywatch.supervisor.attempt import Attempt
from raywatch.supervisor.moves import Notice
from raywatch.supervisor.seats import Demand
from raywatch.supervisor.snapshots.keeper import Keeper
from raywatch.supervisor.supervisor import Plan, Supervisor

T = TypeVar("T")

_TRACKED_CHECKPOINTS = 3


class WatchedRun:
    def __init__(self, context: Any, config: WatchConfig, actor_name: str, nccl_settings: dict[str, str]) -> None:
        self._context, self._config, self._nccl_settings = context, config, nccl_settings
        run_config, scaling = context.run_config, context.scaling_config
        filesystem, path = run_config.storage_context.storage_filesystem, run_config.storage_context.experiment_fs_path
        self.announcer = Announcer(filesystem, path, run_config.name)
        self.announcer.journal.emit(
            "run_started",
            min_workers=scaling.min_workers,
            max_workers=scaling.max_workers,
            spares=config.spares,
            ray_address=ray.get_runtime_context().gcs_address,
            controller=actor_name,
        )
        keeping = run_config.checkpoint_config
        attribute, keep = keeping.checkpoint_score_attribute, keeping.num_to_keep or _TRACKED_CHECKPOINTS
        score = Score(attribute, keeping.checkpoint_score_order) if attribute else None
        self.storage = Storage(files.with_short_retries(filesystem), path, keep, config.checkpoint_every_s, score)
        self.keeper = Keeper(self.storage, context.train_loop_config, self.announcer.emit)
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(self._on_loop_error)
        threading.Thread(target=self._loop.run_forever, name="raywatch-supervisor", daemon=True).start()
        self.supervisor: Supervisor

    async def start(self, selector: dict[str, str] | None, on_notice: Callable[[PreemptionInfo], object]) -> None:
        """`selector` comes from a callback, and replaces those of the `ScalingConfig`."""
        context, config = self._context, self._config
        scaling, failures = context.scaling_config, context.run_config.failure_config
        resources = scaling._resources_per_worker_not_none
        selectors = None if selector else scaling._label_selector_per_worker(scaling.max_workers)
        demand = Demand(
            resources,
            scaling.placement_strategy,
            least=max(scaling.min_workers, 1),
            selectors=tuple(
                tuple(sorted(each.items())) for each in selectors or [selector or {}] * scaling.max_workers
            ),
            spares=config.spares,
        )
        allowance = Allowance(
            failures.max_failures, failures.max_preemption_failures, failures.controller_failure_limit
        )
        plan = Plan(
            context.run_id,
            context.run_config.name,
            config,
            demand,
            allowance,
            scaling.elastic_resize_monitor_interval_s,
            failures.preemption_grace_s,
        )
        # A pause must end before the peers' collective times out.
        pause_limit_s = 0.8 * context.backend_config.timeout_s
        marker = self._leave_marker()
        settings = Settings(
            context.run_id,
            resources.get("CPU", 0),
            self.storage,
            marker,
            pause_limit_s,
            config.post_mortem,
            config.on_non_finite,
        )
        runtime_env = dict(context.run_config.worker_runtime_env)
        runtime_env["env_vars"] = {**self._nccl_settings, **runtime_env.get("env_vars", {})}

        def pass_on(attempt: Attempt, notice: Notice) -> None:
            deadline_ms = int(min(deadline for deadline, _ in notice.values()) * 1000)
            info = PreemptionInfo(deadline_ms, {node: ranks for node, (_, ranks) in notice.items()})
            for worker in attempt.workers:
                worker.actor.mark_preempt.remote(info)
            on_notice(info)

        async def create() -> Supervisor:
            return Supervisor(plan, Launcher(settings, resources, runtime_env), self.announcer, self.keeper, pass_on)

        self.supervisor = await self.call(create())

    @property
    def started(self) -> bool:
        return hasattr(self, "supervisor")

    async def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run in the supervisor's loop, and wait in Ray Train's."""
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, self._loop))

    def post(self, function: Callable[..., object], *arguments: Any) -> None:
        """Run in the supervisor's loop, and have it look at the run again."""
        self._loop.call_soon_threadsafe(function, *arguments)
        self._loop.call_soon_threadsafe(self.supervisor.wakeup.set)

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        self.announcer.warn_of_error(context.get("exception") or RuntimeError(context["message"]))

    def _leave_marker(self) -> str | None:
        try:
            return leave_marker(self.storage.filesystem, self.storage.path)
        except OSError as error:
            self.announcer.warn("marker", f"the nodes' access to {self.storage.path} cannot be checked ({error})")
            return None
