"""The package as a new user gets it: from a wheel, outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from testbed import why_no_namespaces

ROOT = Path(__file__).parent.parent


@pytest.mark.ray
def test_the_demo_runs_from_a_built_wheel(tmp_path):
    shutil.copytree(ROOT / "raywatch", tmp_path / "source" / "raywatch", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    options = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "wheel", *options, "--wheel-dir", tmp_path, tmp_path / "source"], check=True)
    subprocess.run([*pip, "install", *options, "--target", tmp_path / "site", *tmp_path.glob("*.whl")], check=True)
    assert list((tmp_path / "site/raywatch/ui/dashboard").rglob("*.html"))

    # Where it can be had, a network with nothing but loopback proves that the demo needs none.
    isolated = [
        "unshare",
        "--net",
        "--pid",
        "--fork",
        "--mount-proc",
        "sh",
        "-c",
        'ip link set lo up; "$@"; exit $?',
        "-",
    ]
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "site"), "RAYWATCH_HOME": str(tmp_path), "COLUMNS": "200"}
    demo = [*([] if why_no_namespaces() else isolated), sys.executable, "-m", "raywatch", "demo"]
    done = subprocess.run(demo, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for words in ("killed by SIGKILL", "in wait_for_a_lock", "steps redone  0", "the same as with no fault"):
        assert words in done.stdout, done.stdout
    first, _, last = done.stdout.split("  loss  ")[-1].split()[:3]
    assert float(last) < 0.75 * float(first)
