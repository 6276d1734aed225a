"""raywatch keeps PyTorch training on Ray Train alive on machines that vanish."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raywatch.checkpoint.reading.state_dicts import load
    from raywatch.config import WatchConfig
    from raywatch.diagnose.causes import Cause
    from raywatch.journal.incident import Incident
    from raywatch.node.progress import phase
    from raywatch.trainer import FaultTolerantTrainer
    from raywatch.worker.track import TrackedState, track

__all__ = ["Cause", "FaultTolerantTrainer", "Incident", "TrackedState", "WatchConfig", "load", "phase", "track"]

# Lazy, so that the sentinel and the command line start without importing torch.
_HOMES = {
    "Cause": "raywatch.diagnose.causes",
    "FaultTolerantTrainer": "raywatch.trainer",
    "Incident": "raywatch.journal.incident",
    "TrackedState": "raywatch.worker.track",
    "WatchConfig": "raywatch.config",
    "load": "raywatch.checkpoint.reading.state_dicts",
    "phase": "raywatch.node.progress",
    "track": "raywatch.worker.track",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raywatch' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
