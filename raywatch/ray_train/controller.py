"""Ray Train's controller. It keeps its states, callbacks and reports; the supervisor begins and ends attempts."""

# ruff: noqa: E402
from raywatch.ray_train import import_quickly

import_quickly("ray.train.torch")

import asyncio
import contextlib
import logging
from collections.abc import Coroutine, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import ray
from ray.train import Checkpoint, ControllerError, PreemptionInfo, Result, TrainingFailedError
from ray.train.v2._internal.callbacks.preemption_callback import PreemptionCallback
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.controller import state as states
from ray.train.v2._internal.execution.controller.controller import TrainControllerLoopIterationResult
from ray.train.v2._internal.execution.worker_group import WorkerGroupContext, WorkerGroupPollStatus
from ray.train.v2.api.exceptions import HealthCheckError
from tenacity import AsyncRetrying, retry_if_exception_type, wait_chain, wait_none, wait_random_exponential

from raywatch.config import WatchConfig
from raywatch.diagnose.causes import Cause
from raywatch.diagnose.verdict import Remedy, Verdict
from raywatch.diagnose.words import duration
from raywatch.ray_train import callbacks as ray_callbacks
from raywatch.ray_train.barriers import start_barriers
from raywatch.ray_train.checkpoints import ReportedCheckpoints
from raywatch.ray_train.commands import Commands
from raywatch.ray_train.errors import exceptions_by_rank, note_error, training_error, with_message
from raywatch.ray_train.group import SeatedGroup
from raywatch.ray_train.held import HeldReports
from raywatch.ray_train.policies import SeatScaling, VerdictPolicy
from raywatch.ray_train.results import TrackedResults
from raywatch.ray_train.retention import RetainingManager
from raywatch.ray_train.run import WatchedRun
from raywatch.ray_train.shipping import ShippedError
from raywatch.ray_train.worker import Cue, Pause
from raywatch.supervisor.supervisor import NoCapacity
from raywatch.supervisor.timing import Wakeup, in_thread, reply, start_task

T = TypeVar("T")

_POLL_ANSWER_S, _LAST_POLL_S, _BETWEEN_POLLS_S = 0.25, 0.05, 0.01


class _StartFailed(Exception):
    """The start is to be tried again."""


