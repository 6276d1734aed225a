"""`raywatch notices`"""

import contextlib
import logging
import os
import re
import signal

import click

logger = logging.getLogger(__name__)


@click.command("notices")
@click.argument("cloud", type=click.Choice(["gce", "aws", "azure"]))
@click.option("--address", metavar="HOST:PORT", help="The Ray head. By default, the cluster that this machine is in.")
@click.option(
    "--notice-s",
    type=click.IntRange(0, 3600),
    help="gce only: seconds from the notice to the end. Give 120 for a VM with the 120 s notice.  [default: 30]",
)
@click.option("--metadata-host", metavar="HOST[:PORT]", help="The metadata server. For gce, also GCE_METADATA_HOST.")
def command(cloud: str, address: str | None, notice_s: int | None, metadata_host: str | None) -> None:
    """Turn this spot VM's preemption notice into a drain of its Ray node.

    SIGTERM and SIGHUP end the watcher. They count as a notice only if systemd says that the machine is shutting down.
    """
    from raywatch.cloud import aws, azure, gce, metadata, presence
    from raywatch.cloud.notice import NoticeSource
    from raywatch.cloud.watcher import Watcher

    if notice_s is not None and cloud != "gce":
        raise click.UsageError(f"--notice-s is for gce only: a notice from {cloud} carries its own time")
    host = metadata_host or (cloud == "gce" and os.environ.get(gce.HOST_VARIABLE)) or metadata.LINK_LOCAL_HOST
    if not re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?", host):
        raise click.UsageError(f"the metadata host must be HOST or HOST:PORT, with no scheme, not {host!r}")

    sources: list[NoticeSource]
    if cloud == "gce":
        sources = gce.sources(host, 30 if notice_s is None else notice_s)
    else:
        sources = [aws.SpotInterruption(host) if cloud == "aws" else azure.ScheduledEvents(host)]

    logging.basicConfig(level=logging.INFO, format="%(asctime)s raywatch notices: %(message)s")
    try:
        if not presence.claim():
            logger.info("a watcher already runs on this machine")
            return
    except OSError as error:
        logger.warning("cannot take the watcher's lock, so runs may warn that there is no watcher: %s", error)

    # Ray is slow to load: after the lock, which a sentinel may look for any moment, but well before any notice.
    from raywatch._ray import drain_own_node

    watcher = Watcher(sources, lambda deadline, reason: drain_own_node(address, deadline, reason))
    signal.signal(signal.SIGTERM, lambda *_: watcher.stop())
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, the watch outlives the terminal
        signal.signal(signal.SIGHUP, lambda *_: watcher.stop())
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it ignored
    logger.info("watching %s for %s notices", host, cloud)
    with contextlib.suppress(KeyboardInterrupt):
        if not watcher.run():
            raise SystemExit(1)
    logger.info("stopped watching")
