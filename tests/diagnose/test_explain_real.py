"""Tracebacks from real processes, so that a torch release which rewords a message is noticed."""

import subprocess
import sys
from pathlib import Path

import pytest

from raywatch.diagnose.explain import explain, explain_exception, explain_together

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, /dev/full and an interface called lo")


@pytest.fixture(scope="module")
def tracebacks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tracebacks")
    subprocess.run([sys.executable, Path(__file__).with_name("failing_ranks.py"), folder], check=True, timeout=350)
    return folder


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("peer_killed.0", "peer_lost"),
        ("peer_raised.0", "peer_lost"),
        ("peer_raised.1", "user_error"),
        ("peer_absent.0", "collective_timeout"),
        ("different_collectives.0", "collective_mismatch"),
        ("different_models.0", "collective_mismatch"),
        ("loader_killed.0", "process_killed"),
        ("loader_bus_error.0", "shared_memory"),
        ("loader_raised.0", "user_error"),
        ("disk_full.0", "storage"),
        ("too_large.0", "host_oom"),
        ("checkpoint_empty.0", "storage"),
        ("checkpoint_cut_early.0", "storage"),
        ("checkpoint_cut_late.0", "storage"),
    ],
)
def test_real_failure(tracebacks, name, cause):
    text = (tracebacks / name).read_text()
    assert explain_exception(text).cause == cause, text
    assert explain(f"(RayTrainWorker pid=71) [rank0]: {line}" for line in text.splitlines()).cause == cause, text


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_the_rank_that_raised_is_blamed_in_either_order(tracebacks, order):
    logs = [(tracebacks / f"peer_raised.{rank}").read_text() for rank in order]
    for finding in (explain(logs), explain_together([log] for log in logs)):
        assert finding.cause == "user_error"
        assert "mat1 and mat2" in finding.evidence[-1]
