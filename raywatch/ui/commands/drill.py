"""`raywatch drill`."""

import click


@click.command("drill")
@click.argument("run")
@click.argument("kind", type=click.Choice(["crash", "freeze", "notice"]))
@click.option("--rank", type=click.IntRange(min=0), default=0, show_default=True, help="The rank that gets the fault.")
def command(run: str, kind: str, rank: int) -> None:
    """Hold a fire drill on a live run.

    crash kills the rank's process and freeze stops it. notice gives its node a 30 s preemption notice that only this
    run hears, so the node stays.
    """
    from raywatch.ui.live import call, controller_of

    with controller_of(run) as controller:
        click.echo(f"{call(controller.drill, kind, rank)}. `raywatch status` shows the recovery.")
