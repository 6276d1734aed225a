"""Calls the user's `on_incident`, and calls it again if it raises."""

import logging
import queue
import threading
import time
import traceback
from collections.abc import Callable

from tenacity import RetryCallState, RetryError, Retrying, wait_exponential

from raywatch.journal.incident import Incident
from raywatch.journal.redact import redact

logger = logging.getLogger("raywatch")

RETRY_FOR_S, RETRY_FOR_A_PERSON_S = 60.0, 3600.0
CLOSE_WITHIN_S = 60.0
TURN_S = 15.0
"""The longest that one call holds up the next."""
BACKOFF = wait_exponential(max=60)
BACKOFF_WHILE_CLOSING = wait_exponential(max=8)


class IncidentHook:
    """First calls are made in order, one at a time. An incident that waits for another try holds up no later one."""

    def __init__(self, function: Callable[[Incident], object]) -> None:
        self._function = function
        self._queue = queue.SimpleQueue[Incident | None]()
        self._turn = threading.Lock()
        self._closing = threading.Event()
        self._close_by = float("inf")
        self._deliveries: dict[threading.Thread, Incident] = {}
        self._newest: dict[int, Incident] = {}
        self._called_at = 0.0
        self._warned = False
        self._dispatcher = threading.Thread(target=self._dispatch, name="raywatch-on-incident", daemon=True)
        self._dispatcher.start()

    def send(self, incident: Incident) -> None:
        self._queue.put(incident)

    def close(self) -> None:
        """Each incident that is left gets a last try. One that needs a person gets more, until the deadline."""
        self._close_by = time.monotonic() + CLOSE_WITHIN_S
        self._closing.set()
        self._queue.put(None)
        self._dispatcher.join(CLOSE_WITHIN_S)
        for thread, incident in list(self._deliveries.items()):
            thread.join(max(self._close_by - time.monotonic(), 0))
            if thread.is_alive():
                _say_lost(incident, f"the run ended {CLOSE_WITHIN_S:g} s ago")

    def _dispatch(self) -> None:
        while incident := self._queue.get():
            tried = threading.Event()
            thread = threading.Thread(target=self._deliver, args=(incident, tried), name="raywatch-call", daemon=True)
            self._newest[incident.id] = incident
            thread.start()
            self._deliveries = {**{t: i for t, i in self._deliveries.items() if t.is_alive()}, thread: incident}
            tried.wait(TURN_S)

    def _deliver(self, incident: Incident, tried: threading.Event) -> None:
        def stop(state: RetryCallState) -> bool:
            if self._closing.is_set():
                return not incident.needs_person or time.monotonic() + state.upcoming_sleep > self._close_by
            return (state.seconds_since_start or 0) > (RETRY_FOR_A_PERSON_S if incident.needs_person else RETRY_FOR_S)

        def wait(state: RetryCallState) -> float:
            return (BACKOFF_WHILE_CLOSING if self._closing.is_set() else BACKOFF)(state)

        def sleep(seconds: float) -> None:
            (time.sleep if self._closing.is_set() else self._closing.wait)(seconds)

        try:
            for attempt in Retrying(stop=stop, wait=wait, sleep=sleep):
                # Later news of the same incident makes this one stale. Number 0 is a stall with no fault behind it.
                if tried.is_set() and incident.id and self._newest.get(incident.id) is not incident:
                    return
                with attempt:
                    self._call(incident, tried)
        except RetryError as error:
            _say_lost(incident, repr(error.last_attempt.exception()))

    def _call(self, incident: Incident, tried: threading.Event) -> None:
        has_turn = self._turn.acquire(timeout=max(self._called_at + TURN_S - time.monotonic(), 0))
        if has_turn:
            self._called_at = time.monotonic()
        try:
            self._function(incident)
        except Exception as error:
            if not self._warned:
                self._warned = True
                trace = "".join(traceback.format_exception(error)).rstrip()
                logger.warning("raywatch: on_incident failed, and will be called again\n%s", redact(trace))
            raise
        finally:
            tried.set()
            if has_turn:
                self._turn.release()


def _say_lost(incident: Incident, why: str) -> None:
    level = logging.ERROR if incident.needs_person else logging.WARNING
    logger.log(level, "raywatch: on_incident never took %r (%s)", incident.summary, redact(why))
