"""NCCL's settings: which of the driver's reach the workers, their defaults, and where NCCL will write."""

import contextlib
import os
import pwd
import re
import socket
from collections.abc import Mapping
from pathlib import Path

_COPIED = re.compile(r"(NCCL|TORCH_NCCL|TORCH_FR)_\w+|TORCH_DISTRIBUTED_DEBUG|TORCH_CPP_LOG_LEVEL")
# These name one machine's identity, devices, files or installation. A head without GPUs has the wrong ones.
_OF_ONE_NODE = re.compile(
    r"NCCL_(HOSTID|COMM_ID|NET|IB_HCA|IB_GID_INDEX|VERSION|HOME|ROOT)"
    r"|\w+_(IFNAME|ADDR|PLUGIN|FILE|PATH|DIR)"
)
_SITE_CONF = "/etc/nccl.conf"
_OWN_LOG = "raywatch-nccl-"


def settings_to_copy(environ: Mapping[str, str]) -> dict[str, str]:
    """The driver's settings that mean the same on every node."""
    return {
        name: value
        for name, value in environ.items()
        if (_COPIED.fullmatch(name) and not _OF_ONE_NODE.fullmatch(name))
        or (name == "NCCL_DEBUG_FILE" and "%h" in value and "%p" in value)
    }


def prepare(folder: str | Path) -> None:
    """Fill in what the user left unset. Call it in the worker, before the process group exists."""
    chosen = _settings()
    if "NCCL_DEBUG" not in chosen:
        os.environ["NCCL_DEBUG"] = "WARN"
    if "NCCL_DEBUG_FILE" not in chosen:
        # NCCL flushes a file after each line, but not stdout, where a kill would lose its last words.
        os.environ["NCCL_DEBUG_FILE"] = os.path.join(os.path.abspath(folder), f"{_OWN_LOG}%p.log")
    if not chosen.keys() & {"TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"}:
        # Ray would set 1, which aborts a collective so that it looks finished and the optimizer steps on half of it.
        value = chosen.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", chosen.get("NCCL_ASYNC_ERROR_HANDLING", "3"))
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = value


def log_path() -> str | None:
    """The file that NCCL will write in this process, or None if it will use stdout or stderr."""
    settings = _settings()
    pattern = settings.get("NCCL_DEBUG_FILE")
    if not pattern or settings.get("NCCL_DEBUG", "").upper() not in ("WARN", "INFO", "ABORT", "TRACE"):
        return None
    values = {"%h": socket.gethostname().partition(".")[0], "%p": str(os.getpid())}
    path = os.path.abspath(re.sub("%[hp]", lambda match: values[match[0]], pattern))
    return None if re.match(r"/dev/(stdout|stderr|null|tty|fd/\d+)$|/proc/", path) else path


def is_own_log(path: str | Path) -> bool:
    """Whether `prepare` chose this file, and not the user."""
    return os.path.basename(path).startswith(_OWN_LOG)


def _settings() -> dict[str, str]:
    """What NCCL will see: the environment, then the user's file, then the site's. The first value wins."""
    settings = dict(os.environ)
    for path in (os.environ.get("NCCL_CONF_FILE") or _user_conf(), _SITE_CONF):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            # NCCL trims nothing, so neither may a prediction of what it does.
            for line in os.fsdecode(file.read(1 << 20)).split("\n"):
                name, equals, value = line.partition("=")
                if equals:
                    settings.setdefault(name, value)
    return settings


def _user_conf() -> str:
    try:
        return os.path.join(pwd.getpwuid(os.getuid()).pw_dir, ".nccl.conf")  # NCCL ignores $HOME.
    except KeyError:
        return os.devnull