class WatchedController(Commands, TrainController):
    _worker_group: Any
    _return_value: Any

    def __init__(self, config: WatchConfig, actor_name: str, nccl_settings: dict[str, str], **arguments: Any) -> None:
        context = arguments["train_run_context"]
        self._run = run = WatchedRun(context, config, actor_name, nccl_settings)
        self._function = arguments["train_fn_ref"].get()
        storage = context.run_config.storage_context
        self._checkpoints = ReportedCheckpoints(storage, run.announcer, pass_over_nan=config.on_non_finite != "warn")
        self._reports = ray_callbacks.Reports(self._next_tag, self._hear_report)
        self._wakeup = Wakeup()
        self._closing: asyncio.Task | None = None
        self._barriers = start_barriers()
        self._stepped = self._had_finished = False
        self._tracked_checkpoint: str | None = None
        self._held = HeldReports()
        self._finishing: asyncio.Task[str | None] | None = None
        self._unsaved: str | None = None
        """Where the rescued state of a failed or stopped run is, if storage did not take it."""
        arguments.update(
            scaling_policy=SeatScaling(context.scaling_config, config.spares),
            failure_policy=VerdictPolicy(context.run_config.failure_config),
            callbacks=ray_callbacks.adapt(
                arguments["callbacks"], self._reports, self._held, lambda: run.keeper.tracked
            ),
        )
        with self._checkpoints.mended_index():
            super().__init__(**arguments)
        RetainingManager.adopt(self._checkpoint_manager)
        has_reported = self._checkpoint_manager.latest_checkpoint_result is not None
        self._results = TrackedResults(storage, run.keeper.kept, run.announcer, has_reported)
        self._report_handler._report_callbacks.insert(0, self._results)
        for_groups = self._worker_group_callbacks_to_propagate
        for_groups[:] = [callback for callback in for_groups if not isinstance(callback, PreemptionCallback)]

    async def tell(self, attempt: int, rank: int, message: Any) -> None:
        """From a worker. None means that it has something to be polled for."""
        current = self._run.supervisor.attempt
        if current is None or current.number != attempt:
            return
        if message is None:
            self._wakeup.set()
        elif isinstance(message, Pause):
            command = f"raywatch debug {self._run_config.name} --rank {rank}"
            left = duration(message.seconds_left)
            self._run.announcer.say(
                logging.WARNING, f"rank {rank} is paused at {message.where} for up to {left}: {command}"
            )
        else:
            self._run.keeper.receive(rank, message)

    async def abort(self) -> None:
        if not self.get_state().is_terminal():
            await self._close("stopped", "the driver stopped it")
            try:
                await super().abort()
            finally:
                # Ray's exit would wait for `run`, which never returns now, and the run's name would stay taken.
                ray.kill(ray.get_runtime_context().current_actor)

    async def run(self) -> None:
        await super().run()
        await self._close("failed", str(self.get_training_failed_error()))

    async def _step(self) -> TrainControllerLoopIterationResult:
        state = self.get_state()
        if self._closing and not isinstance(state, states.ShuttingDownState):
            await asyncio.Event().wait()  # `abort` is ending the run.
        if isinstance(state, states.SchedulingState):
            return await self._schedule(state)
        if isinstance(state, states.InitializingState | states.RestartingState | states.ReschedulingState):
            if self._worker_group:  # Ray Train's own health checks asked for the restart.
                summary = str(state.training_failed_error).splitlines()[-1]
                await self._recover(self._worker_group, Verdict(Cause.UNKNOWN, Remedy.MOVE, (), summary))
            await self._wait_for_seats()
        return await super()._step()

    async def _wait_for_seats(self) -> None:
        run, scaling = self._run, self._train_run_context.scaling_config
        if not run.started:
            resources = scaling._resources_per_worker_not_none
            SeatedGroup._check_cluster_resources_and_raise_if_insufficient(resources, scaling.min_workers)
            selector = None
            for callback in self._controller_callbacks:
                asked = callback.on_controller_start_worker_group(
                    scaling_config=scaling, num_workers=scaling.max_workers
                )
                selector = asked or selector
            loop = asyncio.get_running_loop()
            run.keeper.on_commit = partial(self._hear_commit, loop)
            await run.start(selector, lambda info: loop.call_soon_threadsafe(self._heed_notice, info))
        waiting = start_task(run.call(run.supervisor.wait_for_seats()))
        while not (await asyncio.wait([waiting], timeout=self._health_check_interval_s))[0]:
            self._scaling_policy.keep_asking()
        try:
            self._scaling_policy.seats = waiting.result()
        except NoCapacity as error:
            raise self._judged(ControllerError(RuntimeError(str(error))), retry=False) from None

    async def _schedule(self, state: states.SchedulingState) -> TrainControllerLoopIterationResult:
        if failure := self._run_controller_hook("before_controller_execute_resize_decision", state.scaling_decision):
            return failure
        backoff = wait_chain(wait_none(), wait_random_exponential(multiplier=0.25, max=10))
        try:
            async for start in AsyncRetrying(retry=retry_if_exception_type(_StartFailed), wait=backoff):
                with start:
                    if start.retry_state.attempt_number > 1:
                        await self._wait_for_seats()
                    await self._start_attempt()
        except HealthCheckError as error:
            return self._execute_health_decision(error.decision)
        return TrainControllerLoopIterationResult(self._get_run_attempt_id(), state, states.RunningState())

    async def _start_attempt(self) -> None:
        run, scaling = self._run, self._train_run_context.scaling_config
        attempt = await run.call(run.supervisor.begin_attempt())
        context = WorkerGroupContext(
            self._get_run_attempt_id(),
            self._train_fn_ref,
            len(attempt.workers),
            scaling._resources_per_worker_not_none,
            scaling.placement_strategy,
        )
        callbacks = self._worker_group_callbacks_to_propagate
        group = SeatedGroup(self._train_run_context, context, callbacks, attempt, self._barriers)
        starting: asyncio.Future[Any] = start_task(self._start_group(group))
        judged: asyncio.Future[Any] = asyncio.wrap_future(attempt.verdict)
        await asyncio.wait([starting, judged], return_when=asyncio.FIRST_COMPLETED)
        if starting.done() and not starting.exception():
            self._worker_group = group
            judged.add_done_callback(lambda _: self._wakeup.set())
            return
        if not starting.done():
            starting.cancel()
        elif isinstance(error := starting.exception(), HealthCheckError):
            await self._recover(group, Verdict(Cause.UNKNOWN, Remedy.MOVE, (), error.decision.reason))
            raise error
        elif error is not None:
            run.post(note_error, attempt, None, error)
        failure, retry = await self._recover(group, await judged)
        raise _StartFailed if retry else self._judged(failure, retry=False)

    async def _start_group(self, group: SeatedGroup) -> None:
        run, attempt = self._run, group.attempt
        resuming = start_task(in_thread(run.keeper.begin_attempt, attempt.ask, len(attempt.workers), attempt.number))
        reported = await in_thread(self._checkpoints.choose, self._checkpoint_manager)
        run.supervisor.saves.available = reported.path is not None
        await run.call(attempt.gather(group.rank_workers, note_error))
        cue = Cue(attempt.number, self._function, attempt.holders, await resuming, reported, self._stepped)
        await in_thread(group.start, cue)
        start_step = run.keeper.start_step if run.keeper.tracked else reported.step
        await run.call(run.supervisor.launched(attempt, start_step))

    async def _poll_workers(self) -> WorkerGroupPollStatus:
        group = self._worker_group
        await self._wakeup.wait(_BETWEEN_POLLS_S if group.more_soon else self._health_check_interval_s)
        if self._closing:
            await asyncio.Event().wait()
        self._held.release_late(group.attempt.step, self._run.keeper.last_write_s)
        if not group.attempt.verdict.done():
            status = await self._poll(group, _POLL_ANSWER_S)
            if status.finished or not group.attempt.verdict.done():
                self._had_finished = group.had_finished
                return status
        # Reports that were made before the fault still count.
        await self._poll(group, _LAST_POLL_S)
        while group.more_soon and group.attempt.verdict.result().remedy is Remedy.END:
            await self._poll(group, _POLL_ANSWER_S)
        raise self._judged(*await self._recover(group, group.attempt.verdict.result()))

    async def _poll(self, group: SeatedGroup, wait_s: float) -> WorkerGroupPollStatus:
        status = await self._collect(group, wait_s)
        for rank, error in group.errors.items():
            self._run.post(note_error, group.attempt, rank, error)
        return status

    async def _collect(self, group: SeatedGroup, wait_s: float) -> WorkerGroupPollStatus:
        if polls := [start_task(reply(reference)) for reference in group.send_polls()]:
            for late in (await asyncio.wait(polls, timeout=wait_s))[1]:
                late.add_done_callback(lambda _: self._wakeup.set())
        return group.poll_status(timeout=0)

    async def _hear_reports_during(self, work: Coroutine[Any, Any, T]) -> tuple[T, BaseException | None]:
        """Runs a rescue, in which a rank that waits in `report` could not finish its step.

        Returns its result, and the error of a callback, which must not cut the rescue short.
        """

        async def listen(group: SeatedGroup) -> None:
            while group is self._worker_group:
                await self._collect(group, _LAST_POLL_S)
                await self._wakeup.wait(_BETWEEN_POLLS_S if group.more_soon else _POLL_ANSWER_S)

        if self._worker_group is None:
            return await self._run.call(work), None
        listening = start_task(listen(self._worker_group))
        try:
            return await self._run.call(work), listening.exception() if listening.done() else None
        finally:
            listening.cancel()

    async def _recover(self, group: SeatedGroup, verdict: Verdict) -> tuple[TrainingFailedError, bool]:
        """End the attempt. Returns the error that stands for the verdict, and whether there will be another."""
        run, attempt = self._run, group.attempt
        started = self._worker_group is group
        for node_id in self._health_manager.evicted_nodes if self._health_manager else ():
            run.post(run.supervisor.retire, node_id)
        errors = dict(group.errors)  # Later ones come from the killing of the workers.
        (verdict, reason), callback_error = await self._hear_reports_during(run.supervisor.recover(verdict))
        self._barriers.end.remote(attempt.number)
        self._stepped |= attempt.under_way_at is not None
        self._checkpoints.unloadable |= {e.unloadable for e in errors.values() if isinstance(e, ShippedError)}
        exceptions = exceptions_by_rank(verdict, errors)
        if started:
            self._worker_group = None
            if verdict.remedy is not Remedy.MOVE:
                group.tell_callbacks(exceptions)
            group.shutdown(polite=False)
        if callback_error and reason is None:
            raise callback_error
        return training_error(attempt, verdict, exceptions, reason, started), reason is None

    def _judged(self, error: TrainingFailedError, retry: bool) -> TrainingFailedError:
        self._failure_policy.expect(error, retry)
        return error

    def _heed_notice(self, info: PreemptionInfo) -> None:
        with contextlib.suppress(ValueError):  # The attempt has ended in the meantime.
            self._relax_collectives_during_preemption(info)
        self._wakeup.set()  # The other ranks may have waited for a report that is no longer required.

    def _next_tag(self) -> Any:
        tags = self._worker_group.tags
        return tags.popleft() if tags else None

    def _hear_report(self, step: int, report: Any) -> None:
        self._run.announcer.journal.report(step, report.metrics)
        self._worker_group.attempt.note_report()
        if report.checkpoint:
            self._checkpoints.record(self._checkpoint_manager, report, step)
            self._run.post(self._run.supervisor.saves.note_checkpoint)

    def _hear_commit(self, loop: asyncio.AbstractEventLoop, path: str, metrics: Mapping[str, Any]) -> None:
        """Blocks the archive's thread."""
        loop.call_soon_threadsafe(self._held.offer, Checkpoint(path, self._run.storage.filesystem), metrics)
        self._results.write_index(path)

    async def _shutdown(self) -> TrainControllerLoopIterationResult:
        unsaved = None
        # The seats go before Ray Train waits for validations, which may need the workers' resources.
        if isinstance(self.get_state().next_state, states.FinishedState):
            self._finishing = start_task(self._finish())
            unsaved = await self._finishing
        elif self._run.started:
            await self._leave_seats(rescue=True)
        if group := self._worker_group:
            self._worker_group = None
            group.shutdown(polite=False)
        outcome = await super()._shutdown()
        if unsaved:
            outcome = replace(outcome, next_state=states.ErroredState(ControllerError(RuntimeError(unsaved))))
        error = getattr(outcome.next_state, "training_failed_error", None)
        await self._close("failed" if error else "finished", str(error or ""))
        return outcome

    async def _finish(self) -> str | None:
        """Every rank has returned. Returns the error's message if their last state is not in storage."""
        run = self._run
        await run.call(run.supervisor.stand_down())
        if not self._had_finished:
            await in_thread(run.keeper.secure_last)
        self._shutdown_worker_group()
        await self._leave_seats(rescue=False)
        if self._had_finished:
            self._reports.last_metrics, self._return_value = run.keeper.finished_result() or (None, None)
            return None
        if unsaved := await in_thread(run.keeper.finish, self._reports.last_metrics, self._return_value):
            run.post(run.supervisor.give_up_saving, unsaved)
        return unsaved

    async def _leave_seats(self, rescue: bool) -> None:
        _, error = await self._hear_reports_during(self._run.supervisor.leave_seats(rescue))
        if error:
            self._run.announcer.warn("last reports", f"the run's last reports may not have been passed on: {error!r}")

    async def _close(self, state: str, message: str) -> None:
        self._closing = self._closing or start_task(self._close_once(state, message))
        await asyncio.shield(self._closing)

    async def _close_once(self, state: str, message: str) -> None:
        run = self._run
        if self._finishing:  # A stop must not cut short the saving of the last state.
            await asyncio.wait([self._finishing])
        if run.started:
            await self._leave_seats(rescue=True)
        try:
            if run.keeper.tracked:
                self._unsaved = await in_thread(run.keeper.close)
                self._tracked_checkpoint = await in_thread(run.keeper.newest_checkpoint)
            if self._tracked_checkpoint:
                await in_thread(self._results.write_index, self._tracked_checkpoint)
        except Exception as error:
            run.announcer.warn("closing", f"the run's newest checkpoint could not be looked up ({error!r})")
        if self._unsaved:
            run.announcer.say(logging.ERROR, self._unsaved)
            message = f"{message}\n{self._unsaved}"
        final = self._tracked_checkpoint if state == "finished" else None
        with contextlib.suppress(ray.exceptions.RayError):  # The trial has gone.
            self._held.release_all(Checkpoint(final, run.storage.filesystem) if final else None)
        await in_thread(self._checkpoints.flush)
        if run.started:
            await run.call(run.supervisor.close(state, message))
        else:
            run.announcer.journal.emit("run_ended", state=state, message=message)
        ray.kill(self._barriers)
        await in_thread(run.announcer.journal.close, 15.0)

    def _build_result(self) -> Result:
        result = self._results.complete(super()._build_result(), self._tracked_checkpoint)
        error = with_message(result.error, self._unsaved) if result.error and self._unsaved else result.error
        metrics = self._reports.last_metrics if result.metrics is None else result.metrics
        return replace(result, metrics=metrics, error=error)
