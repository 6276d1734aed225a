import pytest

from benchmarks.scale import measure_ticks, measure_week


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYWATCH_HOME", str(tmp_path / "home"))


def test_the_scale_benchmark_times_the_supervisor(tmp_path):
    sample = measure_ticks(str(tmp_path), 16)
    assert 0 < sample["tick_ms"] <= sample["worst_tick_ms"] and sample["panel_ms"] > 0


@pytest.mark.slow
def test_the_week_benchmark_weighs_the_supervisor_each_day(tmp_path):
    first, second = measure_week(str(tmp_path), ranks=4, days=2, faults_a_day=3)["megabytes_after_each_day"]
    assert first > 0 and second > 0
