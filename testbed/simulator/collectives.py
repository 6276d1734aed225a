"""An attempt's process group. A collective ends once every rank has entered it and can reach the others."""

from typing import TYPE_CHECKING

from raywatch.diagnose.evidence import Collective
from raywatch.messages.errors import Raised
from testbed.simulator.worker import Script

if TYPE_CHECKING:
    from testbed.simulator.rank import Rank
    from testbed.simulator.world import World

_PEER_LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"
_RAISES_AFTER_S = 0.02


class Collectives:
    def __init__(self, world: "World", ranks: list["Rank"]) -> None:
        self._world, self._ranks = world, ranks
        self._inside: dict[Rank, tuple[str, float]] = {}
        self._finished = 0
        self._finished_at = 0.0
        self._dead: list[Rank] = []

    def enter(self, rank: "Rank", name: str) -> Script:
        self._inside[rank], before = (name, self._world.time()), self._finished
        rank.worker.place = name
        self.try_to_finish()
        if self._dead:
            self._raise_soon(rank)
        while self._finished == before:
            yield None

    def try_to_finish(self) -> None:
        if len(self._inside) < len(self._ranks) or self._dead:
            return
        machines = dict.fromkeys(rank.worker.machine for rank in self._ranks)
        parted = (not each.connected or any(other in machines for other in each.cut_from) for each in machines)
        if (len(machines) > 1 and any(parted)) or any(rank.worker.frozen for rank in self._ranks):
            return
        self._world.invariants.ranks_met([rank.weights for rank in self._ranks])
        self._finished, self._finished_at = self._finished + 1, self._world.time()
        self._inside.clear()
        for rank in self._ranks:
            rank.worker.wake()

    def lose(self, dead: "Rank") -> None:
        self._dead.append(dead)
        for rank in self._inside if len(self._dead) == 1 else ():
            self._raise_soon(rank)

    def recorded(self, rank: "Rank") -> tuple[Collective, ...]:
        """As torch's flight recorder would have them."""
        name, at = self._inside.get(rank, ("", 0.0))
        last = [Collective("default:0", self._finished, "all_reduce", (), self._finished_at, True)]
        pending = [Collective("default:0", self._finished + 1, name, (), at, False)] if name == "all_reduce" else []
        return (*last, *pending) if self._finished else tuple(pending)

    def _raise_soon(self, rank: "Rank") -> None:
        def raise_if_told() -> None:
            # Only a kernel that still runs closes the dead process's sockets.
            told = any(rank.worker.machine.reaches(dead.worker.machine) for dead in self._dead)
            if told and self._inside.get(rank, ("",))[0] == "all_reduce":
                del self._inside[rank]
                rank.worker.fail(Raised(_PEER_LOST, _PEER_LOST))

        if self._world.scenario.job.peers_raise:
            rank.worker.later(_RAISES_AFTER_S, raise_if_told)
