"""When understudies start."""

import asyncio
from types import SimpleNamespace

import pytest

from benchmarks.simulated import Actor, answer
from raywatch.supervisor.seats import Seat
from raywatch.supervisor.understudies import Understudies


class Theatre:
    """Seats with a worker each, and then the spares. No process is created until `create` says so."""

    shares_seat = True

    def __init__(self, workers, spares=0):
        self.time = 0.0
        self.seats = [Seat(None, n, (), n, worker=object() if n < workers else None) for n in range(workers + spares)]
        self.understudies = Understudies(self, None, SimpleNamespace(now=lambda: self.time), print)
        self._started = []

    def launch(self, seat):
        self._started.append(seat.index)
        return Actor(), answer(after_s=600), answer(after_s=600)

    def refill(self, gently=True):
        self._started = []
        self.understudies.refill(self.seats, gently)
        return self._started

    def create(self):
        for seat in self.seats:
            if seat.understudy:
                seat.understudy.creating = answer().future()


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


def test_a_wave_holds_up_the_next_neither_for_long_nor_when_a_fault_is_near():
    async def play():
        slow, troubled = Theatre(2), Theatre(4)
        assert slow.refill() == [0]
        slow.time += 3
        assert slow.refill() == [1]
        assert troubled.refill() == [0, 2]
        assert troubled.refill(gently=False) == [1, 3]

    asyncio.run(play())
