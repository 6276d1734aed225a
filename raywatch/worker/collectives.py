"""The collectives that this process has entered, from torch's flight recorders."""

import contextlib
import pickle
import sys
from collections.abc import Iterator
from typing import Any

from raywatch.diagnose.evidence import Collective
from raywatch.worker.cuda_probe import probe

# Each backend has a recorder of its own. These pickled dumps cost half as much as their JSON twins.
_DUMPS: tuple[tuple[str, dict[str, str]], ...] = (
    ("_dump_fr_trace", {}),
    *(("_dump_fr_trace", {"backend": name}) for name in ("nccl2", "nccl", "nccl-lazy")),
    ("_dump_nccl_trace", {}),  # Last, since it asks CUDA about each entry, and so can hang along with the GPU.
)
_Entry = dict[str, Any]


def recent_collectives(limit: int = 64, timeout_s: float = 2.0) -> tuple[Collective, ...]:
    """The newest `limit` collectives of each backend and the oldest unfinished ones before them, oldest first.

    A wait in Gloo's `send`, `recv` or `monitored_barrier` is not among them: `diagnose.stacks.waits_in` sees those.
    """
    # A process that has not imported torch.distributed has entered no collective.
    c10d = sys.modules.get("torch._C._distributed_c10d")
    found: list[Collective] = []

    def read() -> None:
        for entries in _recorders(c10d):
            known = _collectives(entries)
            split = max(0, len(known) - limit)
            found.extend([each for each in known[:split] if not each.finished][:limit] + known[split:])

    if c10d is not None:
        probe("raywatch-flight-recorder", read, timeout_s)
    return tuple(sorted(dict.fromkeys(found[:]), key=lambda collective: collective.created_s))


def _recorders(c10d: Any) -> Iterator[list[_Entry]]:
    for name, which in _DUMPS:
        # Which of these calls there are depends on torch's version and build.
        with contextlib.suppress(AttributeError, TypeError, RuntimeError):
            dump = getattr(c10d, name)(includeCollectives=True, includeStackTraces=False, onlyActive=False, **which)
            yield pickle.loads(dump).get("entries", [])


def _collectives(entries: list[_Entry]) -> list[Collective]:
    # The members of a batch stay "scheduled" for ever. Only the entry that closes it shows its end.
    ended = {_batch(entry) for entry in entries if entry["profiling_name"].endswith("coalesced") and _finished(entry)}
    found = []
    for entry in entries:
        backend, _, name = entry["profiling_name"].partition(":")
        point_to_point, finished = bool(entry.get("is_p2p")), _finished(entry) or _batch(entry) in ended
        if backend == "gloo" and point_to_point and not finished:
            continue  # It stays so until somebody waits for it, even if it was delivered long ago.
        collective = Collective(
            group=f"{backend}:{entry['process_group'][0]}",  # Two backends of one group count apart.
            sequence=entry["p2p_seq_id" if point_to_point else "collective_seq_id"],
            name=name.partition(" ")[0],  # "nccl:send 0->1" is a send.
            sizes=tuple(tuple(size) for size in entry["input_sizes"]),
            created_s=entry["time_created_ns"] / 1e9,
            finished=finished,
            point_to_point=point_to_point,
        )
        found.append(collective)
    return found


def _finished(entry: _Entry) -> bool:
    # Gloo's entries may stay "scheduled" for ever, and NCCL's are retired only when its watchdog next looks.
    return bool(entry["retired"]) or entry["state"] == "completed"


def _batch(entry: _Entry) -> tuple[str, int, int]:
    return entry["process_group"][0], entry["collective_seq_id"], entry["p2p_seq_id"]
