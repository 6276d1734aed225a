"""Carries what `torch.compile` has built to other nodes, through the run's storage.

A worker does nothing until its first compile. Then it fills its node's cache from the bundles that the run has for
its kind of device, and from there on saves what it compiles as a bundle, in the background.
"""

import contextlib
import hashlib
import io
import platform
import posixpath
import sys
import threading
import time
import uuid
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from pyarrow.fs import FileSelector
from torch._dynamo.convert_frame import compile_lock
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.compiler._cache import CacheArtifact, CacheArtifactManager

from raywatch import files
from raywatch.checkpoint.storage import Storage
from raywatch.node import progress
from raywatch.worker import native_kernels

_FETCHED_WITHIN_S = 60.0
_LOOK_EVERY_S, _LONGEST_PAUSE_S = 0.5, 600.0
_MOST_BUNDLES = 16
_ARTIFACTS = "artifacts"


class CompileCache:
    def __init__(self, storage: Storage, warn: Callable[[str], None], rank: int = 0) -> None:
        self._storage, self._filesystem, self._warn = storage, storage.filesystem, warn
        self._delay_s = min(rank / 4, 30.0)
        """Keeps the many ranks that build the same from all saving it."""
        self._folder = ""
        self._written: str | None = None

    def install(self) -> None:
        torch._dynamo.callback.on_compile_start(self._on_compile)

    def _on_compile(self, *_: object) -> None:
        """Loads the run's bundles at the first compile, and starts saving new ones.

        Only now has the function chosen its device and cache directory, and defined its own operators.
        """
        if self._folder or torch.compiler.config.force_disable_caches:
            return
        with self._failing("read"):
            self._folder = posixpath.join(self._storage.path, "raywatch", "compiled", device_kind())
            threading.Thread(target=self._keep_saving, name="raywatch-compile-cache", daemon=True).start()
            with progress.phase("fetching what torch.compile has built", 2 * _FETCHED_WITHIN_S):
                self._load()
            native_kernels.put_off_header()

    def _load(self) -> None:
        fetched: Future[dict[str, bytes]] = Future()
        threading.Thread(target=self._fetch, args=[fetched], name="raywatch-compile-cache", daemon=True).start()
        for path, content in fetched.result(_FETCHED_WITHIN_S).items():
            with self._failing("read"):
                try:
                    _unpack(content)
                except zipfile.BadZipFile:
                    self._delete_soon(path)  # So that a sound one takes its place.
                    raise
                self._marker(path).touch()

    def _fetch(self, fetched: "Future[dict[str, bytes]]") -> None:
        try:
            contents = {}
            for path in self._bundles()[:_MOST_BUNDLES]:
                if path.endswith(".zip") and not self._marker(path).exists():
                    with contextlib.suppress(FileNotFoundError):  # A larger one has replaced it.
                        contents[path] = files.read(self._filesystem, path)
            fetched.set_result(contents)
        except Exception as error:
            fetched.set_exception(error)

    def _keep_saving(self) -> None:
        saved, seen, pause_s = 0, 0, _LOOK_EVERY_S
        with self._failing("saved"):
            while True:
                time.sleep(_LOOK_EVERY_S)
                before, seen = seen, len(CacheArtifactManager._seen_artifacts)
                if seen == before != saved:
                    time.sleep(self._delay_s)
                    if self._save():
                        # A function that never stops compiling must not be saved all the time.
                        saved, pause_s = seen, min(2 * pause_s, _LONGEST_PAUSE_S)
                        time.sleep(pause_s)

    def _save(self) -> bool:
        """Saves what has been compiled as a bundle. Returns False, and saves nothing, while torch compiles."""
        if not compile_lock.acquire(blocking=False):
            return False
        try:
            artifacts = list(CacheArtifactManager._seen_artifacts)
        finally:
            compile_lock.release()
        keys = sorted(f"{each.type()} {each.key}" for each in artifacts)
        path = posixpath.join(self._folder, f"{_digest(keys)}.zip")
        if not artifacts or path in self._bundles():
            self._marker(path).touch()
            return True
        files.write(self._filesystem, path, _pack(_Serializer.of(artifacts)))
        self._marker(path).touch()
        replaced, self._written = self._written, path
        for old in {replaced, *self._bundles()[_MOST_BUNDLES:]} - {None, path}:
            self._delete(old)
        return True

    def _bundles(self) -> list[str]:
        """The newest first."""
        selector = FileSelector(self._folder, allow_not_found=True)
        found = files.with_retries(lambda: self._filesystem.get_file_info(selector))
        return [each.path for each in sorted(found, key=lambda each: each.mtime_ns or 0, reverse=True)]

    def _marker(self, path: str) -> Path:
        """The file that exists if this node's cache has the bundle."""
        folder = Path(cache_dir(), "raywatch")
        folder.mkdir(exist_ok=True)
        return folder / _digest(path)

    def _delete(self, path: Any) -> None:
        with contextlib.suppress(OSError):
            self._filesystem.delete_file(path)

    def _delete_soon(self, path: str) -> None:
        threading.Thread(target=self._delete, args=[path], daemon=True).start()

    @contextlib.contextmanager
    def _failing(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            text = f"what torch.compile has built could not be {verb} ({error!r}), so a new node compiles it again"
            with contextlib.suppress(Exception):
                self._warn(text)


class _Serializer(CacheArtifactManager):
    """`torch.compiler.save_cache_artifacts`, with a state of its own.

    What a second call of that returns loads without the artifacts of the first, and the function may make one too.
    """

    @classmethod
    def of(cls, artifacts: list[CacheArtifact]) -> bytes:
        with cls.with_fresh_cache():
            for artifact in artifacts:
                cls._new_cache_artifacts[artifact.type()].append(artifact)
            if (serialized := cls.serialize()) is None:
                raise RuntimeError("torch cannot serialize it")
        return serialized[0]


def device_kind() -> str:
    """Names what a bundle fits. torch's own keys hold the GPU's index too, so other indices are of no use."""
    software = torch.__version__, torch.version.git_version, torch.version.cuda, sys.version_info[:2]
    if torch.cuda.is_initialized():
        index = torch.cuda.current_device()
        gpu = torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index), index
        return f"cuda{index}-{_digest((software, platform.machine(), gpu))}"
    return f"cpu-{_digest((software, _processor()))}"


def _processor() -> str:
    """Native kernels are built for the very processor."""
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    return _digest([platform.machine(), *(line for line in lines if line.startswith(("flags", "Features")))])


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _pack(artifacts: bytes) -> bytes:
    """Zips torch's artifacts together with the native kernels."""
    root, buffer = Path(cache_dir()).resolve(), io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as bundle:
        bundle.writestr(_ARTIFACTS, artifacts)
        for path in native_kernels.built_in(root):
            bundle.write(path, f"{_processor()}/{path.relative_to(root)}")
    return buffer.getvalue()


def _unpack(content: bytes) -> None:
    root, processor = Path(cache_dir()).resolve(), _processor()
    with zipfile.ZipFile(io.BytesIO(content)) as bundle:  # It checks each member as it is read.
        if torch.compiler.load_cache_artifacts(bundle.read(_ARTIFACTS)) is None:
            raise zipfile.BadZipFile("torch cannot read it")
        for member in bundle.namelist():
            built_on, _, name = member.partition("/")
            path = (root / name).resolve()
            if built_on == processor and path.is_relative_to(root) and not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                draft = path.with_name(f".{uuid.uuid4().hex}")
                draft.write_bytes(bundle.read(member))
                draft.replace(path)
