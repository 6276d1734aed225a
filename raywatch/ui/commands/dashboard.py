"""`raywatch dashboard`."""

import socket

import click


@click.command("dashboard")
@click.argument("runs", nargs=-1, metavar="[RUN]...")
@click.option("--port", type=click.IntRange(0, 65535), default=8266, show_default=True, help="0 picks a free one.")
def command(runs: tuple[str, ...], port: int) -> None:
    """Serve the panel, on this machine's loopback address.

    It shows every run that was started on this machine, or else the RUNs given: names, directories or URIs.
    """
    from aiohttp import web

    from raywatch.journal.reader import RunNotFound, find_run
    from raywatch.ui.dashboard.server import PREFIX, make_app

    try:
        app = make_app([find_run(run) for run in runs])
    except RunNotFound as error:
        raise click.ClickException(str(error)) from None
    try:
        listener = socket.create_server(("127.0.0.1", port), backlog=1024)
    except OSError as error:
        raise click.ClickException(f"Cannot listen on port {port}: {error.strerror}. Try another --port.") from None
    click.echo(f"The panel is at http://127.0.0.1:{listener.getsockname()[1]}{PREFIX}/")
    web.run_app(app, sock=listener, print=None, access_log=None, shutdown_timeout=1)
