"""The files that a snapshot becomes. docs/checkpoints.md describes them."""

from dataclasses import replace

from raywatch.checkpoint.folders import RANKS, SHARDS
from raywatch.checkpoint.snapshot import Snapshot

METADATA, UNSHARDED = ".metadata", "unsharded.pt"


def data_file(name: str, number: int) -> str:
    return f"{name}/__{number}_0.distcp"


def object_in(file: str) -> str | None:
    """The tracked name, for a `.pt` file."""
    return file.removesuffix(f"/{UNSHARDED}").removesuffix(".pt") if file.endswith(".pt") else None


def list_files(snapshot: Snapshot) -> dict[str, Snapshot]:
    """Each file, with as much of the snapshot as it takes to write it."""
    unsharded = replace(snapshot, portions=())
    by_size = sorted(snapshot.objects, key=lambda name: -snapshot.objects[name])
    files = {f"{name}/{UNSHARDED}" if name in snapshot.sharded else f"{name}.pt": unsharded for name in by_size}
    files[RANKS] = unsharded
    if snapshot.sharded:
        bare = replace(snapshot, parts=(), common=b"", ranks={})
        layouts = replace(bare, portions=tuple(each._replace(shards=()) for each in snapshot.portions))
        files |= dict.fromkeys([SHARDS, *(f"{name}/{METADATA}" for name in snapshot.sharded)], layouts)
        for number, portion in enumerate(snapshot.portions):
            files |= {data_file(name, number): replace(bare, portions=(portion,)) for name in portion.objects}
    return files
