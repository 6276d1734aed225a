"""Notes what a worker imports, and in what environment."""

import contextlib
import hashlib
import os
import re
import sys
from typing import Any

from raywatch.messages.imports import Imported, ImportRecord

SET_AT_PROMOTION = {"RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}
SET_AT_PROMOTION |= {"CUDA_VISIBLE_DEVICES", "ACCELERATE_TORCH_DEVICE", "TORCH_NCCL_ASYNC_ERROR_HANDLING"}
"""No understudy can know these."""
_VARIABLE = re.compile(rb"[A-Z][A-Z0-9]{0,40}(?:_[A-Z0-9]+)+")
_SEARCHED_BYTES = 1 << 20
_FOUND_BY_SETUPTOOLS = {"distutils"}
"""Its finder goes before ours, so this would seem to have been put among the modules by hand."""


def raw_environment() -> dict[bytes, bytes]:
    """What is behind `os.environ`. It is looked at thousands of times, and decoding it would take a second."""
    return os.environ._data  # type: ignore[attr-defined]


def digest(value: bytes | None) -> str:
    """Stands for a variable's value, which may be a secret."""
    return "" if value is None else hashlib.sha256(value).hexdigest()[:16]


class ImportRecorder:
    """Records each import. It sits in `sys.meta_path`, and leaves the finding to the others."""

    def __init__(self) -> None:
        self._at_first = self._latest = dict(raw_environment())
        self._changed: frozenset[tuple[str, str]] = frozenset()
        self._function, self._pickled = "", b""
        self._folder: str | None = None
        self.restart()
        sys.meta_path.insert(0, self)

    def restart(self) -> None:
        """Leave out what has been imported so far."""
        self._before = set(sys.modules)
        self._asked: dict[str, tuple[frozenset[tuple[str, str]], bool]] = {}

    def note_function(self, function: Any, pickled: bytes) -> None:
        """Records the training function, which has been unpickled and is about to run."""
        self._function = str(getattr(function, "__module__", None)).partition(".")[0]
        self._pickled = pickled[:_SEARCHED_BYTES]
        with contextlib.suppress(OSError):
            self._folder = os.getcwd()

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        self._asked.pop(name, None)  # It may have been looked for before, and not imported.
        self._asked[name] = self._changes(), bool(self._function)

    def record(self) -> ImportRecord:
        asked, loaded = self._asked.copy(), sys.modules.copy()
        modules = {name: Imported(_file(loaded[name]), *how) for name, how in asked.items() if loaded.get(name)}
        unseen = loaded.keys() - self._before - modules.keys() - _FOUND_BY_SETUPTOOLS
        own = {name for name in unseen if "." not in name or loaded[name] is None} | {self._function}
        named = frozenset(name.decode() for name in _VARIABLE.findall(self._pickled))
        changed = frozenset(name for name, _ in self._changes())
        return ImportRecord(modules, frozenset(own), named, changed, self._folder)

    def _changes(self) -> frozenset[tuple[str, str]]:
        if raw_environment() != self._latest:
            self._latest = now = raw_environment().copy()
            names = {name for name, _ in now.items() ^ self._at_first.items()}
            changes = ((os.fsdecode(name), digest(now.get(name))) for name in names)
            self._changed = frozenset(change for change in changes if change[0] not in SET_AT_PROMOTION)
        return self._changed


def _file(module: object) -> str | None:
    """The module's file. It is read from `__dict__`, since asking a lazy module would load it."""
    with contextlib.suppress(Exception):
        file = object.__getattribute__(module, "__dict__").get("__file__")
        return file if isinstance(file, str) else None
    return None
