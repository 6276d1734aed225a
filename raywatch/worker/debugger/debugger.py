"""pdb in a running rank. It opens no port: a client drives it through `Debugger.exchange`, an actor call."""

import logging
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, TypeVar

import psutil

from raywatch.worker.debugger.interrupts import Tripwire
from raywatch.worker.debugger.prompt import Prompt, can_stop
from raywatch.worker.debugger.session import Ending, Session

logger = logging.getLogger(__name__)

T = TypeVar("T")

_REPLY_WITHIN_S = 0.1


def skip_breakpoint(*args: object, **kwargs: object) -> None:
    """What `breakpoint()` does where no client could reach it, as in a data loader's process."""
    logger.debug("breakpoint() is skipped outside a rank's training thread")


class Debugger:
    """Pauses a rank's training thread for `raywatch debug`, on SIGUSR1, at `breakpoint()` or after an exception.

    `on_pause(where, seconds_left)` and `on_resume()` are called in turn on the training thread. Stepping is part of
    a pause, so a step that never returns never resumes: do not count a rank as paused beyond `seconds_left`.
    """

    def __init__(
        self,
        on_pause: Callable[[str, float], None],
        on_resume: Callable[[], None],
        limit_s: float,
        post_mortem: bool,
    ) -> None:
        self._on_pause, self._on_resume = _harmless(on_pause), _harmless(on_resume)
        self._limit_s, self._post_mortem = limit_s, post_mortem
        self._pid = os.getpid()
        self._lock = threading.RLock()  # The signal handler may run in the middle of `exchange`.
        self._sessions: deque[Session] = deque(maxlen=4)  # A client may collect its ending after the next one began.
        self._thread: int | None = None
        self._root: FrameType | None = None
        self._tripwire: Tripwire | None = None
        self._prompt: Prompt | None = None
        self._stops_at_breakpoint = True

    def install(self) -> None:
        """Takes over SIGUSR1 and `breakpoint()`. Call it on the main thread."""
        try:
            signal.signal(signal.SIGUSR1, self._signalled)
        except ValueError as error:
            logger.warning("raywatch: SIGUSR1 will not pause this rank: %s", error)
        sys.breakpointhook = self._breakpoint
        if _started_without_breakpoints():
            os.environ["PYTHONBREAKPOINT"] = "0"
        elif os.environ.get("PYTHONBREAKPOINT") != "0":
            # Spawned children would inherit Ray's value, which opens a port and waits on it.
            os.environ["PYTHONBREAKPOINT"] = f"{__name__}.{skip_breakpoint.__name__}"

    def run(self, fn: Callable[[], T]) -> T:
        """Calls `fn` on this thread, which can be paused until it returns."""
        self._register(sys._getframe())
        try:
            return fn()
        except Exception as error:
            if self._post_mortem and os.getpid() == self._pid:
                self._enter(partial(Prompt.post_mortem, error=error))
            raise
        finally:
            self._unregister()

    def exchange(self, request: dict[str, Any]) -> dict[str, Any]:
        """Answers one call of `raywatch.ui.terminal`, within about 0.1 s.

        A request acts only until its `valid_until`, on this process's clock, which each reply carries. So one that
        sat in the actor's queue while its client gave up does nothing, whatever the two machines' clocks say.
        """
        return {**self._answer(request), "clock": time.monotonic()}

    def _answer(self, request: dict[str, Any]) -> dict[str, Any]:
        client = str(request.get("client"))
        in_time = time.monotonic() <= request.get("valid_until", float("-inf"))
        with self._lock:
            session = next((each for each in self._sessions if each.client == client), None)
            if session is None:
                if not request.get("attach"):
                    return {"state": "over", "ending": Ending.CLIENT_LOST.name, "reason": Ending.CLIENT_LOST.value}
                session = self._live_session()
                if session is not None and session.client is not None:
                    return {"state": "taken"}
                if not in_time or (session := session or self._request_stop()) is None:
                    return {"state": "again"}
                session.client = client
            session.hear()
        if request.get("leave"):
            session.end(Ending.LEFT)
        elif in_time:
            session.take(request)
        deadline = time.monotonic() + _REPLY_WITHIN_S
        while not session.has_news() and time.monotonic() < deadline:
            time.sleep(0.01)
        return session.reply()

    def _live_session(self) -> Session | None:
        latest = self._sessions[-1] if self._sessions else None
        return None if latest is None or latest.is_over() else latest

    def _request_stop(self) -> Session | None:
        if self._thread is None or self._tripwire is None or self._prompt is not None:
            return None
        session = Session(self._limit_s)
        self._sessions.append(session)
        try:
            self._tripwire.arm()
        except Exception as error:
            session.write(f"This Python cannot stop a running thread ({error}). breakpoint() still works.\n")
            session.end(Ending.FAILED)
        return session

    def _signalled(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._pid:
            with self._lock:
                if self._live_session() is None:
                    self._request_stop()

    # The rest runs on the training thread.

    def _register(self, root: FrameType) -> None:
        with self._lock:
            self._thread, self._root = threading.get_ident(), root
            try:
                self._tripwire = Tripwire(self._reached_line, self._stop_is_wanted, self._lock)
            except Exception as error:
                logger.warning("raywatch: `raywatch debug` can attach to this rank only at breakpoint(): %s", error)

    def _unregister(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._thread = self._root = None
            if self._tripwire is not None:
                self._tripwire.disarm()
            if session := self._live_session():
                session.end(Ending.FINISHED)
        if self._prompt is not None:
            self._prompt.close()

    def _stop_is_wanted(self) -> bool:
        return self._prompt is None and self._live_session() is not None

    def _reached_line(self, frame: FrameType) -> None:
        if self._root is not None and not self._sessions[-1].seems_abandoned() and can_stop(frame, self._root):
            self._enter(lambda prompt: prompt.stop(frame, focus_on_user=True), only_if_wanted=True)

    def _breakpoint(self, *args: object, **kwargs: object) -> None:
        if os.environ.get("PYTHONBREAKPOINT") == "0":
            return
        if os.getpid() != self._pid or threading.get_ident() != self._thread:
            return skip_breakpoint()
        if self._prompt is not None and self._prompt.interacting:
            return
        if self._stops_at_breakpoint or self._prompt is not None:
            frame = sys._getframe(1)
            self._enter(lambda prompt: prompt.stop(frame, focus_on_user=False), at_breakpoint=True)

    def _enter(self, how: Callable[[Prompt], None], only_if_wanted: bool = False, at_breakpoint: bool = False) -> None:
        try:
            prompt = self._open_prompt(only_if_wanted, at_breakpoint)
            if prompt is not None:
                how(prompt)
        except Exception:
            logger.warning("raywatch: the debugger failed, and the rank goes on without it", exc_info=True)
            if session := self._live_session():
                session.end(Ending.FAILED)

    def _open_prompt(self, only_if_wanted: bool, at_breakpoint: bool) -> Prompt | None:
        if self._prompt is not None and self._live_session() is None:
            self._prompt.close()
        with self._lock:
            if self._tripwire is not None:
                self._tripwire.disarm()
            if self._prompt is not None or self._root is None:
                return self._prompt
            live = self._live_session()
            if live is None and only_if_wanted:
                return None
            session = live or Session(self._limit_s)
            if live is None:
                self._sessions.append(session)
            self._prompt = Prompt(
                session, self._root, self._on_pause, self._on_resume, lambda: self._closed(session, at_breakpoint)
            )
            return self._prompt

    def _closed(self, session: Session, at_breakpoint: bool) -> None:
        self._prompt = None
        assert session.ending is not None
        note = ""
        if at_breakpoint and session.ending not in (Ending.CONTINUED, Ending.FINISHED):
            # In a loop it would otherwise hold the run for the whole limit, at every step.
            self._stops_at_breakpoint = False
            note = "; breakpoint() is skipped from now on"
        unplanned = session.ending in (Ending.EXPIRED, Ending.CLIENT_LOST)
        reason = session.ending.value if session.client else f"no debugger attached within {self._limit_s:.0f} s"
        logger.log(logging.WARNING if unplanned else logging.DEBUG, "raywatch: this rank goes on: %s%s", reason, note)


def _started_without_breakpoints() -> bool:
    """Ray overwrites PYTHONBREAKPOINT in every worker, but the kernel remembers what the process began with."""
    try:
        return psutil.Process().environ().get("PYTHONBREAKPOINT") == "0"
    except (psutil.Error, OSError):
        return False


def _harmless(callback: Callable[..., None]) -> Callable[..., None]:
    def call(*arguments: object) -> None:
        try:
            callback(*arguments)
        except Exception:
            logger.warning("raywatch: could not report a debugger's pause or its end", exc_info=True)

    return call
