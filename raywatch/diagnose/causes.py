"""The names of what can go wrong."""

from enum import Enum


class Cause(str, Enum):
    """Why an incident happened. Each compares equal to its name in the journal."""

    PREEMPTION = "preemption"
    NODE_LOST = "node_lost"
    PROCESS_KILLED = "process_killed"
    HANG = "hang"
    HOST_OOM = "host_oom"
    GPU_OOM = "gpu_oom"
    GPU_HARDWARE = "gpu_hardware"
    NETWORK = "network"
    PEER_LOST = "peer_lost"
    COLLECTIVE_TIMEOUT = "collective_timeout"
    COLLECTIVE_MISMATCH = "collective_mismatch"
    SHARED_MEMORY = "shared_memory"
    STORAGE = "storage"
    ENVIRONMENT = "environment"
    USER_ERROR = "user_error"
    NON_FINITE = "non_finite"
    UNKNOWN = "unknown"
    GROWTH = "growth"
    """No fault: the run restarted to use more machines."""

    def __str__(self) -> str:
        return self.value
