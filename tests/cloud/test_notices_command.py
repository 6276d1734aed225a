"""`raywatch notices` on real nodes. It runs only inside a node's namespaces, since it drains whatever Ray it finds."""

import signal
import subprocess
import time

import pytest
from click.testing import CliRunner

from raywatch.ui.cli import main
from testbed import wait_until
from testbed.metadata import NodeMetadata

# Ray ends an idle node as soon as it is drained, which would leave no deadline to look at.
OCCUPY = """
import ray, sys
ray.init()
class Busy: pass
actors = [ray.remote(num_cpus=1)(Busy).remote() for _ in range(3)]
ray.get([actor.__ray_ready__.remote() for actor in actors])
print("busy", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def busy_cluster(cluster):
    driver = cluster.head.popen(["python", "-c", OCCUPY], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert driver.stdout.readline() == b"busy\n"
    yield cluster
    driver.communicate(timeout=120)


def start_watcher(node, *arguments, hangup="--default-signal=HUP", systemd="running"):
    (node.home / "systemctl").write_text(f"#!/bin/sh\necho {systemd}\n")
    (node.home / "systemctl").chmod(0o755)
    argv = ["env", hangup, "raywatch", "notices", *arguments, "--metadata-host", NodeMetadata.host]
    watcher = node.popen(argv, {"PATH": f"{node.home}:{node.env['PATH']}"}, stderr=subprocess.PIPE, text=True)
    assert any("watching" in line for line in watcher.stderr)
    return watcher


def await_deadline(cluster, node):
    return wait_until(lambda: cluster.gcs.ask("draining").get(node.node_id), 120, f"{node} to drain") / 1000


def test_each_clouds_notice_drains_its_own_node(busy_cluster):
    clouds = [["gce", "--notice-s=120"], ["aws"], ["azure"]]
    for drained, (node, arguments) in enumerate(zip(busy_cluster.nodes, clouds, strict=True)):
        metadata = NodeMetadata(node)
        start_watcher(node, *arguments)
        metadata.await_requests(4 if arguments[0] == "gce" else 1)
        assert len(busy_cluster.gcs.ask("draining")) == drained
        before = time.time()
        metadata.preempt(120)
        assert before + 109 <= await_deadline(busy_cluster, node) <= time.time() + 110


def test_a_signal_drains_only_a_machine_that_is_shutting_down(busy_cluster):
    terminated, hung_up, interrupted = busy_cluster.nodes
    watcher = start_watcher(interrupted, "gce", hangup="--ignore-signal=HUP", systemd="stopping")
    second = interrupted.run(["raywatch", "notices", "gce"], {"GCE_METADATA_HOST": NodeMetadata.host}, check=True)
    assert "already runs" in second.stderr
    watcher.send_signal(signal.SIGHUP)
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait(120) == 0
    for sig in (signal.SIGTERM, signal.SIGHUP):
        watcher = start_watcher(interrupted, "gce")
        watcher.send_signal(sig)
        assert watcher.wait(120) == 0
    assert not busy_cluster.gcs.ask("draining")

    # systemd sends a login session both signals, one straight after the other.
    for node, signals in ((terminated, [signal.SIGTERM, signal.SIGHUP]), (hung_up, [signal.SIGHUP])):
        watcher = start_watcher(node, "gce", systemd="stopping")
        for sig in signals:
            watcher.send_signal(sig)
        assert await_deadline(busy_cluster, node) <= time.time()
        assert watcher.wait(120) == 0


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["gce", "--metadata-host=http://127.0.0.1:1"], "no scheme"),
        (["aws", "--metadata-host=127.0.0.1:1", "--notice-s=5"], "gce only"),
        (["gce", "--metadata-host=127.0.0.1:1", "--notice-s=-1"], "--notice-s"),
        (["gcp"], "'gce', 'aws', 'azure'"),
    ],
)
def test_bad_arguments_are_named(arguments, complaint):
    result = CliRunner().invoke(main, ["notices", *arguments])
    assert result.exit_code == 2 and complaint in result.output
