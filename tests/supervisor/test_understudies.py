"""When understudies start."""

import asyncio
from types import SimpleNamespace

import pytest

from raywatch.messages.heartbeat import Watched
from raywatch.supervisor.groups import Seat
from raywatch.supervisor.understudies import Understudies
from tests.supervisor.parts import HandClock, UnstartedWorker


class Theatre:
    """Seats with a worker each, and then the spares. No process is created until `create` says so."""

    shares_seat = True

    def __init__(self, workers, spares=0):
        self.clock = HandClock()
        self.seats = [Seat(0, n, (), n, worker=object() if n < workers else None) for n in range(workers + spares)]
        self.understudies = Understudies(self, SimpleNamespace(clock=self.clock), print)
        self._started = []

    def start_worker(self, group, bundle, background):
        self._started.append(bundle)
        return UnstartedWorker()

    def refill(self, gently=True):
        self._started = []
        self.understudies.refill(self.seats, gently)
        return self._started

    def create(self):
        for seat in self.seats:
            if seat.understudy and not seat.understudy.actor.started.done():
                seat.understudy.actor.started.set_result(Watched(1, (), None))


@pytest.mark.parametrize(
    ("workers", "spares", "waves"),
    [(1, 0, [[0]]), (2, 0, [[0], [1]]), (2, 1, [[2], [0], [1]]), (8, 0, [[0, 2, 4, 6], [1, 3, 5, 7]])],
)
def test_beside_training_half_of_the_seats_start_an_understudy_at_a_time(workers, spares, waves):
    async def play():
        theatre = Theatre(workers, spares)
        for wave in waves:
            assert theatre.refill() == wave
            assert theatre.refill() == []
            theatre.create()
        assert theatre.refill() == []

    asyncio.run(play())


@pytest.mark.parametrize(
    ("waited_s", "gently", "hurried"), [(4, True, []), (5, True, [1]), (15, True, [0, 1]), (0, False, [0, 1])]
)
def test_understudies_give_way_to_training_but_not_for_long_nor_when_a_fault_is_near(waited_s, gently, hurried):
    async def play():
        theatre = Theatre(1, spares=1)
        while theatre.refill():
            theatre.create()
        theatre.clock.at += waited_s
        theatre.refill(gently)
        return [seat.index for seat in theatre.seats if seat.understudy.background_since is None]

    assert asyncio.run(play()) == hurried


def test_a_wave_holds_up_the_next_neither_for_long_nor_when_a_fault_is_near():
    async def play():
        slow, troubled = Theatre(2), Theatre(4)
        assert slow.refill() == [0]
        slow.clock.at += 3
        assert slow.refill() == [1]
        assert troubled.refill() == [0, 2]
        assert troubled.refill(gently=False) == [1, 3]

    asyncio.run(play())
