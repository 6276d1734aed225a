"""pdb for a rank that must go on afterwards. Everything here runs on the training thread."""

import builtins
import linecache
import logging
import os
import pdb
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from raywatch.worker.debugger.interrupts import assign
from raywatch.worker.debugger.session import Ending, Session, SessionOver

logger = logging.getLogger(__name__)

_OWN_MODULES = {f"raywatch.worker.debugger.{name}" for name in ("debugger", "prompt", "session", "interrupts")}
# The actor's thread shares these modules' locks. Stopped with one of them held, a rank could not answer its client.
_LOCKING_MODULES = {"logging", "queue", "threading"}
_FRAMEWORKS = {"ray", "raywatch", "torch"}
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<")


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _frames(frame: FrameType | None, root: FrameType | None) -> Iterator[FrameType]:
    while frame is not None and frame is not root:
        yield frame
        frame = frame.f_back


def can_stop(frame: FrameType, root: FrameType) -> bool:
    """Whether `frame`, called from `root`, is a safe place for a stop that the user did not choose."""
    modules = {_module(each) for each in _frames(frame, root)}
    return bool(modules) and modules.isdisjoint(_OWN_MODULES | _LOCKING_MODULES)


def _foreignness(frame: FrameType) -> int:
    """0 for the user's own files; 1 for installed packages, which may be theirs too; 2 for what is surely not."""
    file = frame.f_code.co_filename
    if _module(frame).partition(".")[0] in _FRAMEWORKS:
        return 2
    if "site-packages" in file or "dist-packages" in file:
        return 1
    return 2 if file.startswith(_STANDARD_LIBRARY) else 0


