"""Waits, in an event loop, for Ray's calls and for calls that block."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def bridge(source: "Future[T]", translate: Callable[[BaseException], BaseException] | None = None) -> asyncio.Future[T]:
    """Like `asyncio.wrap_future`, but cancelling the wait leaves `source` alone, and an error need not be read."""
    loop = asyncio.get_running_loop()
    waiter: asyncio.Future[T] = loop.create_future()

    def copy(done: "Future[T]") -> None:
        if waiter.done():
            return
        if (error := done.exception()) is None:
            waiter.set_result(done.result())
        else:
            waiter.set_exception(translate(error) if translate else error)
            waiter.exception()

    source.add_done_callback(lambda done: loop.is_closed() or loop.call_soon_threadsafe(copy, done))
    return waiter


def reply(reference: Any) -> asyncio.Future[Any]:
    """The result of a Ray call."""
    return bridge(reference.future())


def in_thread(function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    """Like `asyncio.to_thread`, but a call that never returns uses up no pool."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=f"raywatch-{getattr(function, '__name__', 'call')}", daemon=True).start()
    return bridge(future)
