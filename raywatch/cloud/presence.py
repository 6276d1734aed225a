"""Whether this machine has the notice watcher that it needs. The watcher shows itself by holding a file lock."""

import fcntl
import logging
import os
import time
from pathlib import Path

from raywatch.cloud import gce
from raywatch.cloud.metadata import LINK_LOCAL_HOST, MetadataError

logger = logging.getLogger(__name__)

_PRODUCT_NAME = Path("/sys/class/dmi/id/product_name")


def missing_watcher() -> str | None:
    """The warning for a spot VM on which no watcher runs. Nothing is sent unless this is evidently a GCE VM."""
    try:
        host = os.environ.get(gce.HOST_VARIABLE) or (LINK_LOCAL_HOST if _is_gce_vm() else None)
        if host is None or _watcher_runs() or not gce.is_spot(host):
            return None
    except (OSError, MetadataError) as error:
        logger.debug("cannot tell whether this machine needs a notice watcher: %s", error)
        return None
    return (
        "this spot VM has no notice watcher, so its preemption will come without warning: "
        "run `raywatch notices gce` on each spot VM, as cluster.yaml does"
    )


def claim() -> bool:
    """Become this machine's watcher until the process ends. False if there already is one."""
    path = _lock_path()
    if not path.parent.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.parent.chmod(0o777)  # as Ray would have made it, since Ray may run as another user
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644)
    for _ in range(10):  # `missing_watcher` holds the lock for an instant when it looks
        if _try_lock(descriptor, fcntl.LOCK_EX):
            return True
        time.sleep(0.1)
    os.close(descriptor)
    return False


def _watcher_runs() -> bool:
    try:
        with _lock_path().open() as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _lock_path() -> Path:
    return Path(os.environ.get("RAY_TMPDIR") or "/tmp", "ray", "raywatch-notices.lock")


def _is_gce_vm() -> bool:
    return _PRODUCT_NAME.exists() and _PRODUCT_NAME.read_bytes().strip() == b"Google Compute Engine"
