"""Checkpoints in the run's storage. docs/checkpoints.md describes the format."""

import contextlib
import hashlib
import io
import json
import pickle
import re
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow
import torch

from raywatch import files
from raywatch.checkpoint.snapshot import LoaderState, Older, Own, Position, Snapshot, Written
from raywatch.checkpoint.storage import Storage
from raywatch.checkpoint.tensors import to_arrays, to_tensors

FORMAT = 1
MANIFEST = "manifest.json"
RANKS = "ranks.pkl"
UNFINISHED = "unfinished"
"""An empty file in a folder that is being written or deleted. Without it, no folder is taken for a leftover."""
_OWN_NAME = re.compile(r"step-(\d{9,})-(?:[0-9a-f]{6}|rescue)-[0-9a-f]{6}")
_CHUNK = 8 << 20


class Damaged(Exception):
    """The checkpoint's files are not what its manifest says."""


@dataclass(frozen=True)
class Manifest:
    name: str
    serial: int
    """Checkpoints are ordered by this, not by step: a run that fell back has left its higher steps behind."""
    position: Position
    optimizers: dict[str, str]
    config: dict[str, str]
    files: dict[str, dict]
    metrics: Mapping[str, Any] | None = None

    @property
    def is_ours(self) -> bool:
        """A copy that the user has made has another name."""
        return bool(_OWN_NAME.fullmatch(self.name))

    @property
    def size(self) -> int:
        return sum(file["bytes"] for file in self.files.values())


