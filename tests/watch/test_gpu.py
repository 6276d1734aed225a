"""The real pynvml against a stand-in library, in a process of its own because a library loads only once."""

import ctypes.util
from types import SimpleNamespace

import pynvml
import pytest

from raywatch.diagnose.evidence import GpuReading
from raywatch.sentinel.gpu_health import Health
from testbed import wait_until
from testbed.nvml import DRIVER, StandInNvml, why_no_stand_in
from tests.watch.scripts import start_fixture  # noqa: F401

WATCHER = """
    from dataclasses import asdict
    from raywatch.sentinel.gpu import Gpus
    gpus = Gpus(interval_s=0.05)
    while True:
        ids = input().split()
        running = any(thread.name == "raywatch-gpus" for thread in threading.enumerate())
        say(dict(readings=[asdict(each) for each in gpus.readings(ids)], problem=gpus.problem, running=running))
"""


class Watcher:
    def __init__(self, start, nvml=None):
        self._script = start(WATCHER, env=nvml.environ if nvml else None)

    def ask(self, *ids):
        self._script.tell(" ".join(ids))
        answer = SimpleNamespace(**self._script.hear())
        answer.readings = [GpuReading(**each) for each in answer.readings]
        return answer

    def until(self, gpu, condition=lambda reading: True):
        return wait_until(lambda: next(filter(condition, self.ask(str(gpu)).readings), None))

    def readings_pass(self, nvml, gpu):
        """Wait until the GPU has been read in full several times more."""
        for watts in (1, 2, 3, 4):
            nvml.set(gpu, power_mw=watts * 1000)
            reading = self.until(gpu, lambda reading, watts=watts: reading.power_w == watts)
        return reading


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if reason := why_no_stand_in():
        pytest.skip(reason)
    return StandInNvml(tmp_path_factory.mktemp("nvml"), gpus=2)


@pytest.fixture
def nvml(library):
    library.reset()
    return library


@pytest.fixture
def watcher(start, nvml):
    watcher = Watcher(start, nvml)
    watcher.until(1)
    return watcher


def test_every_reading_arrives_in_its_unit(nvml, watcher):
    nvml.set(1, utilization=97, memory_utilization=41, tensor_activity=33.5, memory_used=5 << 30, throttling=0x47)
    assert watcher.readings_pass(nvml, 1) == GpuReading(
        index=1,
        uuid=nvml.uuid(1),
        name="Stand-in GPU",
        utilization=97,
        memory_utilization=41,
        tensor_activity=33.5,
        power_w=4,
        power_limit_w=700,
        memory_used=5 << 30,
        memory_total=80 << 30,
        throttling=("power cap", "hardware thermal slowdown"),
    )
    assert watcher.until(0).utilization == 0


def test_gpus_are_named_as_cuda_names_them(nvml, watcher):
    ids = ("1", nvml.uuid(0), nvml.uuid(1)[:12], "7", "MIG-0", "GPU-f")
    wait_until(lambda: [reading.index for reading in watcher.ask(*ids).readings] == [1, 0, 1])
    assert watcher.ask().readings == []


def test_an_unsupported_reading_costs_only_itself(start, nvml):
    nvml.set(0, utilization=None, tensor_activity=None, ecc_errors=None, remap_pending=None, throttling=None)
    reading = Watcher(start, nvml).readings_pass(nvml, 0)
    assert (reading.utilization, reading.tensor_activity, reading.throttling, reading.fault) == (None, None, (), None)
    assert reading.memory_total == 80 << 30


def test_an_old_driver_still_shows_throttling(start, library, tmp_path):
    old = StandInNvml(tmp_path / "old", old_driver=True)
    old.set(0, throttling=0x80)
    reading = Watcher(start, old).readings_pass(old, 0)
    assert (reading.throttling, reading.tensor_activity) == (("power brake",), None)


def test_a_fault_stays_and_is_only_its_own_gpus(nvml, watcher):
    nvml.xid(1, 79)
    nvml.xid(1, 119)
    nvml.xid(1, 45)
    watcher.until(1, lambda reading: reading.notes)
    assert watcher.readings_pass(nvml, 1).fault == "Xid 79: the GPU has fallen off the bus"
    assert watcher.until(0).fault is None


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"ecc_errors": 1}, "ECC"),
        ({"remap_failed": 1}, "remapped"),
        ({"recovery_action": 2}, "reboot"),
        ({"error": pynvml.NVML_ERROR_GPU_IS_LOST}, "lost"),
        ({"error": pynvml.NVML_ERROR_RESET_REQUIRED}, "reset"),
    ],
)
def test_faults_that_show_in_readings(nvml, watcher, change, words):
    nvml.set(0, **change)
    assert words in watcher.until(0, lambda reading: reading.fault).fault


