"""An event loop whose clock jumps to the next timer. It has no threads and no I/O, so a run repeats exactly."""

import asyncio
import heapq
import itertools
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

_MOST_CALLS_AT_ONCE = 1_000_000


class Stuck(Exception):
    """The loop has nothing left to run, or it runs on while its clock stands still."""


class Handle:
    __slots__ = ("arguments", "at", "callback")

    def __init__(self, at: float, callback: Callable[..., object], arguments: tuple) -> None:
        self.at, self.arguments = at, arguments
        self.callback: Callable[..., object] | None = callback

    def cancel(self) -> None:
        self.callback, self.arguments = None, ()

    def cancelled(self) -> bool:
        return self.callback is None

    def when(self) -> float:
        return self.at


class VirtualLoop(asyncio.AbstractEventLoop):
    """An error in a callback, or one that is passed to the exception handler, ends the run and is raised from it."""

    def __init__(self) -> None:
        self.now = 0.0
        self._ready: deque[Handle] = deque()
        self._timers: list[tuple[float, int, Handle]] = []
        self._order = itertools.count()
        self._tasks: dict[asyncio.Task, None] = {}
        self._error: BaseException | None = None
        self._closed = False

    def time(self) -> float:
        return self.now

    def call_soon(self, callback: Callable[..., object], *arguments: Any, context: Any = None) -> Handle:
        self._ready.append(handle := Handle(self.now, callback, arguments))
        return handle

    call_soon_threadsafe = call_soon

    def call_later(self, delay: float, callback: Callable[..., object], *arguments: Any, context: Any = None) -> Handle:
        at = self.now + delay
        heapq.heappush(self._timers, (at, next(self._order), handle := Handle(at, callback, arguments)))
        return handle

    def call_at(self, when: float, callback: Callable[..., object], *arguments: Any, context: Any = None) -> Handle:
        heapq.heappush(self._timers, (when, next(self._order), handle := Handle(when, callback, arguments)))
        return handle

    def create_future(self) -> asyncio.Future:
        return asyncio.Future(loop=self)

    def create_task(self, coroutine: Coroutine, **options: Any) -> asyncio.Task:
        task = asyncio.Task(coroutine, loop=self)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        return task

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        # A future that was never read is reported when it is collected, which may be at any time.
        if "never retrieved" not in context["message"]:
            self.fail(context.get("exception") or RuntimeError(context["message"]))

    def fail(self, error: BaseException) -> None:
        """Ends the run with this error, whoever might have caught it."""
        self._error = self._error or error

    def count_scheduled(self) -> int:
        return len(self._ready) + len(self._timers)

    def cancel_other_tasks(self) -> None:
        for task in list(self._tasks):
            if task is not asyncio.current_task(self):
                task.cancel()

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return not self._closed

    def is_closed(self) -> bool:
        return self._closed

    def run(self, main: Coroutine) -> Any:
        """Runs `main` to its end, and then cancels every task that is left."""
        asyncio._set_running_loop(self)
        try:
            task = self.create_task(main)
            while True:
                self._run_ready()
                if self._error is not None:
                    raise self._error
                if task.done():
                    return task.result()
                self._advance()
        finally:
            self._cancel_tasks()
            asyncio._set_running_loop(None)

    def call(self, handle: Handle) -> None:
        handle.callback(*handle.arguments)

    def _run_ready(self) -> None:
        ready = self._ready
        for _ in range(_MOST_CALLS_AT_ONCE):
            if not ready:
                return
            handle = ready.popleft()
            if handle.callback is not None:
                self.call(handle)
        raise Stuck(f"the loop spins at {self.now:.3f} s")

    def _advance(self) -> None:
        timers = self._timers
        while timers and timers[0][2].callback is None:
            heapq.heappop(timers)
        if not timers:
            raise Stuck(f"nothing is left to happen at {self.now:.3f} s")
        # A real clock never stands still, and code that waits for what is left of a deadline relies on that.
        self.now = now = max(timers[0][0], self.now) + 1e-7
        while timers and timers[0][0] <= now:
            self._ready.append(heapq.heappop(timers)[2])

    def _cancel_tasks(self) -> None:
        for _ in range(20):  # A task may wait again while it cleans up.
            for task in list(self._tasks):
                task.cancel()
            self._run_ready()
        self._timers.clear()
        self._closed = True
