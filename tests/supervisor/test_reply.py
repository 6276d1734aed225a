import asyncio
from concurrent.futures import Future
from types import SimpleNamespace

from raywatch.supervisor.timing import reply_within


def test_a_call_that_fails_after_its_wait_has_ended_is_no_error_of_the_run():
    async def play():
        call, reported = Future(), []
        asyncio.get_running_loop().set_exception_handler(lambda loop, context: reported.append(context))
        assert await reply_within(SimpleNamespace(future=lambda: call), 0.01) is None
        call.set_exception(RuntimeError("the actor was killed"))
        await asyncio.sleep(0.01)
        return reported

    assert asyncio.run(play()) == []