class Store:
    def __init__(self, storage: Storage) -> None:
        self._filesystem = storage.filesystem
        self._root = f"{storage.path.rstrip('/')}/raywatch/checkpoints"

    def path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def write(self, snapshot: Snapshot, attempt: str) -> Written:
        """Writes the large files. They are no checkpoint until `commit`."""
        began = time.monotonic()
        name = f"step-{snapshot.position.step:09d}-{attempt}-{uuid.uuid4().hex[:6]}"
        try:
            files.write(self._filesystem, f"{self.path(name)}/{UNFINISHED}", b"")
            written = {
                f"{key}.pt": files.with_retries(partial(self._save, to_tensors(state), f"{self.path(name)}/{key}.pt"))
                for key, state in snapshot.states.items()
            }
        except Exception:
            self.delete(name)
            raise
        about = snapshot.position, snapshot.optimizers, snapshot.common
        return Written(name, *about, written, time.monotonic() - began, snapshot.exact, snapshot.metrics)

    def commit(self, written: Written, ranks: dict[int, Own], config: dict[str, str], serial: int) -> Manifest:
        saved = {
            "common": written.common,
            "exact": written.exact,
            "ranks": {rank: (own.state, own.seeds, own.loader and tuple(own.loader)) for rank, own in ranks.items()},
            "large": {rank: dict(own.large) for rank, own in ranks.items() if own.large},
            "older": {rank: tuple(own.older) for rank, own in ranks.items() if own.older},
        }
        content = pickle.dumps(saved, protocol=4)
        listed = {**written.files, RANKS: {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}}
        body = {
            "format": FORMAT,
            "serial": serial,
            "position": {
                name: value for name, value in written.position._asdict().items() if value or name != "repeat"
            },
            "optimizers": written.optimizers,
            "config": config,
            "files": listed,
            "metrics": written.metrics,
        }
        folder = self.path(written.name)
        try:
            files.write(self._filesystem, f"{folder}/{RANKS}", content)
            _check_sizes(listed, files.sizes(self._filesystem, folder))
            manifest = json.dumps({**body, "sha256": _digest(body)}, indent=1)
            files.write(self._filesystem, f"{folder}/{MANIFEST}", manifest.encode())
        except Exception:
            self.delete(written.name)
            raise
        with contextlib.suppress(OSError):
            self._filesystem.delete_file(f"{folder}/{UNFINISHED}")
        return Manifest(written.name, serial, written.position, written.optimizers, config, listed, written.metrics)

    def manifests(self, on_damage: Callable[[str, str], None]) -> list[Manifest]:
        """The checkpoints whose files have the right sizes, newest first."""
        found = []
        for name, sizes in self._folders().items():
            if MANIFEST in sizes:
                try:
                    manifest = self.manifest(name)
                    _check_sizes(manifest.files, sizes)
                    found.append(manifest)
                except Damaged as damage:
                    on_damage(name, str(damage))
        return sorted(found, key=lambda each: (each.serial, each.position.key, each.is_ours), reverse=True)

    def without_manifest(self) -> dict[str, int]:
        """The step of each folder that was a checkpoint and has lost its manifest."""
        return {
            name: int(match[1])
            for name, sizes in self._folders().items()
            if (match := _OWN_NAME.fullmatch(name)) and MANIFEST not in sizes and not _is_unfinished(sizes)
        }

    def manifest(self, name: str) -> Manifest:
        try:
            body = json.loads(files.read(self._filesystem, f"{self.path(name)}/{MANIFEST}"))
            if body["format"] <= FORMAT:
                if body.pop("sha256") != _digest(body):
                    raise ValueError("its hash is wrong")
                position = Position(**body["position"])
                rest = body["optimizers"], body["config"], body["files"], body.get("metrics")
                return Manifest(name, body["serial"], position, *rest)
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{MANIFEST} is unreadable ({error})") from error
        raise ValueError(
            f"{self.path(name)} has format {body['format']}, and this raywatch reads up to {FORMAT}. "
            f"Upgrade raywatch, or give the run another name"
        )

    def verify(self, manifest: Manifest) -> None:
        """Checks the hashes, in constant memory."""
        for file in manifest.files:
            files.with_retries(partial(self._read, manifest, file, keep=False))

    def load(self, manifest: Manifest) -> Snapshot:
        states = {}
        for file in manifest.files.keys() - {RANKS}:
            content = files.with_retries(partial(self._read, manifest, file))
            states[file.removesuffix(".pt")] = to_arrays(torch.load(content, weights_only=True))
        saved = pickle.load(files.with_retries(partial(self._read, manifest, RANKS)))
        large, older = saved.get("large", {}), {rank: Older(*each) for rank, each in saved.get("older", {}).items()}
        ranks = {
            rank: Own(state, seeds, loader and LoaderState(*loader), large.get(rank, {}), older.get(rank))
            for rank, (state, seeds, loader) in saved["ranks"].items()
        }
        about = manifest.optimizers, saved["common"]
        return Snapshot(manifest.position, states, *about, ranks, saved.get("exact"), manifest.metrics)

    def prune(self, replaced: list[Manifest], in_use: Callable[[str], bool]) -> None:
        """Deletes these checkpoints, and the half-written folders that are no longer in use."""
        folders = self._folders()
        for manifest in replaced:
            folder, ours = self.path(manifest.name), [MANIFEST, *manifest.files, UNFINISHED]
            if folders.get(manifest.name, {}).keys() - set(ours):  # the user has put something beside them
                for file in ours:
                    with contextlib.suppress(OSError):
                        self._filesystem.delete_file(f"{folder}/{file}")
            else:
                with contextlib.suppress(OSError):
                    files.write(self._filesystem, f"{folder}/{UNFINISHED}", b"")
                self.delete(manifest.name)
        for name, sizes in folders.items():
            if _OWN_NAME.fullmatch(name) and _is_unfinished(sizes) and not in_use(name):
                self.delete(name)

    def delete(self, name: str) -> None:
        # The manifest goes first, so that a kill in between leaves no checkpoint that seems damaged.
        with contextlib.suppress(OSError):
            self._filesystem.delete_file(f"{self.path(name)}/{MANIFEST}")
        with contextlib.suppress(OSError):
            self._filesystem.delete_dir(self.path(name))

    def _folders(self) -> dict[str, dict[str, int]]:
        folders: dict[str, dict[str, int]] = {}
        for path, size in files.sizes(self._filesystem, self._root).items():
            name, _, file = path.partition("/")
            folders.setdefault(name, {})[file] = size
        return folders

    def _save(self, state: Any, path: str) -> dict:
        with self._filesystem.open_output_stream(path, compression=None) as stream:
            sink = _HashingSink(stream)
            torch.save(state, sink)  # type: ignore[arg-type]
            if sink.error is not None:
                raise sink.error
        return {"bytes": sink.size, "sha256": sink.hash.hexdigest()}

    def _read(self, manifest: Manifest, file: str, keep: bool = True) -> io.BytesIO:
        content, digest = io.BytesIO(), hashlib.sha256()
        try:
            with self._filesystem.open_input_stream(f"{self.path(manifest.name)}/{file}", compression=None) as stream:
                while chunk := stream.read(_CHUNK):
                    digest.update(chunk)
                    if keep:
                        content.write(chunk)
        except FileNotFoundError as error:
            raise Damaged(f"{file} is missing") from error
        if digest.hexdigest() != manifest.files[file]["sha256"]:
            raise Damaged(f"{file} does not match its hash")
        content.seek(0)
        return content


class _HashingSink:
    """Holds back an error, which torch.save would turn into one that hides the cause."""

    def __init__(self, stream: pyarrow.NativeFile) -> None:
        self._stream = stream
        self.hash, self.size = hashlib.sha256(), 0
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        view = memoryview(data)
        for start in range(0, len(view), _CHUNK):
            if self.error is None:
                self.hash.update(view[start : start + _CHUNK])
                try:
                    self._stream.write(view[start : start + _CHUNK])
                except OSError as error:
                    self.error = error
        self.size += len(view)
        return len(view)

    def flush(self) -> None:
        """Closing the stream flushes it."""


def _is_unfinished(sizes: dict[str, int]) -> bool:
    return MANIFEST not in sizes and any(file.startswith(UNFINISHED) and not file.endswith(".pt") for file in sizes)


def _digest(body: dict) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def _check_sizes(listed: dict[str, dict], found: dict[str, int]) -> None:
    for file, entry in listed.items():
        if file not in found:
            raise Damaged(f"{file} is missing")
        if found[file] != entry["bytes"]:
            raise Damaged(f"{file} has {found[file]:,} bytes instead of {entry['bytes']:,}")
