"""A private Ray on loopback, which asks no cloud what it is and reports to nobody."""

import contextlib
import logging
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def private_ray(cpus: int) -> Iterator[Path]:
    """Yields a scratch folder. Ray must not have been imported yet, for it reads these settings then."""
    # Under /tmp, since the paths of Ray's sockets must stay short.
    with tempfile.TemporaryDirectory(prefix="raywatch-", dir="/tmp", ignore_cleanup_errors=True) as scratch:
        # With this file in its home, a Ray head does not probe the clouds' metadata addresses.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}\n")
        registry = os.environ.get("RAYWATCH_HOME") or str(Path.home() / ".raywatch")
        os.environ.setdefault("PYTHONUSERBASE", str(Path.home() / ".local"))
        os.environ.update(
            HOME=scratch,
            RAYWATCH_HOME=registry,
            RAY_TMPDIR=scratch,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL="",
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(32),
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Otherwise Ray trades loopback for the machine's own address.
            GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        )
        import ray

        ray.init(
            address="local",
            num_cpus=cpus,
            num_gpus=0,
            object_store_memory=200 * 2**20,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _node_ip_address="127.0.0.1",
        )
        try:
            yield Path(scratch)
        finally:
            ray.shutdown()
