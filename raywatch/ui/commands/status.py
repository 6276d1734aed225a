"""`raywatch status`."""

import json
import time
from contextlib import nullcontext, suppress
from typing import Any

import click


@click.command("status")
@click.argument("run", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON: an object for one run, a list for all.")
@click.option("--watch", is_flag=True, help="Keep updating until the run ends, or until Ctrl-C.")
def command(run: str | None, as_json: bool, watch: bool) -> None:
    """List this machine's runs, or show one.

    RUN is the name of a run that was started on this machine, or any run's directory or URI.
    """
    from rich.console import Console
    from rich.live import Live

    from raywatch.journal.events import ENDED
    from raywatch.journal.reader import RunNotFound, find_run, list_runs
    from raywatch.ui.status_text import run_details, run_list

    def read_all() -> list[dict[str, Any]]:
        statuses = []
        for known in list_runs():
            with suppress(RunNotFound):
                statuses.append(known.status())
        return statuses

    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 240  # So that grep finds a message on one line.
    render: Any = run_list if run is None else run_details

    def show(status: Any) -> None:
        if as_json:
            click.echo(json.dumps(status, indent=None if watch else 2))
            return
        with console.capture() as captured:
            console.print(render(status))
        click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()), color=console.is_terminal)

    try:
        read: Any = read_all if run is None else find_run(run).status
        status = read()
        live = Live(console=console, auto_refresh=False, transient=True)
        redraw = watch and console.is_terminal and not as_json
        with suppress(KeyboardInterrupt), live if redraw else nullcontext():
            while watch and (run is None or status["state"] not in ENDED):
                if redraw:
                    live.update(render(status), refresh=True)
                else:
                    show(status)
                time.sleep(1)
                status = read()
    except RunNotFound as error:
        raise click.ClickException(str(error)) from None
    show(status)
