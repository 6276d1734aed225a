"""Time, and waiting, inside the supervisor's event loop."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
TICK_S = 0.25


class Clock:
    """Stands still while the controller does, so that its own stall is never blamed on a node.

    It must be read at least once a tick.
    """

    def __init__(self, source: Callable[[], float] = time.monotonic) -> None:
        self._source = source
        self._read_at = source()
        self._now = 0.0

    def now(self) -> float:
        read_at = self._source()
        gap, self._read_at = read_at - self._read_at, read_at
        self._now += gap if gap < 2 * TICK_S else TICK_S
        return self._now


class Wakeup:
    """Wakes one loop. A call of `set` while the loop is busy is not lost."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def set(self) -> None:
        self._event.set()

    async def wait(self, timeout_s: float) -> None:
        timer = asyncio.get_running_loop().call_later(timeout_s, self._event.set)
        try:
            await self._event.wait()
        finally:
            timer.cancel()
        self._event.clear()


_tasks: set[asyncio.Task] = set()


def spawn(coroutine: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """Run in the background. A failure goes to the loop's exception handler, which warns the user."""
    task = start_task(coroutine)
    task.add_done_callback(_report)
    return task


def start_task(coroutine: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """Like `spawn`, for a caller that reads the outcome itself, or has stopped caring for it."""
    task = asyncio.ensure_future(coroutine)
    _tasks.add(task)  # The loop itself holds tasks only weakly.
    task.add_done_callback(_collect)
    return task


def _collect(task: asyncio.Future) -> None:
    _tasks.discard(task)
    if not task.cancelled():
        task.exception()  # Or asyncio would complain that nobody has read it.


def _report(task: asyncio.Future) -> None:
    if not task.cancelled() and (error := task.exception()):
        task.get_loop().call_exception_handler({"message": "A background task failed", "exception": error})


async def reply(reference: Any) -> Any:
    """The result of a Ray call. Cancelling the wait leaves the call alone."""
    future = asyncio.wrap_future(reference.future())
    future.add_done_callback(_collect)
    await asyncio.wait([future])  # In Python 3.14, `shield` reports an error that comes after the cancellation.
    return future.result()


async def reply_within(reference: Any, timeout_s: float) -> Any:
    """The result of a Ray call, or None if it failed or is late."""
    with contextlib.suppress(Exception):
        return await asyncio.wait_for(reply(reference), timeout_s)
    return None


async def in_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Like `asyncio.to_thread`, but a call that never returns uses up no pool."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=f"raywatch-{getattr(function, '__name__', 'call')}", daemon=True).start()
    return await asyncio.wrap_future(future)
