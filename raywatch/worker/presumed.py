"""Fingerprints the tensors that are taken for replicas though no structure says so, such as an averaged model's."""

import time

from torch import Tensor

from raywatch.checkpoint.snapshot import Team
from raywatch.checkpoint.tensors import to_bytes
from raywatch.messages.link import Link
from raywatch.messages.snapshots import Presumed
from raywatch.worker.fingerprints import checksum
from raywatch.worker.objects.group import Chunks, Group
from raywatch.worker.objects.places import ALONE
from raywatch.worker.objects.sharded import presumed_among
from raywatch.worker.parts import digest
from raywatch.worker.samples import sample

_READ_WHOLE_BYTES = 64 << 10
_DEVICE_S = 600.0


def ranks_in(team: Team, link: Link) -> Team:
    return (link.rank,) if team == ALONE else team or tuple(range(link.world_size))


class Presumptions:
    def __init__(self, link: Link, group: Group) -> None:
        self._link, self._group = link, group
        self._first: dict[tuple[str, Team], str] = {}
        """A digest of the sampled values, as this attempt began with them."""

    def read(self, chunks: Chunks, deadline: float | None = None) -> dict[tuple[str, Team], Presumed]:
        """With a deadline it reads only samples, as a thread beside a stuck GPU can."""
        found = {}
        for name, each in self._group.objects.items() if self._link.world_size > 1 else ():
            by_team = presumed_among(chunks[name]) if name in chunks else each.presumed()
            for team, (structure, tensors) in by_team.items():
                key = name, ranks_in(team, self._link)
                forms = repr((structure, [(tensor.dtype, tuple(tensor.shape)) for tensor in tensors]))
                sampled = digest(b"".join(sample(tensors, self._group.side, deadline or time.monotonic() + _DEVICE_S)))
                moved = self._first.setdefault(key, sampled) != sampled
                values = None if deadline else _digest_all(tensors)
                found[key] = Presumed(digest(forms.encode()), values, moved, sampled)
        return found


def _digest_all(tensors: list[Tensor]) -> str:
    small = to_bytes([tensor for tensor in tensors if tensor.nbytes <= _READ_WHOLE_BYTES])
    large = [checksum(tensor) for tensor in tensors if tensor.nbytes > _READ_WHOLE_BYTES]
    return digest(b"".join(small) + repr(large).encode())
