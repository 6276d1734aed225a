"""Imports a record's modules, and names each whose early import could change what the function does.

It runs only in a trial's throwaway process, so it may tamper with anything there.
"""

import contextlib
import importlib
import importlib.machinery
import mmap
import os
import sys
import threading
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NoReturn

import torch

from raywatch.messages.imports import Imported, ImportRecord
from raywatch.node import procfs
from raywatch.ray_train.imports import origins
from raywatch.ray_train.imports.effects import Effects
from raywatch.ray_train.imports.record import SET_AT_PROMOTION, digest, raw_environment

_READ_WHEN_USED = {"TOKENIZERS_PARALLELISM", "PYTHONBREAKPOINT"}
"""No import depends on these. The first one's library has the name in it, and every worker sets the second."""
_OWN = "is the user's own"


def is_within(name: str, packages: Container[str]) -> bool:
    while name and name not in packages:
        name = name.rpartition(".")[0]
    return bool(name)


class _Refused(BaseException):
    """Ends an unsafe import. It is no `Exception`, which a package would take for a missing dependency."""


class Guard:
    """`tell` hears `enter` and `leave` around each module's code, `skip` with a reason, and at last the `plan`."""

    def __init__(self, record: ImportRecord, skipped: Mapping[str, str], tell: Callable[..., None]) -> None:
        self._record, self._tell, self._thread = record, tell, threading.get_ident()
        files = {name: each.file for name, each in record.modules.items() if each.file}
        own = record.own | origins.installed_from_folders()
        own |= {name for name, file in files.items() if not origins.is_installed(file)}
        self._own = {name for name in own if name not in sys.modules}
        self._skipped = {*skipped, *self._own}
        may_set = origins.variables_set_in(file for name, file in files.items() if is_within(name, own))
        # The function may set these in a branch that no worker has taken yet, such as that for a resume.
        self._may_set = (may_set | record.named) - record.changed - _READ_WHEN_USED
        self._stack: list[str] = []
        self._effects = Effects(starts_a_thread=threading.active_count, starts_a_process=_has_children)

    def run(self) -> None:
        self._watch()
        for name in self._record.modules:
            if name in sys.modules or is_within(name, self._skipped):
                continue
            try:
                importlib.import_module(name)
            except BaseException as error:
                self._skip([name], f"fails: {error!r}")
                # Their importers would otherwise find them, and seem not to need the package.
                for loaded in [each for each in self._record.modules if is_within(each, self._skipped)]:
                    sys.modules.pop(loaded, None)
        self._tell("plan", [name for name in self._record.modules if not is_within(name, self._skipped)])

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        finders = (each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if threading.get_ident() != self._thread:
            return spec
        if name in self._own and (spec is None or name in self._record.own):
            self._refuse(f"looks for {name}, which {_OWN}")
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _GuardedLoader(spec.loader, self._loading)  # type: ignore[assignment]
        elif spec is not None and is_within(name, self._skipped):
            self._refuse(f"imports {name}")
        return spec

    @contextlib.contextmanager
    def _loading(self, spec: importlib.machinery.ModuleSpec) -> Iterator[None]:
        self._check_effects()
        if is_within(spec.name, self._skipped):
            self._refuse(f"imports {spec.name}")
        self._stack.append(spec.name)
        self._tell("enter", spec.name)
        try:
            if spec.has_location and spec.origin and not origins.is_installed(spec.origin):
                self._refuse(_OWN)
            is_native = isinstance(spec.loader, importlib.machinery.ExtensionFileLoader)
            unknown = self._changed() - _READ_WHEN_USED if is_native else set()
            before = procfs.libraries() if unknown else set()
            try:
                yield
            except (Exception, SystemExit) as error:
                if spec.name in self._record.modules:  # Else it may have failed in the worker too.
                    self._refuse(f"fails: {error!r}")
                raise
            self._check_effects()
            # What native code reads cannot be seen, but it must know the name.
            if unknown and (name := _named_in(procfs.libraries() - before, unknown)):
                self._refuse(f"may read {name}")
        finally:
            self._stack.pop()
            self._tell("leave")

    def _watch(self) -> None:
        guard, listed = self, list[str]()

        class WatchedEnvironment(type(os.environ)):  # type: ignore[misc]
            def __iter__(self) -> Iterator[str]:
                guard._use_variable(None)
                listed[:] = super().__iter__()
                return iter(listed[:])

            def __getitem__(self, name: str) -> str:
                if listed[:1] == [name]:  # All of it is being copied.
                    del listed[0]
                else:
                    listed.clear()
                    guard._use_variable(os.fsdecode(name))
                return super().__getitem__(name)

            def __setitem__(self, name: str, value: str) -> None:
                guard._use_variable(os.fsdecode(name))
                super().__setitem__(name, value)

        def not_yet() -> bool:
            self._refuse("asks for the process group")

        os.environ.__class__ = os.environb.__class__ = WatchedEnvironment
        torch.distributed.is_initialized = not_yet
        # This comes before the context is made, which would take GPU memory from training.
        torch.cuda._lazy_call(lambda: self._refuse("starts CUDA"))
        sys.meta_path.insert(0, self)

    def _use_variable(self, name: str | None) -> None:
        """Refuses the present import if this variable may change before the function runs. None means all of them."""
        if not self._stack or threading.get_ident() != self._thread:
            return
        if name is None:
            if unknown := self._changed() - _READ_WHEN_USED:
                self._refuse(f"reads all variables, {min(unknown)} among them")
        elif name in self._may_set and self._module().in_function:
            self._refuse(f"reads {name}, which the function may set")
        elif (name in SET_AT_PROMOTION and not _only_asks_for_any_gpu(name)) or name in self._changed():
            self._refuse(f"reads {name}")

    def _module(self) -> Imported:
        known = (self._record.modules[name] for name in reversed(self._stack) if name in self._record.modules)
        return next(known, Imported(None))

    def _changed(self) -> set[str]:
        """The variables that were different when the worker imported the present module."""
        here = raw_environment()
        return {name for name, value in self._module().changed if value != digest(here.get(os.fsencode(name)))}

    def _check_effects(self) -> None:
        if effect := self._effects.since_last():
            self._refuse(effect)

    def _refuse(self, why: str) -> NoReturn:
        self._skip(self._stack[-1:], why)
        self._skip(self._stack[:-1], f"imports {''.join(self._stack[-1:])}")
        self._effects.since_last()  # The next module is not to blame.
        raise _Refused(why)

    def _skip(self, names: list[str], why: str) -> None:
        for name in names:
            if name not in self._skipped:
                self._skipped.add(name)
                self._tell("skip", name, why)


class _GuardedLoader:
    def __init__(self, loader: Any, loading: Callable[[Any], contextlib.AbstractContextManager[None]]) -> None:
        self._loader, self._loading = loader, loading

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: Any) -> Any:
        if not isinstance(self._loader, importlib.machinery.ExtensionFileLoader):
            return self._loader.create_module(spec)
        wrapped, spec.loader = spec.loader, self._loader
        try:
            with self._loading(spec):  # Native code runs here already.
                return self._loader.create_module(spec)
        finally:
            spec.loader = wrapped

    def exec_module(self, module: Any) -> None:
        spec = module.__spec__
        spec.loader = module.__loader__ = self._loader
        with self._loading(spec):
            self._loader.exec_module(module)


def _only_asks_for_any_gpu(name: str) -> bool:
    """Whether `torch.cuda.is_available` is what reads CUDA_VISIBLE_DEVICES.

    Ray Train adds GPUs to the list, which does not change whether there is one.
    """
    frame: Any = sys._getframe()
    while frame and frame.f_code is not torch.cuda.is_available.__code__:
        frame = frame.f_back
    return name == "CUDA_VISIBLE_DEVICES" and frame is not None


def _has_children() -> bool:
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return True
    return False


def _named_in(files: set[str], names: set[str]) -> str | None:
    for path in files:
        with (
            contextlib.suppress(OSError, ValueError),
            open(path, "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            for name in names:
                if content.find(os.fsencode(name)) >= 0:
                    return name
    return None
