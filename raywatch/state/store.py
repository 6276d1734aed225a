"""Checkpoints in the run's storage. docs/checkpoints.md describes the format."""

import contextlib
import hashlib
import io
import json
import pickle
import time
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow
import torch

from raywatch import files
from raywatch.state.link import Storage
from raywatch.state.messages import Written
from raywatch.state.snapshot import LoaderState, Own, Position, Snapshot
from raywatch.state.tensors import to_arrays, to_tensors

FORMAT = 1
MANIFEST = "manifest.json"
RANKS = "ranks.pkl"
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

    @property
    def size(self) -> int:
        return sum(file["bytes"] for file in self.files.values())


class Store:
    def __init__(self, storage: Storage) -> None:
        self._filesystem, self._keep = storage.filesystem, storage.keep
        self._root = f"{storage.path.rstrip('/')}/raywatch/checkpoints"

    def path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def write(self, snapshot: Snapshot, attempt: str) -> Written:
        """Writes the large files. They are no checkpoint until `commit`."""
        began = time.monotonic()
        name = f"step-{snapshot.position.step:09d}-{attempt}-{uuid.uuid4().hex[:6]}"
        try:
            files.patiently(lambda: files.make_folder(self._filesystem, self.path(name)))
            written = {
                f"{key}.pt": files.patiently(partial(self._save, to_tensors(state), f"{self.path(name)}/{key}.pt"))
                for key, state in snapshot.states.items()
            }
        except Exception:
            self.delete(name)
            raise
        return Written(name, snapshot.position, snapshot.optimizers, snapshot.common, written, time.monotonic() - began)

    def commit(self, written: Written, ranks: dict[int, Own], config: dict[str, str], serial: int) -> Manifest:
        owns = {rank: (own.state, own.seeds, own.loader and tuple(own.loader)) for rank, own in ranks.items()}
        content = pickle.dumps({"common": written.common, "ranks": owns}, protocol=4)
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
        return Manifest(written.name, serial, written.position, written.optimizers, config, listed)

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
        return sorted(found, key=lambda manifest: (manifest.serial, manifest.position.key), reverse=True)

    def manifest(self, name: str) -> Manifest:
        try:
            body = json.loads(files.read(self._filesystem, f"{self.path(name)}/{MANIFEST}"))
            if body["format"] <= FORMAT:
                if body.pop("sha256") != _digest(body):
                    raise ValueError("its hash is wrong")
                position = Position(**body["position"])
                return Manifest(name, body["serial"], position, body["optimizers"], body["config"], body["files"])
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{MANIFEST} is unreadable ({error})") from error
        raise ValueError(
            f"{self.path(name)} has format {body['format']}, and this raywatch reads up to {FORMAT}. "
            f"Upgrade raywatch, or give the run another name"
        )

    def verify(self, manifest: Manifest) -> None:
        """Checks the hashes, in constant memory."""
        for file in manifest.files:
            files.patiently(partial(self._read, manifest, file, keep=False))

    def load(self, manifest: Manifest) -> Snapshot:
        states = {}
        for file in manifest.files.keys() - {RANKS}:
            content = files.patiently(partial(self._read, manifest, file))
            states[file.removesuffix(".pt")] = to_arrays(torch.load(content, weights_only=True))
        saved = pickle.load(files.patiently(partial(self._read, manifest, RANKS)))
        ranks = {
            rank: Own(state, seeds, loader and LoaderState(*loader))
            for rank, (state, seeds, loader) in saved["ranks"].items()
        }
        return Snapshot(manifest.position, states, manifest.optimizers, saved["common"], ranks)

    def prune(self, attempt: str, unfit: Collection[str]) -> None:
        """Deletes all but the newest good checkpoints and what `attempt` is still writing."""
        good = [manifest.name for manifest in self.manifests(lambda *_: None) if manifest.name not in unfit]
        for name, sizes in self._folders().items():
            being_written = MANIFEST not in sizes and f"-{attempt}-" in name
            if good and name.startswith("step-") and name not in good[: max(1, self._keep)] and not being_written:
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


def _digest(body: dict) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def _check_sizes(listed: dict[str, dict], found: dict[str, int]) -> None:
    for file, entry in listed.items():
        if file not in found:
            raise Damaged(f"{file} is missing")
        if found[file] != entry["bytes"]:
            raise Damaged(f"{file} has {found[file]:,} bytes instead of {entry['bytes']:,}")
