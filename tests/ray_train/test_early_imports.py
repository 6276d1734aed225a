"""What an understudy imports ahead, and that the function cannot tell."""

import json
import subprocess
import sys

import pytest

from raywatch.node import procfs
from raywatch.ray_train.imports import guard, origins
from tests.ray_train.early_imports import HARMLESS, LEFT_ALONE


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    argv = [sys.executable, "-m", "tests.ray_train.early_imports", tmp_path_factory.mktemp("imports")]
    return json.loads(subprocess.check_output(argv))


@pytest.mark.slow
def test_all_harmless_packages_are_imported_ahead_and_no_other(outcome):
    assert outcome["early"] == list(HARMLESS), outcome["skipped"]
    assert outcome["skipped"].keys() == LEFT_ALONE.keys() - {"from_a_folder"}


@pytest.mark.slow
def test_the_function_sees_what_it_would_have_after_a_cold_start(outcome):
    assert outcome["warm"] == outcome["cold"]
    values = outcome["warm"][0]
    assert (values["reads_rank"], values["needs_reads_home"], values["reads_on_resume"]) == ("1", "/data", "1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "why"),
    [
        ("reads_home", "reads HF_HOME"),
        ("needs_reads_home", "imports reads_home"),
        ("draws", "draws or seeds random numbers"),
        ("fails", "fails: AssertionError()"),
        ("crashes", "hangs or ends the process"),
        ("hangs", "hangs or ends the process"),
    ],
)
def test_each_is_skipped_for_its_own_reason(outcome, package, why):
    assert outcome["skipped"][package] == why


@pytest.mark.parametrize(
    ("file", "installed"),
    [
        (pytest.__file__, True),
        (json.__file__, True),
        ("/tmp/ray/s/runtime_resources/pip/1/virtualenv/lib/python3.11/site-packages/peft/__init__.py", True),
        ("/tmp/ray/s/runtime_resources/working_dir_files/_ray_pkg_1/model.py", False),
        ("/tmp/ray/s/runtime_resources/py_modules_files/_ray_pkg_2/tools/__init__.py", False),
        (__file__, False),
    ],
)
def test_the_users_own_files_are_told_from_installed_ones(file, installed):
    assert origins.is_installed(file) is installed


def test_variables_that_a_source_may_set_are_found(tmp_path):
    source = 'os.environ["A"] = x\nos.environ.setdefault("B", "1")\nif os.environ["C"] == "1": os.getenv("D")'
    (tmp_path / "train.py").write_text(source)
    assert origins.variables_set_in([str(tmp_path / "train.py")]) == {"A", "B"}


def test_a_native_library_that_knows_a_variables_name_is_taken_to_read_it():
    import numpy  # noqa: F401

    blas = {path for path in procfs.libraries() if "openblas" in path}
    assert guard._named_in(blas, {"OPENBLAS_NUM_THREADS", "HF_HOME"}) == "OPENBLAS_NUM_THREADS"
    assert guard._named_in(blas, {"HF_HOME"}) is None
