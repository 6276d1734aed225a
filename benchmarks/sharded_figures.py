"""The sharded job's figures, worked out from its samples. One that lacks a sample is None."""

import math
from statistics import mean
from typing import NamedTuple

from benchmarks.figures import Figures, difference, ratio

FAULTS = ("crash", "vanish")
BASELINES = ("save", "async_save")
PERIOD_S = 300
"""From one fault to the next."""


class Loss(NamedTuple):
    """The seconds that one period loses, when a save comes after each `interval_s` of steps."""

    interval_s: float
    downtime_s: float
    redone_s: float
    saving_s: float
    other_s: float = 0.0

    @property
    def total_s(self) -> float:
        return sum(self[1:])


def loss_at(interval_s: float, downtime_s: float, cost_s: float, background_s: float) -> Loss:
    """A fault goes back by half an interval, and by the time that a save takes to be safe."""
    running_s = max(0.0, PERIOD_S - downtime_s)
    return Loss(interval_s, downtime_s, interval_s / 2 + background_s, running_s * cost_s / (interval_s + cost_s))


def least_loss(step_s: float, downtime_s: float, cost_s: float, background_s: float) -> Loss:
    """At the best whole number of steps. A save cannot begin before the last one is written."""
    counts = range(max(1, math.ceil(background_s / step_s)), math.ceil((PERIOD_S + background_s) / step_s) + 1)
    losses = (loss_at(count * step_s, downtime_s, cost_s, background_s) for count in counts)
    return min(losses, key=lambda loss: loss.total_s)


class ShardedFigures(Figures):
    name = "sharded"

    @property
    def plain_step_s(self) -> float | None:
        return self.value("ray-train", "healthy", "step_s")

    def healthy(self, name: str) -> float | None:
        return self.value("raywatch", "healthy", name)

    def save(self, how: str, name: str) -> float | None:
        return self.value("ray-train" if how in BASELINES else "raywatch", "save", name, how=how)

    def downtime_s(self, part: str, fault: str) -> float | None:
        """The mean, less what its steps take in a healthy run: the redone ones, and the new one that ends it."""
        step_s, samples = self.value(part, "healthy", "step_s"), self.samples(part, "fault", fault=fault)
        if step_s is None or not samples:
            return None
        if any(each["outcome"] != "recovered" for each in samples):
            return math.inf
        return mean(each["downtime_s"] - (each["steps_redone"] + 1) * step_s for each in samples)

    def snapshot_steps(self) -> float | None:
        return ratio(self.healthy("steps"), self.healthy("snapshots"))

    def snapshot_cost_s(self) -> float | None:
        """Its pause, and what its mirror takes from the following steps."""
        slower_s = difference(self.healthy("step_s"), self.healthy("quiet_step_s") or self.plain_step_s)
        return None if slower_s is None else max(self.healthy("pause_s"), self.snapshot_steps() * slower_s)

    def checkpoint_share(self) -> float | None:
        return ratio(self.save("checkpoint", "cost_s"), self.healthy("checkpoint_every_s"))

    def healthy_slowdown(self) -> float | None:
        """With snapshots, mirrors and checkpoints."""
        slower, share = ratio(self.healthy("step_s"), self.plain_step_s), self.checkpoint_share()
        return None if slower is None or share is None else slower * (1 + share) - 1

    def baseline_loss(self, how: str) -> Loss | None:
        needed = self.plain_step_s, self._mean_downtime_s("ray-train"), self.save(how, "cost_s")
        return None if None in needed else least_loss(*needed, self.save(how, "background_s"))

    def raywatch_loss(self) -> Loss | None:
        plain_s, downtime_s = self.plain_step_s, self._mean_downtime_s("raywatch")
        cost_s, share = self.snapshot_cost_s(), self.checkpoint_share()
        if None in (plain_s, downtime_s, cost_s, share):
            return None
        quiet_s, running_s = self.healthy("quiet_step_s") or plain_s, max(0.0, PERIOD_S - downtime_s)
        # Only a vanished node, which is half of the faults, needs the mirror.
        loss = loss_at(self.snapshot_steps() * quiet_s, downtime_s, cost_s, self.healthy("mirror_s") / 2)
        other_s = running_s * max(0.0, 1 - plain_s / quiet_s)
        return loss._replace(saving_s=loss.saving_s + running_s * share, other_s=other_s)

    def speeds(self) -> dict[str, float | None]:
        """For one node with one rank, while the other does the same."""
        size = self.value("ray-train", "copy", "shard_bytes")
        seconds = {
            "copy": self.value("ray-train", "copy", "copy_s"),
            "snapshot": self.healthy("pause_s"),
            "transfer": self.healthy("mirror_s"),
            "write": self.save("checkpoint", "write_s"),
            "dcp_write": self.save("save", "pause_s"),
            "async_pause": self.save("async_save", "pause_s"),
            "read": self.value("ray-train", "read", "read_s"),
        }
        held = (self.value("raywatch", "memory", name) for name in ("buffer_bytes", "shard_bytes"))
        speeds = {f"{name}_bytes_per_s": ratio(size, each) for name, each in seconds.items()}
        return {**speeds, "store_share": ratio(*held)}

    def _mean_downtime_s(self, part: str) -> float | None:
        each = [self.downtime_s(part, fault) for fault in FAULTS]
        return None if None in each else mean(each)
