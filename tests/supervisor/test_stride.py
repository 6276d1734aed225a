"""Snapshots come as often as the budget allows, and no more often."""

import asyncio
import itertools
import random
from types import SimpleNamespace

import pytest

from raywatch.checkpoint.snapshot import Own, Position
from raywatch.messages.snapshots import Staged
from raywatch.supervisor.snapshots.rounds import Rounds


def strides(pause_s, steps_s):
    async def told():
        sent = []
        rounds = Rounds([SimpleNamespace(node="a", send=sent.append)], 0.01, SimpleNamespace(apart=frozenset()))
        rounds.pause_s = pause_s
        for step_s in steps_s:
            rounds.schedule(step_s, urgent=False, suspended=False)
        return [schedule.stride for schedule in sent]

    return asyncio.run(told())


@pytest.mark.parametrize("step_s", [0.001, 0.05, 0.3, 3.66])
@pytest.mark.parametrize("pause_s", [0.01, 0.16, 0.33, 2.0])
def test_the_interval_is_within_seconds_of_what_the_budget_allows(pause_s, step_s):
    (stride,) = strides(pause_s, [step_s])
    allowed_s = (2 * pause_s + 0.01) / 0.01
    assert allowed_s <= stride * step_s <= allowed_s + 4


def test_noise_in_a_steps_time_does_not_change_it():
    assert len(set(strides(0.16, [0.29, 0.3, 0.31, 0.295, 0.305]))) == 1


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("step_s", [0.3, 3.66])
def test_uneven_steps_neither_put_snapshots_off_nor_bunch_them(step_s, seed):
    async def taken_at():
        sent, times, clock, chance = [], [], 0.0, random.Random(seed)
        rounds = Rounds([SimpleNamespace(node="a", send=sent.append)], 0.01, SimpleNamespace(apart=frozenset()))
        for step in range(1, round(3600 / step_s)):
            took_s = step_s * chance.uniform(0.85, 1.15)
            clock += took_s
            if step == 1 or sent[-1].is_due(step):
                times.append(clock)
                rounds.add(0, Staged(Position(step=step).key, Own(None, {}, None), (), None, (), 0.5))
            rounds.schedule(took_s, urgent=False, suspended=False)
        return [*times, clock]

    *intervals, rest_s = (later - earlier for earlier, later in itertools.pairwise(asyncio.run(taken_at())))
    allowed_s = (2 * 0.5 + 0.01) / 0.01
    assert 0.8 * allowed_s <= min(intervals) <= max(*intervals, rest_s) <= 1.25 * allowed_s
