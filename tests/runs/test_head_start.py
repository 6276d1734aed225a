"""A restart is spared the function's imports and its compiling."""

import os
import zipfile

import pytest

from testbed import LocalRay
from tests.ray_train.early_imports import install
from tests.runs.faults import Fault
from tests.runs.harness import Run, assert_nothing_left

IN_TRIAL = "os.readlink('/proc/self/fd/1') == os.devnull"
GRADIENT = [2.0 * n for n in range(8)]


def restart_with(local, packages, **scaling):
    """The worker is killed once an understudy has imported the last package. Returns what each attempt saw."""
    folder = local.shared / f"packages-{len(list(local.shared.iterdir()))}"
    packages = {**packages, "last": f"EARLY and not {IN_TRIAL} and open('{folder}/ready', 'a').write(str(os.getpid()))"}
    site = install(folder, {name: code.replace("FOLDER", str(folder)) for name, code in packages.items()})
    run = Run(
        local,
        "head_start.imports",
        [Fault("kill", 0)],
        linger=True,
        workers=1,
        config={"packages": list(packages)},
        scaling={"use_gpu": True, **scaling},
        worker_env={"PYTHONPATH": os.pathsep.join([str(site), os.environ["PYTHONPATH"]])},
    )
    ready = run.wait(lambda: (folder / "ready").exists() and (folder / "ready").read_text(), "the early imports")
    run.hurry()
    run.value()
    first, second = run.lines("seen")
    assert [cause for cause, _, _ in run.story] == ["process_killed"] and not run.warnings
    assert (first["early"], second["pid"], second["world"]) == ([], int(ready), first["world"])
    assert_nothing_left(local)
    return second, folder


def test_the_understudy_of_a_worker_with_two_gpus_imports_all_that_is_harmless(local_ray):
    packages = {
        "reads_all": "VALUE = [name for name in os.environ if name.startswith('NETWORKX_')]",
        "plain": "",
        "needs_setuptools": "import setuptools",
        "reads_home": "VALUE = os.environ.get('HF_HOME')",
        "reads_rank": "VALUE = os.environ.get('RANK')",
        "draws": "VALUE = random.random()",
        "fails": "assert not EARLY",
        "crashes": "EARLY and os.kill(os.getpid(), signal.SIGKILL)",
        # As if the trial had run on another kind of node.
        "passes_its_trial": f"if EARLY and not {IN_TRIAL}: os.mkdir('FOLDER/killed'); os.kill(os.getpid(), 9)",
    }
    seen, folder = restart_with(local_ray, packages, resources_per_worker={"GPU": 2})
    assert (folder / "killed").exists()
    assert seen["early"] == ["reads_all", "plain", "needs_setuptools", "last"]
    assert seen["world"][0][3:5] == ["/data", "0"]
    assert seen["world"][2][:2] == [[0, 1], "0,1"]


def compile_twice(cluster, fault, **spec):
    """The fault comes once the bundle has the forward and the backward graph. Returns what each attempt saw."""
    run = Run(cluster, "head_start.compiles", [fault], linger=True, workers=1, **spec)

    def saved():
        """AOT autograd's entry is made last."""
        bundles = run.path.glob("raywatch/compiled/*/*.zip")
        return any(b"aot_autograd" in zipfile.ZipFile(each).read("artifacts") for each in bundles)

    run.wait(lambda: run.lines("seen") and saved(), "the bundle")
    run.hurry()
    run.value()
    first, second = run.lines("seen")
    assert first["was_empty"] and second["was_empty"]
    assert all("at step 0: it works at" in each for each in run.warnings), "only a long compile is worth a warning"
    assert first["gradient"] == second["gradient"] == GRADIENT
    assert [(each["hits"], each["misses"]) for each in (first, second)] == [(0, 2), (2, 0)]
    return first, second


def test_a_compile_on_a_new_node_is_a_cache_hit(cluster):
    first, second = compile_twice(cluster, Fault("vanish", 0), config={"cache": "/tmp/ray/compiled"})
    assert first["node"] != second["node"]
    assert first["compiler_ran"] and not second["compiler_ran"]


@pytest.fixture
def gpu_ray():
    with LocalRay(cpus=4, gpus=1) as local:
        yield local


@pytest.mark.gpu
@pytest.mark.ray
def test_a_package_that_starts_cuda_is_left_to_the_function(gpu_ray):
    packages = {
        "asks_for_any_gpu": "import torch; VALUE = torch.cuda.is_available()",
        "makes_a_tensor": "import torch; VALUE = torch.ones(2, device='cuda').sum().item()",
        "starts_the_driver": "import ctypes; VALUE = ctypes.CDLL('libcuda.so.1').cuInit(0)",
    }
    seen, _ = restart_with(gpu_ray, packages)
    assert seen["early"] == ["asks_for_any_gpu", "last"]
    assert seen["world"][0][:3] == [True, 2.0, 0]


@pytest.mark.gpu
@pytest.mark.ray
def test_tritons_kernels_come_back_into_an_empty_cache(gpu_ray):
    config = {"cache": str(gpu_ray.shared / "compiled"), "each_attempt": True, "device": "cuda"}
    first, second = compile_twice(gpu_ray, Fault("kill", 0), config=config, scaling={"use_gpu": True})
    assert first["cubins"] and second["cubins"]
