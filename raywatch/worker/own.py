"""Keeps a rank's own state of past boundaries, in memory and on its node."""

import tempfile
from pathlib import Path

from raywatch.checkpoint.snapshot import Key, Own
from raywatch.checkpoint.tensors import label, to_bytes
from raywatch.messages.link import Link
from raywatch.messages.snapshots import OwnAnswer, Say
from raywatch.node.left import LargeValue, LeftFiles
from raywatch.worker.fingerprints import checksum
from raywatch.worker.marks import Mark, Marks
from raywatch.worker.objects.group import Capture


class OwnHistory:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._files = LeftFiles(link.folder or Path(tempfile.gettempdir()))
        # A lone rank's state is of no use without the weights that die with it.
        self.marks = Marks(self._files if link.folder and link.world_size > 1 else None, self._warn)
        self._large: dict[str, tuple[int, LargeValue]] = {}
        self._warned = False

    def add(self, capture: Capture, own: Own, alike: frozenset[str]) -> None:
        """`alike` names the large tensors that any rank can give. The others are written if they have changed."""
        before, self._large = self._large, {}
        for path, tensor in capture.large.items() if self._link.world_size > 1 else ():
            if (name := label(path)) not in alike:
                now = checksum(tensor)
                unchanged = name in before and before[name][0] == now
                self._large[name] = before[name] if unchanged else (now, self._files.keep_large(*to_bytes([tensor])))
        self.marks.add(Mark(capture.position.key, own, {name: value for name, (_, value) in self._large.items()}))

    def answer(self, key: Key) -> OwnAnswer:
        newest = self.marks.newest  # first, so that a mark which comes meanwhile is not taken for forgotten
        if mark := self.marks.find(key):
            return OwnAnswer(mark.whole(), behind=False)
        return OwnAnswer(Own(None, {}, None), behind=newest is None or newest.key < key)

    def _warn(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            message = f"a rank's own state cannot be left on its node ({error}), so after a crash it may be older"
            self._link.send(Say(message, "own_state"))
