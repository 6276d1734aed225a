"""Checkpoints whose files torch itself wrote, so that a test can choose the tensors and how they are cut."""

import hashlib
import itertools
import pickle
import warnings
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex

from raywatch.checkpoint.folders import CheckpointFolders, Manifest
from raywatch.checkpoint.snapshot import Position
from tests.state.harness import folder


def write(run, step, sharded=False, cuts=None, serial=None, metrics=None, edit=None, **objects):
    """Returns the checkpoint's folder. `edit` may change its files before they are hashed."""
    folders = CheckpointFolders(folder(run))
    path = Path(folders.path(folders.begin(step, "abcdef")))
    for name, state in objects.items():
        if sharded:
            save_sharded(state, path / name, cuts or {})
        else:
            torch.save(state, path / f"{name}.pt")
    if edit:
        edit(path)
    files = {}
    for file in sorted(file for file in path.rglob("*") if file.is_file() and file.name != "unfinished"):
        with file.open("rb") as opened:
            digest = hashlib.file_digest(opened, "sha256").hexdigest()
        files[str(file.relative_to(path))] = {"bytes": file.stat().st_size, "sha256": digest}
    folders.commit(Manifest(path.name, serial or step, Position(step, step // 10), {}, {}, files, metrics))
    return path


def save_sharded(state, path, cuts):
    """`cuts` gives a key the places at which each of its dimensions is cut."""
    boxes = {}
    for key, places in cuts.items():
        edges = (itertools.pairwise([0, *within, size]) for within, size in zip(places, state[key].shape, strict=True))
        boxes |= {f"{key} {box}": (key, box) for box in itertools.product(*edges)}
    pieces = {name: state[key][tuple(slice(*edge) for edge in box)].clone() for name, (key, box) in boxes.items()}
    with warnings.catch_warnings(action="ignore"):
        writer = dcp.FileSystemWriter(path, thread_count=3, sync_files=False)
        dcp.save({key: state[key] for key in state if key not in cuts} | pieces, storage_writer=writer, no_dist=True)

    def join(metadata):
        stored = {index.fqn: info for index, info in metadata.storage_data.items()}
        for name, (key, box) in boxes.items():
            piece, corner = metadata.state_dict_metadata.pop(name), torch.Size(start for start, _ in box)
            whole = metadata.state_dict_metadata.setdefault(key, replace(piece, size=state[key].shape, chunks=[]))
            whole.chunks.append(ChunkStorageMetadata(corner, piece.size))
            metadata.storage_data[MetadataIndex(key, corner)] = stored[name]
            metadata.planner_data[key] = (key,)

    edit_metadata(path, join)


def edit_metadata(path, change):
    metadata = pickle.loads((path / ".metadata").read_bytes())
    change(metadata)
    (path / ".metadata").write_bytes(pickle.dumps(metadata))


def assert_same(found, expected):
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tolist() == expected.tolist()
    elif isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, (list, tuple)):
        assert type(found) is type(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found == expected


def varied():
    torch.manual_seed(0)
    return {
        "flag": torch.tensor([True, False, True]),
        "grid": torch.randn(13, 11),
        "cube": torch.randn(4, 5, 6).bfloat16(),
        "count": torch.tensor(7),
        "none": torch.empty(0, 3),
        "tiny": torch.randn(9, 2).to(torch.float8_e4m3fn),
        "turned": torch.randn(6, 8).t(),
        "part": torch.arange(40.0).double()[5:25:2],
    }


CUTS = {"grid": ([4, 5], [3, 10]), "cube": ([], [2], [1, 5]), "tiny": ([], [1])}
