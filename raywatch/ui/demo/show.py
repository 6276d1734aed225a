"""Runs the demo: once with two faults, and once without, to compare."""

import contextlib
import io
import logging
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ray.train import RunConfig, ScalingConfig
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

import raywatch
from raywatch.journal.reader import RunNotFound, find_run
from raywatch.ui.demo import model

_STEPS = model.EPOCHS * model.STEPS_PER_EPOCH


def show(console: Console, scratch: Path) -> bool:
    """Returns whether the broken run ended on the weights of the unbroken one."""
    # Ray has its own long words for a killed worker.
    with _messages_on(console), contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        console.print(f"\n[bold]A run with two faults:[/] a kill at step {model.KILL_AT_STEP}, and later a deadlock.")
        weights, status, losses = _train(console, scratch, "demo", faults=True)
        console.print("\n[bold]The same run with no fault.[/]")
        reference, _, _ = _train(console, scratch, "demo-no-fault", faults=False)

    totals, same = status["totals"], weights == reference
    console.print("\n[bold]Summary[/]")
    console.print(f"  loss          {losses[0]:.2f} -> {losses[-1]:.2f} in {status['step']} steps")
    for incident in status["incidents"]:
        console.print(f"  incident      {incident['cause']} at step {incident['step']}, {incident['downtime_s']:.1f} s")
    console.print(f"  steps redone  {totals['steps_redone']}")
    verdict = "[green]the same as with no fault[/]" if same else f"[red]not the {reference} of the run with no fault[/]"
    console.print(f"  weights       {weights}, {verdict}")
    return same


def _train(console: Console, scratch: Path, name: str, faults: bool) -> tuple[str, dict[str, Any], list[float]]:
    trainer = raywatch.FaultTolerantTrainer(
        model.train,
        train_loop_config={"folder": str(scratch) if faults else None},
        scaling_config=ScalingConfig(num_workers=model.WORKERS),
        run_config=RunConfig(name=name, storage_path=str(scratch / "runs")),
    )
    over, losses, path = threading.Event(), list[float](), str(scratch / "runs" / name)
    columns = TextColumn("{task.description:<10}"), BarColumn(), MofNCompleteColumn(), TextColumn("{task.fields[loss]}")
    with Progress(*columns, console=console, refresh_per_second=4, redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task("starting", total=_STEPS, loss="")

        def follow() -> None:
            to_kill, last, victim = faults, False, scratch / "victim"
            while not last:
                last = over.wait(0.1)
                with contextlib.suppress(RunNotFound):
                    status = find_run(path).status()
                    if "loss" in status["metrics"]:
                        losses.append(status["metrics"]["loss"])
                    loss = f"loss {losses[-1]:.2f}" if losses else ""
                    bar.update(task, description=status["state"], completed=status["step"], loss=loss)
                if to_kill and victim.exists() and (pid := victim.read_text()).endswith("\n"):
                    to_kill = False
                    console.print(f"[red]kill -9 {int(pid)}[/]  (rank 1)")
                    os.kill(int(pid), signal.SIGKILL)

        follower = threading.Thread(target=follow, daemon=True)
        follower.start()
        try:
            weights = trainer.fit().return_value
        finally:
            over.set()
            follower.join()
    return weights, find_run(path).status(), losses


@contextlib.contextmanager
def _messages_on(console: Console) -> Iterator[None]:
    class AboveTheBar(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            console.print(record.getMessage(), style="yellow", markup=False, soft_wrap=True)

    logger, handler = logging.getLogger("raywatch"), AboveTheBar()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
