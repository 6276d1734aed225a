"""The model's value: a hash chain over its steps, so that no two histories give the same one."""

import zlib
from typing import NamedTuple


class Weights(NamedTuple):
    step: int = 0
    digest: int = 0

    def updated(self, attempt: int) -> "Weights":
        """A step that is redone gives another value, as it may on real hardware."""
        return Weights(self.step + 1, zlib.crc32(b"%d %d" % (self.step, attempt), self.digest))
