"""The run's journal, in memory. Its events pass the real validation and are folded into the real status."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from raywatch.journal.events import validate
from raywatch.journal.history import History
from raywatch.journal.incident import Incident

if TYPE_CHECKING:
    from testbed.simulator.world import World


class MemoryJournal:
    def __init__(self, world: "World", name: str) -> None:
        self._world, self._history = world, History(name)
        self._state: dict[str, Any] = {}
        self.entries = 0
        self.incidents: dict[int, Incident] = {}
        self.warnings: dict[str, str] = {}
        self.notes: list[str] = []

    @property
    def next_attempt(self) -> int:
        """Also counts the attempts that were never launched, so that a trace has no number twice."""
        return max(self._history.next_attempt, self._world.latest_attempt + 1)

    @property
    def next_incident(self) -> int:
        return self._history.next_incident

    def emit(self, kind: str, /, **fields: Any) -> None:
        if kind == "state" and fields == self._state:
            return
        self._state = fields if kind == "state" else {} if kind == "run_started" else self._state
        self.entries += 1
        try:
            self._history.apply(validate(kind, self._world.time(), fields))
        except Exception as error:  # The real journal would swallow it.
            self._world.loop.fail(error)
        if kind == "warning" and fields["key"] not in self.warnings:
            self.warnings[fields["key"]] = fields["message"]
            self._world.trace(f"warning: {fields['message']}")
        elif kind == "note":
            self.notes.append(fields["message"])
            self._world.trace(f"note: {fields['message']}")

    def incident(self, incident: Incident) -> None:
        before, self.incidents[incident.id] = self.incidents.get(incident.id), incident
        self.entries += 1
        self._history.next_incident = max(self._history.next_incident, incident.id + 1)
        if before is None:
            self._world.trace(f"incident ({incident.cause}, {incident.action}): {incident.summary}")
        self._world.invariants.incident(incident, before)

    def observe(
        self, step: int, epoch: int | None, step_s: float | None, ranks: Sequence[Mapping[str, Any]], spares_ready: int
    ) -> None:
        self._history.seen = {
            "step": step,
            "epoch": epoch,
            "step_s": step_s,
            "ranks": ranks,
            "spares_ready": spares_ready,
        }

    def report(self, step: int, metrics: Mapping[str, Any]) -> None:
        self.entries += 1
        self._world.invariants.charted(step)

    def output(self, attempt: int, rank: int, text: str, nccl: bool = False) -> None:
        """The simulated workers print nothing."""

    def status(self) -> dict[str, Any]:
        return self._history.status(self._world.time())
