"""The warning about a spot VM that nobody watches."""

import subprocess
import sys

import pytest

from raywatch.cloud import presence


@pytest.fixture(autouse=True)
def machine(server, tmp_path, monkeypatch):
    """A machine that is not evidently GCE, and on which even the default metadata address is the loopback server."""
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.delenv("GCE_METADATA_HOST", raising=False)
    monkeypatch.setattr(presence, "LINK_LOCAL_HOST", server.host)
    monkeypatch.setattr(presence, "_PRODUCT_NAME", tmp_path / "product_name")


@pytest.mark.parametrize("product", [None, b"PowerEdge R750\n", b"\xff\xfe"])
def test_nothing_is_sent_from_other_machines(product, server, tmp_path):
    if product:
        (tmp_path / "product_name").write_bytes(product)
    assert presence.missing_watcher() is None
    assert not server.requests


def test_only_a_spot_vm_is_warned(server, tmp_path):
    (tmp_path / "product_name").write_text("Google Compute Engine\n")
    assert "raywatch notices gce" in presence.missing_watcher()
    server.set_gce("scheduling/preemptible", "FALSE")
    assert presence.missing_watcher() is None


def test_a_failing_metadata_server_gives_no_warning(server, monkeypatch):
    monkeypatch.setenv("GCE_METADATA_HOST", server.host)
    server.mishaps.append((503, ""))
    assert presence.missing_watcher() is None and server.requests


def test_the_warning_comes_back_when_the_watcher_is_killed(server, monkeypatch):
    monkeypatch.setenv("GCE_METADATA_HOST", server.host)
    code = "from raywatch.cloud.presence import claim; print(claim(), flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"True\n"
        assert presence.missing_watcher() is None
        assert not presence.claim()
        holder.kill()
    assert presence.missing_watcher()


def test_it_is_light_enough_for_the_sentinel():
    code = "import sys, raywatch.cloud.presence; print({'ray', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
