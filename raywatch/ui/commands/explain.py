"""`raywatch explain`: the root cause in a training log."""

import json
import sys
from collections.abc import Iterator

import click


@click.command()
@click.argument("files", nargs=-1, type=click.Path(dir_okay=False, exists=True, allow_dash=True))
@click.option("--json", "as_json", is_flag=True, help="Print {cause, evidence, advice} as JSON.")
def command(files: tuple[str, ...], as_json: bool) -> None:
    """Find the root cause in a training log.

    FILES are logs of one run, from Ray, torchrun, NCCL, Slurm, Kubernetes or dmesg, and are judged together.
    They may be compressed with gzip, bzip2 or xz. With no file, or with -, standard input is read.
    """
    from raywatch.diagnose.explain import explain_together

    if not files and sys.stdin.isatty():
        raise click.UsageError("Give a log file, or pipe a log in.")
    finding = explain_together(_read(path) for path in files or ("-",))
    cause = str(finding.cause or "none")
    if as_json:
        click.echo(json.dumps({"cause": cause, "evidence": finding.evidence, "advice": finding.advice}))
        return
    click.echo(f"cause:    {click.style(cause, bold=True)}")
    encoding = sys.stdout.encoding or "utf-8"
    for number, line in enumerate(finding.evidence):
        click.echo(("          " if number else "evidence: ") + line.encode(encoding, "replace").decode(encoding))
    click.echo(f"advice:   {finding.advice}")


def _read(path: str) -> Iterator[str]:
    from raywatch.diagnose.matching import printable
    from raywatch.ui.logfiles import UnreadableLogError, read_log

    name = "standard input" if path == "-" else printable(path)
    try:
        with click.open_file(path, "rb") as file:
            yield from read_log(file, name)
    except UnreadableLogError as error:
        raise click.ClickException(str(error)) from error
    except OSError as error:
        raise click.ClickException(f"{name} cannot be read: {error.strerror}.") from error
