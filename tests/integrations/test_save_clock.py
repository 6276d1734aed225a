"""One rank, with a made-up time. The framework tests run it across real ranks."""

from types import SimpleNamespace

import pytest

from raywatch import frameworks


@pytest.fixture
def simulate(monkeypatch):
    def run(step_s, seconds, notice_at=None, saving_s=0.0):
        """Returns the times of the barriers and of the saves."""
        now, asked, saves = 0.0, [], []

        def notice():
            asked.append(now)
            return "a notice" if notice_at is not None and now >= notice_at else None

        monkeypatch.setattr(frameworks, "time", SimpleNamespace(monotonic=lambda: now))
        monkeypatch.setattr(frameworks, "broadcast_from_rank_zero", lambda value: value)
        monkeypatch.setattr(frameworks.ray.train, "get_preemption_info", notice)
        clock = frameworks.SaveClock(every_s=100)
        while now < seconds:
            now += step_s
            if clock.due():
                saves.append(now)
                now += saving_s
                clock.saved(saves[-1])
        return asked, saves

    return run


@pytest.mark.parametrize("step_s", [0.005, 0.1, 1.5, 7])
def test_it_asks_seldom_and_saves_on_time(simulate, step_s):
    asked, saves = simulate(step_s, 250)
    assert len(asked) <= 180
    assert saves == pytest.approx([100, 200], abs=2 * max(step_s, 2))


@pytest.mark.parametrize("step_s", [0.005, 0.1, 1.5, 7])
def test_a_notice_is_heeded_at_once_and_saving_leaves_time_to_train(simulate, step_s):
    _, saves = simulate(step_s, 150, notice_at=30, saving_s=4)
    assert 30 <= saves[0] <= 30 + max(step_s, 2.01)
    assert 4 <= len(saves) <= 8