class Prompt(pdb.Pdb):
    """Talks through a session, never raises into the code that it debugs, and leaves nothing behind."""

    def __init__(
        self,
        session: Session,
        root: FrameType,
        on_pause: Callable[[str, float], None],
        on_resume: Callable[[], None],
        on_close: Callable[[], None],
    ) -> None:
        terminal: Any = session
        super().__init__(stdin=terminal, stdout=terminal, nosigint=True, readrc=False)
        self.reset()
        self.botframe = root
        self.interacting = False
        self._session, self._root = session, root
        self._on_pause, self._on_resume, self._on_close = on_pause, on_resume, on_close
        self._pid = os.getpid()
        self._earlier_trace = sys.gettrace()
        self._earlier_frame_traces = {frame: frame.f_trace for frame in _frames(sys._getframe(), root)}
        self._focus_on_user = self._closed = False
        self._sources_asked: set[str] = set()

    # The ways in and out.

    def stop(self, frame: FrameType, focus_on_user: bool) -> None:
        sys.settrace(None)
        self._focus_on_user = focus_on_user
        self._shielded(self.interaction, frame, None)
        if not self._closed:
            for each in _frames(frame, self._root):
                each.f_trace = self.trace_dispatch
            sys.settrace(self.trace_dispatch)

    def post_mortem(self, error: BaseException) -> None:
        sys.settrace(None)
        self._focus_on_user = True
        self.message("".join(traceback.format_exception_only(error)).rstrip())
        self._shielded(self.interaction, None, error.__traceback__)

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        if os.getpid() != self._pid:  # A loader's child, forked while we trace: no client could reach it.
            sys.settrace(None)
            return None
        if _module(frame) in _OWN_MODULES:
            return None
        return self._shielded(self._dispatch, frame, event, arg)

    def _dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self._session.ending is not None:
            return None
        if not self._session.stop_requested:
            return super().trace_dispatch(frame, event, arg)
        if event == "line" and can_stop(frame, self._root):
            self.stop(frame, focus_on_user=True)
        return self.trace_dispatch

    def _shielded(self, action: Callable[..., Any], *arguments: Any) -> Any:
        result = None
        try:
            result = action(*arguments)
        except SessionOver:
            pass
        except BaseException:
            if self._session.ending is None:
                logger.warning("raywatch: the debugger failed, and the rank goes on without it", exc_info=True)
                self._session.end(Ending.FAILED)
        if self._session.ending is None:
            return result
        self.close()
        return None

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        sys.settrace(None)
        self.clear_all_breaks()  # bdb keeps them in a global list.
        self.forget()
        for frame in _frames(sys._getframe(), self._root.f_back):
            frame.f_trace = self._earlier_frame_traces.get(frame)
        self._earlier_frame_traces.clear()
        self.stopframe = self.returnframe = None
        self._resume()
        sys.settrace(self._earlier_trace)
        self._on_close()

    def _resume(self) -> None:
        if self._session.paused:
            self._session.resume()
            self._on_resume()

    # Where it stops, and which frame it shows.

    def stop_here(self, frame: FrameType) -> bool:
        return super().stop_here(frame) and all(_module(f) not in _OWN_MODULES for f in _frames(frame, self._root))

    def get_stack(self, f: FrameType | None, t: Any) -> tuple[list[tuple[FrameType, int]], int]:
        stack, index = super().get_stack(f, t)
        if len(stack) > 1 and stack[0][0] is self._root:
            stack, index = stack[1:], max(0, index - 1)
        if self._focus_on_user:
            index = min(reversed(range(len(stack))), key=lambda each: _foreignness(stack[each][0]))
        return stack, index

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        self.interacting = True
        try:
            super().interaction(frame, traceback)
        finally:
            self.interacting = False

    def setup(self, f: FrameType | None, tb: Any) -> None:
        super().setup(f, tb)
        frame, line = self.stack[self.curindex]
        innermost = self.stack[-1][0]
        if not self._session.paused:
            self._session.pause()
            file = os.path.basename(frame.f_code.co_filename)
            self._on_pause(f"{file}:{line} in {frame.f_code.co_name}", self._session.left_s)
            self.message(f"Paused for at most {self._session.left_s:.0f} s. `continue` or `quit` lets the rank go on.")
        if self._focus_on_user and innermost is not frame:
            self.message(f"This line is in a call to {_module(innermost)}.{innermost.f_code.co_name}: see `where`.")
        self._focus_on_user = self._session.stop_requested = False
        for each, _ in self.stack:
            self._fetch_source(each)

    def _fetch_source(self, frame: FrameType) -> None:
        """Ray ships the driver's functions without their file, and pdb needs it to list lines and set breakpoints."""
        file = self.canonic(frame.f_code.co_filename)
        if file.endswith(".py") and file not in self._sources_asked and not linecache.getlines(file, frame.f_globals):
            self._sources_asked.add(file)
            if source := self._session.ask("source", file):
                linecache.cache[file] = (len(source), None, [f"{line}\n" for line in source.split("\n")], file)

    # Commands and their output. pdb's own `message` and `error` go through `print`, which others may have replaced.

    def message(self, msg: str, end: str = "\n") -> None:
        self._session.write(f"{msg}{end}")

    def error(self, msg: str) -> None:
        self.message(f"*** {msg}")

    def onecmd(self, line: str) -> bool:
        if line.strip() in ("exit()", "quit()"):  # Python 3.13 would evaluate these.
            line = "quit"
        frame = self.curframe
        assert frame is not None
        variables = frame.f_locals
        before = dict(variables)
        try:
            with self._as_terminal(), self._session.interruptible():
                return super().onecmd(line)
        except KeyboardInterrupt:
            self.message("--KeyboardInterrupt--")
        except Exception as error:
            self.error(f"{type(error).__name__}: {error}")
        finally:
            # pdb itself would keep an assignment only in the innermost frame, and only when tracing stopped there.
            assign(frame, {k: v for k, v in variables.items() if k not in before or before[k] is not v})
        return False

    @contextmanager
    def _as_terminal(self) -> Iterator[None]:
        """Sends a command's output to the client. That includes `print`, which Ray Train turns into logging."""
        saved = sys.stdin, sys.stdout, sys.stderr, builtins.print
        thread = threading.get_ident()

        def prompt_print(*values: object, sep: str | None = " ", end: str | None = "\n", **options: Any) -> None:
            if threading.get_ident() == thread and (options.get("file") or sys.stdout) is self._session:
                self._session.write((" " if sep is None else sep).join(map(str, values)))
                self._session.write("\n" if end is None else end)
            else:
                saved[3](*values, sep=sep, end=end, **options)

        sys.stdin = sys.stdout = sys.stderr = self._session
        builtins.print = prompt_print
        try:
            yield
        finally:
            sys.stdin, sys.stdout, sys.stderr, builtins.print = saved

    def set_continue(self) -> None:
        if self.breaks:
            super().set_continue()
            self._resume()
        else:
            self._session.end(Ending.CONTINUED)

    def do_quit(self, arg: str) -> bool:
        """q(uit) | exit
        Leave the debugger. The rank goes on, without its breakpoints.
        """
        self._session.end(Ending.LEFT)
        return True

    do_q = do_exit = do_EOF = do_quit

    def do_run(self, arg: str) -> None:
        """run | restart
        Not available in a rank.
        """
        self.error("A rank cannot be restarted from here. `continue` lets it go on.")

    do_restart = do_run
