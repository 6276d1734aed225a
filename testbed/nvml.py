"""A stand-in for NVIDIA's management library, for the real pynvml to load on a machine without a GPU.

    nvml = StandInNvml(folder, gpus=2)
    subprocess.Popen(command, env={**os.environ, **nvml.environ})
    nvml.set(0, utilization=100, tensor_activity=0)
    nvml.xid(1, 79)

Every process that loads it from one folder sees the same GPUs.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

DRIVER = -1
"""In place of a GPU's index, for `error` and `blocked` in NVML's own start."""

HEALTHY = {
    "utilization": 0,
    "memory_utilization": 0,
    "tensor_activity": 0,
    "power_mw": 70_000,
    "power_limit_mw": 700_000,
    "memory_used": 1 << 30,
    "memory_total": 80 << 30,
    "throttling": 0,  # NVML's bits
    "ecc_errors": 0,
    "remap_pending": 0,
    "remap_failed": 0,
    "recovery_action": 0,  # NVML's number for what the driver wants done
    "error": 0,  # an NVML error code for every reading to return
    "blocked": 0,  # readings do not return while this is set
}


def why_no_stand_in() -> str | None:
    return None if shutil.which("cc") else "needs a C compiler (cc) to build the stand-in for NVML"


class StandInNvml:
    def __init__(self, folder: str | Path, gpus: int = 1, old_driver: bool = False) -> None:
        """Compile into `folder`. An `old_driver` lacks the calls for tensor activity and clock events."""
        folder = Path(folder).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        self._control, self._xids = folder / "control", folder / "xids"
        self._gpus = gpus
        self._xids.touch()
        self.reset()

        flags = [f"-DCONTROL={json.dumps(str(self._control))}", f"-DXIDS={json.dumps(str(self._xids))}"]
        flags += ["-DOLD_DRIVER"] if old_driver else []
        flags += ["-Wl,-soname,libnvidia-ml.so.1"]  # By this it is found in a process that the fork server has made.
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", *flags, "-o", folder / "libnvidia-ml.so.1", source], check=True)
        search = [str(folder), os.environ.get("LD_LIBRARY_PATH", "")]
        self.environ = {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, search))}

    def reset(self) -> None:
        """Make every GPU healthy and idle."""
        self._values: dict[int, dict[str, float | None]] = {gpu: {**HEALTHY} for gpu in range(self._gpus)}
        self._values[DRIVER] = {"count": self._gpus}
        self._write()

    def set(self, gpu: int, **values: float | None) -> None:
        """Change readings, named as in `HEALTHY`. None makes one unsupported."""
        if unknown := values.keys() - HEALTHY.keys():
            raise ValueError(f"The stand-in has no reading {sorted(unknown)}; it has {sorted(HEALTHY)}")
        self._values[gpu].update(values)
        self._write()

    def xid(self, gpu: int, number: int) -> None:
        """Raise an Xid event in the processes that are listening by now."""
        with self._xids.open("a") as file:
            file.write(f"{gpu} {number}\n")

    @staticmethod
    def uuid(gpu: int) -> str:
        return f"GPU-{gpu:08x}-0000-0000-0000-000000000000"

    def _write(self) -> None:
        lines = [
            f"{gpu} {name} {float(value)}\n"
            for gpu, values in self._values.items()
            for name, value in values.items()
            if value is not None
        ]
        draft = self._control.with_suffix(".new")
        draft.write_text("".join(lines))
        draft.replace(self._control)