def test_errors_from_before_the_run_are_no_fault(start, nvml):
    nvml.set(0, ecc_errors=5, remap_failed=1, remap_pending=1)
    reading = Watcher(start, nvml).readings_pass(nvml, 0)
    assert reading.fault is None
    assert len(reading.notes) == 2


def test_the_drivers_verdict_decides_on_an_nvlink_error_and_counts_from_before_the_run(start, nvml):
    nvml.set(0, recovery_action=1)
    nvml.set(1, recovery_action=None)
    watcher = Watcher(start, nvml)
    assert watcher.until(0).fault == "the driver says that it needs a reset"
    nvml.xid(1, 145)
    watcher.until(1, lambda reading: reading.notes)
    nvml.set(1, recovery_action=4)
    assert watcher.until(1, lambda reading: len(reading.notes) == 2).fault is None
    nvml.set(1, recovery_action=1)
    assert "reset" in watcher.until(1, lambda reading: reading.fault).fault


def test_a_contained_error_asks_only_for_a_restart_each_time(nvml, watcher):
    nvml.xid(0, 94)
    first = watcher.until(0, lambda reading: reading.restart).restart
    nvml.xid(0, 94)
    assert watcher.until(0, lambda reading: reading.restart != first).fault is None


def test_a_gpu_lost_before_the_start_does_not_hide_the_others(start, nvml):
    nvml.set(0, error=pynvml.NVML_ERROR_GPU_IS_LOST)
    watcher = Watcher(start, nvml)
    assert "lost" in watcher.until(0).fault
    assert watcher.until(1).fault is None


def test_a_blocked_call_hides_stale_numbers_but_no_fault(nvml, watcher):
    nvml.set(0, blocked=1)
    wait_until(lambda: "does not return" in (watcher.ask().problem or "") and not watcher.ask("0").readings)
    nvml.xid(0, 119)
    reading = watcher.until(0, lambda reading: reading.fault)
    assert reading.utilization is None

    nvml.set(0, blocked=0)
    watcher.until(0, lambda reading: reading.utilization == 0)
    wait_until(lambda: watcher.ask().problem is None)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"blocked": 1}, "does not return"),
        ({"error": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}, "differ in version"),
        ({"error": pynvml.NVML_ERROR_NO_PERMISSION}, "Insufficient Permissions"),
    ],
)
def test_a_driver_that_does_not_start_is_reported(start, nvml, change, words):
    nvml.set(DRIVER, **change)
    watcher = Watcher(start, nvml)
    wait_until(lambda: words in (watcher.ask().problem or ""))
    assert watcher.ask("0").readings == []


@pytest.mark.parametrize("with_library", [True, False])
def test_no_driver_is_silent(start, nvml, with_library):
    if not with_library and ctypes.util.find_library("nvidia-ml"):
        pytest.skip("this machine has the real library")
    nvml.set(DRIVER, error=pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    watcher = Watcher(start, nvml if with_library else None)
    wait_until(lambda: not watcher.ask().running)
    assert (watcher.ask().problem, watcher.ask("0").readings) == (None, [])


def judged(*xids):
    health = Health()
    for xid in xids:
        health.see_xid(xid)
    return health.added_to(GpuReading(0, "", ""))


def test_xid_groups():
    replace = {46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158}
    restart = {8, 39, 40, 41, 70, 71, 72, 75, 76, 77, 85, 94, *range(126, 136)}
    for xid in range(1, 200):
        reading = judged(xid)
        assert bool(reading.fault) == (xid in replace)
        assert bool(reading.restart) == (xid in restart)
        assert bool(reading.notes) == (xid not in replace | restart)


def test_a_storm_of_xids_leaves_few_notes():
    assert judged(*[13] * 1000).notes == ("Xid 13: engine exception, usually the program's fault",)
    assert len(judged(*range(200, 1200)).notes) == 8


def test_the_ecc_count_of_a_contained_error_is_no_fault():
    health = Health()
    health.see_ecc_errors(0)
    health.see_ecc_errors(1)
    health.see_xid(94)
    health.see_ecc_errors(1)
    assert health.added_to(GpuReading(0, "", "")).fault is None
