"""What the machine image brings to the rehearsal: its Python, and its login shell.

`python -m tests.launcher.image PYTHON` runs cluster.yaml's set-up commands with that Python in place of the image's,
and with `.venv-image` as the home folder. They download packages, so `make image` does this before the tests.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
HOME = ROOT / ".venv-image"
PYTHON_VERSION = "3.12"
GIB_PROFILE = """
export NCCL_NET=gIB NCCL_CROSS_NIC=0 NCCL_TUNER_CONFIG_PATH=/usr/local/gib/configs/tuner_config_a3u.txtpb
export LD_LIBRARY_PATH=/usr/local/gib/lib64:/usr/local/cuda/lib64
"""


def virtualenv():
    """The one that the set-up commands made, or else that of the tests."""
    return HOME / "raywatch-venv" if (HOME / "complete").exists() else Path(sys.prefix)


def give_login_profile(node):
    """A mount that only this node sees."""
    folder = node.home / ".profile.d"
    folder.mkdir()
    (folder / "nccl_env.sh").write_text(GIB_PROFILE)
    node.run(["mount", "-n", "--bind", folder, "/etc/profile.d"], check=True)


def set_up(python):
    if f"Python {PYTHON_VERSION}." not in subprocess.check_output([python, "--version"], text=True):
        raise SystemExit(f"{python} is not Python {PYTHON_VERSION}, which the image has")
    subprocess.run([python, "-c", "import ensurepip"], check=True)  # or the commands would call apt on this machine
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    shutil.rmtree(HOME, ignore_errors=True)
    for target, source in config["file_mounts"].items():
        target = HOME / target.removeprefix("~/")
        target.parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(ROOT / source, target)
    # This user's settings and caches for pip and uv stay in force.
    folders = {"XDG_CACHE_HOME": str(Path.home() / ".cache"), "XDG_CONFIG_HOME": str(Path.home() / ".config")}
    env = {**folders, **os.environ, "HOME": str(HOME)}
    for command in config["setup_commands"] + config["head_setup_commands"]:
        subprocess.run(["bash", "-c", command.replace("/usr/bin/python3", python)], env=env, cwd=HOME, check=True)
    (HOME / "complete").touch()


if __name__ == "__main__":
    set_up(sys.argv[1])
