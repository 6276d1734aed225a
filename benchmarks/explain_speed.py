"""Measures `raywatch explain` on long logs that end in a failure: python benchmarks/explain_speed.py [MEGABYTES]"""

import json
import os
import subprocess
import sys
import time

FAILURE = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
WARNING = "WARNING upload failed: Connection reset by peer, retrying"


def training_lines() -> list[str]:
    return [
        f"(RayTrainWorker pid={4000 + step % 8}, ip=192.0.2.7) step {step} loss {1 / step:.4f} lr 3e-4 51234 tokens/s"
        for step in range(1, 10_001)
    ]


def bodies() -> dict[str, str]:
    lines = training_lines()
    return {
        "plain text": "\n".join(lines) + "\n",
        "a handled error every 100 lines": "".join(
            (line if number % 100 else WARNING) + "\n" for number, line in enumerate(lines)
        ),
        "JSON lines": "".join(json.dumps({"level": "INFO", "message": line}) + "\n" for line in lines),
        "one endless line": " ".join(lines) + " ",
    }


def measure(name: str, body: bytes, megabytes: int) -> None:
    """Pipe the log in, so that the disk plays no part."""
    started = time.monotonic()
    command = [sys.executable, "-m", "raywatch", "explain", "--json"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdin and process.stdout
        repeats = round(megabytes * 1e6 / len(body))
        for _ in range(repeats):
            process.stdin.write(body)
        process.stdin.write(FAILURE.encode())
        process.stdin.close()
        cause = json.load(process.stdout)["cause"]
        _, _, usage = os.wait4(process.pid, 0)
    assert cause == "gpu_oom", cause
    size_mb, cpu_s = repeats * len(body) / 1e6, usage.ru_utime + usage.ru_stime
    print(
        f"{name:32} {size_mb:6.0f} MB {time.monotonic() - started:7.2f} s {cpu_s:7.2f} CPU s "
        f"{size_mb / cpu_s:5.0f} MB per CPU s {usage.ru_maxrss / 1024:4.0f} MB peak"
    )


if __name__ == "__main__":
    measure("start-up", b"\n", 0)
    for name, body in bodies().items():
        measure(name, body.encode(), int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
