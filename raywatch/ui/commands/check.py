"""`raywatch check`."""

import json
import sys
import time

import click


@click.command("check")
@click.option(
    "--workers",
    type=click.IntRange(min=1),
    help="Workers of the trial run.  [default: one for each free GPU or node, or 2 if there is none yet]",
)
@click.option("--gpu", is_flag=True, help="Give each worker a GPU, and check NVML, CUDA and NCCL.")
@click.option(
    "--storage",
    metavar="PATH|URI",
    envvar="RAYWATCH_STORAGE",
    default="~/ray_results",
    help="Your runs' storage_path.  [default: $RAYWATCH_STORAGE, or else ~/ray_results]",
)
@click.option("--json", "as_json", is_flag=True, help="Print {passed, seconds, checks} as JSON.")
def command(workers: int | None, gpu: bool, storage: str, as_json: bool) -> None:
    """Try this Ray cluster for a minute, before a long run.

    It probes every node, and takes a small run through a crash, a freeze and a preemption notice. It exits with 1 if
    anything fails, and leaves nothing behind. Run it on the head, or through `ray exec`.
    """
    from raywatch.ui.check.report import Report
    from raywatch.ui.check.trial import run_trial

    if not storage.strip():
        raise click.BadParameter("it is empty", param_hint="--storage")
    report, began, stderr = Report(), time.monotonic(), sys.stderr
    run_trial(workers, gpu, storage, report, lambda text: click.echo(text, file=stderr))
    seconds = round(time.monotonic() - began, 1)
    click.echo(json.dumps(report.to_dict(seconds), indent=2) if as_json else report.table(seconds))
    sys.exit(130 if report.interrupted else 0 if report.passed else 1)
