import sys
from collections import Counter

import pytest

from benchmarks.large_models import SETUP_S, Setting, Speeds, large_models, measure
from benchmarks.results import Results
from benchmarks.scale import QuickInvariants, measure_ticks, measure_week
from testbed.simulator import Job, Scenario, World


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


class QuickWorld(World):
    invariants_type = QuickInvariants


@pytest.mark.slow
def test_the_supervisors_work_on_sharded_state_grows_no_faster_than_the_ranks():
    """It counts the lines that run, which no machine's speed changes."""

    def lines(ranks):
        counts = Counter()

        def add(frame, event, argument):
            counts[frame.f_code.co_qualname] += 1
            return add

        def enter(frame, event, argument):
            return add if any(part in frame.f_code.co_filename for part in ("/snapshots/", "/checkpoint/")) else None

        before, job = sys.gettrace(), Job(epochs=2, steps_per_epoch=2, step_s=0.2, import_s=0.1, sharding="fsdp")
        sys.settrace(enter)
        try:
            QuickWorld(Scenario(job=job, workers=ranks, machines=ranks)).run()
        finally:
            sys.settrace(before)
        return counts

    few, many = lines(12), lines(48)
    assert many.total() < 4.5 * few.total(), [(name, few[name], count) for name, count in many.most_common(12)]


@pytest.mark.slow
def test_the_table_of_large_models_shows_what_replicas_save(tmp_path):
    speeds = Speeds(copy=5e9, transfer=2e9, write=1e9, read=1e9)
    fsdp, hsdp = (measure(Setting(1, 16, group), speeds) for group in (None, 8))
    assert SETUP_S < hsdp["crash_s"] < fsdp["crash_s"] < fsdp["lost_node_s"] and fsdp["notice_s"] < fsdp["crash_s"]
    assert 3 * fsdp["node_bytes"] <= fsdp["host_bytes"] and 0 < fsdp["lost_share"] < 0.05
    Results(tmp_path, "large_models").add(hsdp)
    assert "| 1B | 16 | HSDP over 8 |" in large_models(tmp_path)
