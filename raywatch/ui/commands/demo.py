"""`raywatch demo`."""

import sys

import click


@click.command("demo")
def command() -> None:
    """Train a small real model on a private local Ray, break it, and show the recovery. It needs no network."""
    from rich.console import Console

    from raywatch.ui.demo.local import private_ray

    console = Console(file=sys.stdout, highlight=False)
    console.print("Starting a local Ray. Two workers will train a small transformer on Python's documentation.")
    with private_ray(cpus=2) as scratch:
        from raywatch.ui.demo.show import show

        if not show(console, scratch):
            raise click.ClickException("The weights differ. That is a bug in raywatch.")
