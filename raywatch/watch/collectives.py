"""The collectives that this process has entered, from torch's flight recorders."""

import logging
import pickle
import sys
import threading
from typing import Any

from raywatch.diagnose.evidence import Collective

logger = logging.getLogger(__name__)

# Gloo and NCCL have a recorder each. These pickled dumps cost half as much as their JSON twins.
_DUMPS = ("_dump_fr_trace", "_dump_nccl_trace")
_THREAD = "raywatch-flight-recorder"


def recent_collectives(limit: int = 64, timeout_s: float = 2.0) -> tuple[Collective, ...]:
    """The newest `limit` collectives and the oldest unfinished ones before them, oldest first.

    Gloo records neither `send` and `recv` nor `monitored_barrier`: `diagnose.stacks.waits_in` sees those.
    """
    # A process that has not imported torch.distributed has entered no collective.
    c10d = sys.modules.get("torch._C._distributed_c10d")
    if c10d is None or any(thread.name == _THREAD for thread in threading.enumerate()):
        return ()
    found: list[Collective] = []
    # NCCL's dump asks CUDA about each entry, and so can hang along with the GPU.
    thread = threading.Thread(target=_dump, args=(c10d, limit, found), name=_THREAD, daemon=True)
    thread.start()
    thread.join(timeout_s)
    return tuple(sorted(found[:], key=lambda collective: collective.created_s))


def _dump(c10d: Any, limit: int, found: list[Collective]) -> None:
    for name in _DUMPS:
        if not hasattr(c10d, name):
            continue
        try:
            dump = getattr(c10d, name)(includeCollectives=True, includeStackTraces=False, onlyActive=False)
            entries = pickle.loads(dump).get("entries", [])
            split = max(0, len(entries) - limit)
            stuck = [entry for entry in entries[:split] if not _finished(entry)][:limit]
            found.extend([_collective(entry) for entry in stuck + entries[split:]])
        except Exception:
            logger.debug("torch's %s failed", name, exc_info=True)


def _finished(entry: dict[str, Any]) -> bool:
    # Gloo's entries stay "scheduled" for ever, and NCCL's are retired only when its watchdog next looks.
    return bool(entry["retired"]) or entry["state"] == "completed"


def _collective(entry: dict[str, Any]) -> Collective:
    group = str(entry["process_group"][0])
    point_to_point = bool(entry.get("is_p2p"))
    return Collective(
        group=group,
        sequence=entry["p2p_seq_id" if point_to_point else "collective_seq_id"],
        name=entry["profiling_name"].split(":", 1)[-1].partition(" ")[0],  # "nccl:send 0->1" is a send.
        sizes=tuple(tuple(size) for size in entry["input_sizes"]),
        created_s=entry["time_created_ns"] / 1e9,
        finished=_finished(entry),
        point_to_point=point_to_point,
    )
