"""The node's GPUs, read through NVML. A sick driver can block any call, so callers only ever see a cache."""

import ctypes
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import pynvml

from raywatch.diagnose.evidence import GpuReading
from raywatch.sentinel.gpu_health import Health

logger = logging.getLogger(__name__)

_STALE_INTERVALS = 5
# Without persistence mode, starting NVML alone takes seconds for each GPU.
_BLOCKED_INTERVALS = 30
_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_FATAL = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "the GPU is lost: it has fallen off the bus or stopped answering",
    pynvml.NVML_ERROR_RESET_REQUIRED: "the GPU needs a reset",
}
_RECOVERY_ACTION = 230  # NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which older releases of pynvml do not name
_THROTTLING = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}


class Gpus:
    """Reads every GPU once in `interval_s`, in the background."""

    def __init__(self, interval_s: float = 1.0) -> None:
        self._interval_s = interval_s
        self._cards: list[_Card] = []
        self._failure: str | None = None
        self._busy_since_s: float | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="raywatch-gpus", daemon=True)
        self._thread.start()

    @property
    def ended(self) -> bool:
        """No further readings will come, as on a node with no driver."""
        return not self._thread.is_alive()

    def readings(self, ids: Sequence[str]) -> tuple[GpuReading, ...]:
        """The GPUs named as in CUDA_VISIBLE_DEVICES. One without fresh numbers appears only if it has had errors."""
        found = []
        for name in map(str, ids):
            card = next((card for card in self._cards if card.is_named(name.strip())), None)
            if card is None:
                continue
            read_s, reading = card.latest
            fresh = time.monotonic() - read_s < _STALE_INTERVALS * self._interval_s
            reading = card.health.added_to(reading if fresh else card.identity)
            if fresh or reading.fault or reading.restart:
                found.append(reading)
        return tuple(found)

    @property
    def problem(self) -> str | None:
        """Why the GPUs are not being watched, if the user should know. Its words do not change while it lasts."""
        since_s = self._busy_since_s
        if since_s is not None and time.monotonic() - since_s > _BLOCKED_INTERVALS * self._interval_s:
            return "a call to the NVIDIA driver does not return, so GPUs are not watched; check nvidia-smi and dmesg"
        return self._failure

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        try:
            self._busy_since_s = time.monotonic()
            pynvml.nvmlInit()
            cards = [_Card(index) for index in range(pynvml.nvmlDeviceGetCount())]
            self._listen_for_xids(cards)
            self._cards = cards
            while cards and not self._closed.is_set():
                for card in cards:
                    self._busy_since_s = time.monotonic()
                    card.read()
                self._busy_since_s = None
                self._closed.wait(self._interval_s)
        except Exception as error:
            logger.debug("NVML failed", exc_info=True)
            self._failure = _explain(error)
        finally:
            self._busy_since_s = None

    def _listen_for_xids(self, cards: list["_Card"]) -> None:
        try:
            events = pynvml.nvmlEventSetCreate()
        except pynvml.NVMLError as error:
            logger.debug("NVML gives no Xid events: %s", error)
            return
        for card in cards:
            card.ask(pynvml.nvmlDeviceRegisterEvents, pynvml.nvmlEventTypeXidCriticalError, events)
        # A thread of its own, because the Xid that explains a blocked reading must still get through.
        threading.Thread(target=self._take_xids, args=(events, cards), name="raywatch-xids", daemon=True).start()

    def _take_xids(self, events: Any, cards: list["_Card"]) -> None:
        by_handle = {_address(card.handle): card for card in cards if card.handle}
        while not self._closed.is_set():
            try:
                event = pynvml.nvmlEventSetWait_v2(events, math.ceil(self._interval_s * 1000))
            except pynvml.NVMLError as error:
                if error.value != pynvml.NVML_ERROR_TIMEOUT:
                    self._closed.wait(self._interval_s)
                continue
            if card := by_handle.get(_address(event.device)):
                card.health.see_xid(event.eventData)


