"""raywatch keeps PyTorch training on Ray Train alive on machines that vanish."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raywatch.config import WatchConfig
    from raywatch.diagnose.causes import Cause
    from raywatch.record.incident import Incident
    from raywatch.state.track import TrackedState, track
    from raywatch.trainer import FaultTolerantTrainer
    from raywatch.watch.progress import phase

__all__ = ["Cause", "FaultTolerantTrainer", "Incident", "TrackedState", "WatchConfig", "phase", "track"]

# Lazy, so that the sentinel and the command line start without importing torch.
_HOMES = {
    "Cause": "raywatch.diagnose.causes",
    "FaultTolerantTrainer": "raywatch.trainer",
    "Incident": "raywatch.record.incident",
    "TrackedState": "raywatch.state.track",
    "WatchConfig": "raywatch.config",
    "phase": "raywatch.watch.progress",
    "track": "raywatch.state.track",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raywatch' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
