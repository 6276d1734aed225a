"""Where a run keeps its checkpoints, and how many."""

from dataclasses import dataclass

from pyarrow.fs import FileSystem

from raywatch.checkpoint.scores import Score


@dataclass(frozen=True)
class Storage:
    filesystem: FileSystem
    path: str
    """The run's own folder. raywatch writes only below `<path>/raywatch/`."""
    keep: int
    checkpoint_every_s: float
    score: Score | None = None
    """With it, the `keep` best checkpoints are kept, and the newest."""
