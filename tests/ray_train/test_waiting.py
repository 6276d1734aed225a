import asyncio
import gc
from concurrent.futures import Future

from raywatch.ray_train.waiting import bridge
from raywatch.supervisor.timing import within


def test_a_call_that_fails_after_its_wait_has_ended_or_unread_is_no_error_of_the_run():
    async def play():
        call, reported = Future(), []
        asyncio.get_running_loop().set_exception_handler(lambda loop, context: reported.append(context))
        bridge(call)
        assert await within(bridge(call), 0.01) is None
        call.set_exception(RuntimeError("the actor was killed"))
        await asyncio.sleep(0.01)
        del call
        gc.collect()
        return reported

    assert asyncio.run(play()) == []
