"""`raywatch logs`."""

import click


@click.command("logs")
@click.argument("run")
@click.option("--rank", type=click.IntRange(min=0), help="Only this rank.")
@click.option("--attempt", type=click.IntRange(min=0), help="Only this attempt.")
@click.option("--nccl", is_flag=True, help="Only NCCL's lines.")
def command(run: str, rank: int | None, attempt: int | None, nccl: bool) -> None:
    """Print each rank's output, which is kept when its node is gone.

    RUN is the name of a run that was started on this machine, or any run's directory or URI.
    """
    from raywatch.journal.reader import RunNotFound, find_run
    from raywatch.ui.printable import printable

    printed = False
    try:
        for output in find_run(run).output(rank, attempt):
            text = output.text
            if nccl and not output.nccl:
                # Where NCCL could not open its file, it writes to the rank's stdout.
                text = "".join(
                    f"{line}\n" for line in text.split("\n") if " NCCL WARN " in line or " NCCL INFO " in line
                )
            if text:
                source = ", NCCL" if output.nccl else ""
                click.secho(f"==> attempt {output.attempt}, rank {output.rank}{source} <==", bold=True)
                click.echo(printable(text), nl=False)
                printed = True
    except RunNotFound as error:
        raise click.ClickException(str(error)) from None
    if not printed:
        which = "".join(f" of {name} {n}" for name, n in (("rank", rank), ("attempt", attempt)) if n is not None)
        hint = " NCCL prints only warnings unless NCCL_DEBUG=INFO is set." if nccl else ""
        click.echo(f"No {'NCCL ' if nccl else ''}output{which} has been kept for {run}.{hint}", err=True)
