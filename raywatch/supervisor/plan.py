"""What a run asks for."""

from dataclasses import dataclass

from raywatch.config import WatchConfig
from raywatch.diagnose.retries import Allowance
from raywatch.supervisor.selectors import Selector


@dataclass(frozen=True)
class Demand:
    resources: dict[str, float]
    strategy: str
    least: int
    selectors: tuple[Selector, ...]
    """One for each worker of the run at its largest."""
    spares: int


@dataclass(frozen=True)
class Plan:
    name: str
    config: WatchConfig
    demand: Demand
    allowance: Allowance
    resize_interval_s: float
    grace_s: float
