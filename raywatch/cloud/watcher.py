"""Turns a cloud's notice, or the machine's shutdown, into a drain of its Ray node."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable

from raywatch.cloud.notice import Notice, NoticeSource

logger = logging.getLogger(__name__)

_RETRY_S = 1.0
_FAILURES_BEFORE_WARNING = 3  # a metadata server is briefly away during its own maintenance

Drain = Callable[[float, str], None]  # takes the deadline as a Unix time, and the reason


class Watcher:
    def __init__(self, sources: Iterable[NoticeSource], drain: Drain) -> None:
        self._sources = list(sources)
        self._drain = drain
        self._notices: queue.SimpleQueue[Notice] = queue.SimpleQueue()
        self._shutdown: Notice | None = None
        self._ended = threading.Event()

    def shut_down(self) -> None:
        """The machine is going now: drain, and let `run` return. Safe in a signal handler."""
        self._shutdown = Notice("this machine is shutting down", time.time())
        self._notices.put(self._shutdown)

    def run(self) -> bool:
        """Watch until `shut_down`. Returns whether Ray was told."""
        for source in self._sources:
            threading.Thread(target=self._listen, args=(source,), daemon=True).start()
        soonest: Notice | None = None
        told: Notice | None = None
        warned = False
        try:
            while True:
                notice = self._next_notice(timeout_s=None if told is soonest else _RETRY_S)
                # A later notice may bring the end forward (a preemption before maintenance), never put it off.
                if notice and (soonest is None or notice.ends_at < soonest.ends_at):
                    soonest, warned = notice, False
                if soonest and soonest is not told:
                    if self._tell_ray(soonest, quietly=warned):
                        told = soonest
                    warned = True
                if notice and notice is self._shutdown:
                    return told is not None
        finally:
            self._ended.set()

    def _next_notice(self, timeout_s: float | None) -> Notice | None:
        try:
            return self._notices.get(timeout=timeout_s)
        except queue.Empty:
            return None

    def _tell_ray(self, notice: Notice, quietly: bool) -> bool:
        now = time.time()
        deadline = notice.deadline(now)
        try:
            self._drain(deadline, notice.reason)
        except Exception as error:  # Ray may still be starting here, or the head may be out of reach for a moment
            level = logging.DEBUG if quietly else logging.WARNING
            logger.log(level, "%s, but its Ray node could not be drained: %s", notice.reason, error)
            return False
        logger.warning("%s: its Ray node is draining, with %.0f s to move the work", notice.reason, deadline - now)
        return True

    def _listen(self, source: NoticeSource) -> None:
        failures = 0
        while not self._ended.is_set():
            try:
                notice = source.poll()
            except Exception as error:  # no reply, however odd, may end the watch
                failures += 1
                level = logging.WARNING if failures == _FAILURES_BEFORE_WARNING else logging.DEBUG
                logger.log(level, "cannot read notices, and will keep trying: %s: %s", type(error).__name__, error)
                self._ended.wait(_RETRY_S)
                continue
            if failures >= _FAILURES_BEFORE_WARNING:
                logger.info("notices can be read again")
            failures = 0
            if notice:
                self._notices.put(notice)
                return
            self._ended.wait(source.interval_s)