class _Card:
    def __init__(self, index: int) -> None:
        self.health = Health()
        self.handle = self._call(pynvml.nvmlDeviceGetHandleByIndex, index)
        uuid, name = self.ask(pynvml.nvmlDeviceGetUUID), self.ask(pynvml.nvmlDeviceGetName)
        self.identity = GpuReading(index, uuid or "", name or "")
        self.latest = (-math.inf, self.identity)
        support = self.ask(pynvml.nvmlGpmQueryDeviceSupport)
        has_tensor_counters = support is not None and support.isSupportedDevice
        self._samples = [self._call(pynvml.nvmlGpmSampleAlloc) for _ in range(2)] if has_tensor_counters else []
        self._sampled = False

    def is_named(self, name: str) -> bool:
        # CUDA accepts the start of a UUID.
        return name == str(self.identity.index) or (name.startswith("GPU-") and self.identity.uuid.startswith(name))

    def ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The answer for this GPU, or None if it has none."""
        return self._call(function, self.handle, *arguments) if self.handle else None

    def read(self) -> None:
        # Numbers from before a call that blocked are as old as the block.
        started_s = time.monotonic()
        errors = self.ask(
            pynvml.nvmlDeviceGetTotalEccErrors, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        )
        if errors is not None:
            self.health.see_ecc_errors(errors)
        if rows := self.ask(pynvml.nvmlDeviceGetRemappedRows):
            self.health.see_remapping(pending=bool(rows[2]), failed=bool(rows[3]))
        fields = self.ask(pynvml.nvmlDeviceGetFieldValues, [_RECOVERY_ACTION])
        if fields and fields[0].nvmlReturn == pynvml.NVML_SUCCESS:
            self.health.see_recovery_action(fields[0].value.uiVal)

        rates = self.ask(pynvml.nvmlDeviceGetUtilizationRates)
        memory = self.ask(pynvml.nvmlDeviceGetMemoryInfo)
        reasons = self.ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons)
        if reasons is None:
            reasons = self.ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons) or 0
        reading = GpuReading(
            self.identity.index,
            self.identity.uuid,
            self.identity.name,
            utilization=float(rates.gpu) if rates else None,
            memory_utilization=float(rates.memory) if rates else None,
            tensor_activity=self._tensor_activity(),
            power_w=_watts(self.ask(pynvml.nvmlDeviceGetPowerUsage)),
            power_limit_w=_watts(self.ask(pynvml.nvmlDeviceGetEnforcedPowerLimit)),
            memory_used=memory.used if memory else None,
            memory_total=memory.total if memory else None,
            throttling=tuple(words for bit, words in _THROTTLING.items() if reasons & bit),
        )
        self.latest = (started_s, reading)

    def _tensor_activity(self) -> float | None:
        """Percent of the time since the last reading in which tensor cores worked. Hopper and later have it."""
        if not self._samples or not all(self._samples):
            return None
        self._samples.reverse()
        older, newer = self._samples
        had_older, self._sampled = self._sampled, self.ask(pynvml.nvmlGpmSampleGet, newer) is not None
        if not (had_older and self._sampled):
            return None
        query = pynvml.c_nvmlGpmMetricsGet_t()
        query.version, query.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, 1
        query.sample1, query.sample2 = older, newer
        metric = query.metrics[0]
        metric.metricId = pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL
        answered = self._call(pynvml.nvmlGpmMetricsGet, query) is not None
        return metric.value if answered and metric.nvmlReturn == 0 and math.isfinite(metric.value) else None

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except pynvml.NVMLError as error:
            if error.value in _FATAL:
                self.health.fail(_FATAL[error.value])
            return None


def _explain(error: Exception) -> str | None:
    code = error.value if isinstance(error, pynvml.NVMLError) else None
    if code in _NO_DRIVER:
        return None
    if code == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        return "the NVIDIA driver and its library differ in version, so GPUs are not watched; reboot the node"
    return f"NVML failed ({error}), so GPUs are not watched; check nvidia-smi"


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1000
