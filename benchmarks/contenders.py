"""Who is measured, and with which settings."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import Any

from benchmarks.peers import TorchftRun, TorchrunRun, install_torchft
from benchmarks.runs import RayRun, Run, fill
from testbed import Cluster

FAULTS = ("crash", "vanish", "freeze", "deadlock", "notice", "double")
NODES_LOST = {"vanish": 1, "notice": 1, "double": 2}


@dataclass(frozen=True)
class Contender:
    title: str
    start: Callable[[Cluster, int], Run]
    """The number multiplies the peers' short timeouts, for trying the benchmark out on a busy machine."""
    guesses_s: dict[str, float]
    """The faults that it takes, each with a rough downtime. These serve only for `--estimate`."""
    cap_s: float = 60
    """After this long it is recorded as still stuck."""
    redoes_work: bool = True
    """It goes back to a checkpoint, so it matters at which step a fault comes."""
    uses_ray: bool = True
    spareless: bool = False
    """Ray gives a run its lost seat back, which would be a spare at the next fault. So each loss needs a new run."""

    def can_go_on_after(self, fault: str) -> bool:
        return not (self.spareless and fault in NODES_LOST)

    @contextlib.contextmanager
    def running(self, slack: int = 1) -> Iterator[Run]:
        """On a cluster of its own, with one node free."""
        with Cluster(nodes=0, start_ray=self.uses_ray) as cluster:
            fill(cluster, 3)
            yield self.start(cluster, slack)


def _guess(*seconds: float) -> dict[str, float]:
    return dict(zip(FAULTS, seconds, strict=True))


def _tracked(**watch: Any) -> Callable[[Cluster, int], Run]:
    return lambda cluster, _: RayRun(cluster, "tracked", {"checkpoint_every_s": 10, **watch})


def _drop_in(**watch: Any) -> Callable[[Cluster, int], Run]:
    return lambda cluster, _: RayRun(cluster, "untracked", watch)


def tuned_ray(slack: int) -> dict[str, Any]:
    """The arguments of a `RayRun`."""
    env = {
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
        "RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S": str(5 * slack),
        "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "0.5",
        "TORCH_PROCESS_GROUP_SHUTDOWN_TIMEOUT_S": str(slack),
    }
    return {"env": env, "torch": {"timeout_s": 15 * slack}}


CONTENDERS = {
    "raywatch": Contender(
        "raywatch, tracked, one spare", _tracked(spares=1), _guess(1, 3, 3, 12, 1, 10), redoes_work=False
    ),
    "raywatch-1s": Contender(
        "raywatch, tracked, one spare, hang_timeout_s=1",
        _tracked(spares=1, hang_timeout_s=1),
        {"deadlock": 3},
        redoes_work=False,
    ),
    "raywatch-no-spare": Contender(
        "raywatch, tracked, no spare", _tracked(), _guess(1, 10, 3, 12, 1, 20), redoes_work=False, spareless=True
    ),
    "drop-in": Contender("raywatch, drop-in, one spare", _drop_in(spares=1), _guess(6, 10, 10, 127, 2, 20), cap_s=150),
    "drop-in-no-spare": Contender(
        "raywatch, drop-in, no spare", _drop_in(), _guess(6, 15, 10, 127, 2, 25), cap_s=150, spareless=True
    ),
    "ray-tuned": Contender(
        "Ray Train, tuned",
        lambda cluster, slack: RayRun(cluster, "untracked", **tuned_ray(slack)),
        _guess(16, 26, 26, 32, 12, 110),
        cap_s=200,
    ),
    "ray-default": Contender(
        "Ray Train, default",
        lambda cluster, _: RayRun(cluster, "untracked"),
        _guess(17, 78, 200, 200, 15, 160),
        cap_s=200,
    ),
    "torchrun": Contender("torchrun, 1 s timeouts", TorchrunRun, _guess(10, 12, 44, 13, 8, 18), uses_ray=False),
    "torchft-tuned": Contender(
        "torchft, 1 s timeouts and a watchdog",
        TorchftRun,
        _guess(3, 4, 4, 4, 1, 7),
        redoes_work=False,
        uses_ray=False,
    ),
    "torchft-default": Contender(
        "torchft, default",
        lambda cluster, _: TorchftRun(cluster, None),
        _guess(5, 60, 90, 90, 5, 60),
        cap_s=90,
        redoes_work=False,
        uses_ray=False,
    ),
}


def for_each(names: list[str], work: Callable[[str], None], parallel: int) -> None:
    """Measure these contenders, so many at once."""
    if any(name.startswith("torchft") for name in names):
        install_torchft()
    if parallel == 1:
        for name in names:
            work(name)
        return
    # Unlike an executor's, these threads do not hold up Ctrl-C.
    with ThreadPool(parallel) as pool:
        pool.map(work, names, chunksize=1)
