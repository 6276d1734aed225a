"""The test cluster's faults are what they claim to be."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from testbed import Cluster, LocalRay, wait_until
from tests.runs.harness import Run

LISTEN = """
import socket
server = socket.create_server(("", 7000))
print("listening", flush=True)
clients = []
while True:
    clients.append(server.accept())
"""
CONNECT = """
import socket, sys
try:
    socket.create_connection((sys.argv[1], 7000), timeout=float(sys.argv[2]))
    print("connected")
except OSError as error:
    print(type(error).__name__, error.errno)
"""
HOLD_ACTOR = """
import ray, sys
from ray.util import placement_group
ray.init()
class Holder: pass
node = sys.argv[1]
holder = ray.remote(num_cpus=0, label_selector={"ray.io/node-id": node})(Holder).remote()
group = placement_group([{"CPU": 1}])
ray.get(holder.__ray_ready__.remote())
group.wait(120)
print("holding", flush=True)
sys.stdin.read()
"""
SILENCE = "TimeoutError None"


def start(node, code, *arguments, says):
    process = node.popen(["python", "-c", code, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert process.stdout.readline().strip() == says
    return process


def connect(source, address, timeout_s=60):
    return source.run(["python", "-c", CONNECT, address, str(timeout_s)], check=True).stdout.strip()


@pytest.fixture
def machines():
    with Cluster(nodes=2, start_ray=False) as cluster:
        for node in (cluster.head, *cluster.nodes):
            start(node, LISTEN, says="listening")
        yield cluster


def test_wait_until_returns_the_value_or_says_what_it_waited_for():
    assert wait_until(iter([0, None, 7]).__next__, 60, "seven") == 7
    with pytest.raises(TimeoutError, match="for a miracle"):
        wait_until(lambda: False, 0.1, "a miracle")


@pytest.mark.namespaces
class TestMachines:
    def test_each_has_its_own_name_and_scratch_space_and_no_route_out(self, machines):
        a, b = machines.nodes
        name = a.run(["hostname"]).stdout.strip()
        assert name != b.run(["hostname"]).stdout.strip()
        assert b.run(["getent", "hosts", name]).stdout.split()[0] == a.address
        a.run(["touch", "/tmp/ray/mine", "/dev/shm/mine", machines.shared / "ours"], check=True)
        assert b.run(["ls", "/tmp/ray/mine", "/dev/shm/mine", machines.shared / "ours"]).stdout.split() == [
            str(machines.shared / "ours")
        ]
        assert [route.split()[0] for route in a.run(["ip", "route"]).stdout.splitlines()] == ["192.0.2.0/24"]

    @pytest.mark.slow
    def test_a_vanished_node_sends_no_reset_and_no_error(self, machines):
        a, b = machines.nodes
        talk = """
import socket, sys
peer = socket.create_connection((sys.argv[1], 7000), timeout=60)
print("connected", flush=True)
sys.stdin.readline()
peer.settimeout(2)
peer.send(b"hello")
try:
    print(peer.recv(1))
except OSError as error:
    print(type(error).__name__, error.errno)
"""
        talker = start(a, talk, b.address, says="connected")
        listener = b.started[0]
        b.vanish()
        assert listener.returncode == -signal.SIGKILL
        assert talker.communicate("\n")[0].strip() == SILENCE
        assert connect(machines.head, b.address, 4) == SILENCE  # a failed ARP lookup would show after 3 s
        assert machines.nodes == [a]
        assert machines.top_up(2)[0].address not in (a.address, b.address)

    def test_a_cut_is_silent_until_mended(self, machines):
        a, b = machines.nodes
        b.cut()
        assert connect(a, b.address, 0.5) == connect(b, a.address, 0.5) == SILENCE
        b.mend()
        assert connect(a, b.address) == "connected"

    def test_a_cut_between_two_nodes_spares_the_head(self, machines):
        a, b = machines.nodes
        machines.cut_between(a, b)
        assert connect(a, b.address, 0.5) == connect(b, a.address, 0.5) == SILENCE
        assert connect(a, machines.head.address) == connect(b, machines.head.address) == "connected"
        machines.mend_between(a, b)
        assert connect(a, b.address) == "connected"

    def test_signals_reach_the_real_process_by_either_id(self, machines):
        node = machines.nodes[0]
        code = "import os, time; print(os.getpid(), flush=True); time.sleep(300)"
        inner, outer = (node.popen(["python", "-c", code], stdout=subprocess.PIPE) for _ in range(2))
        pid = int(inner.stdout.readline())
        node.signal(pid, signal.SIGUSR1)
        assert inner.wait(60) == -signal.SIGUSR1
        with pytest.raises(ProcessLookupError):
            node.signal(pid, signal.SIGKILL)
        outer.stdout.readline()
        outer.terminate()
        assert outer.wait(60) == -signal.SIGTERM

    def test_two_clusters_do_not_see_each_other(self, machines):
        with Cluster(nodes=1, start_ray=False) as other:
            assert other.head.address == machines.head.address
            assert connect(other.nodes[0], other.head.address).startswith("ConnectionRefusedError")


@pytest.mark.parametrize(
    "cluster_code",
    [
        pytest.param("Cluster(nodes=1, start_ray=False)", marks=pytest.mark.namespaces, id="namespaces"),
        pytest.param(
            "os.environ.update(RAYWATCH_NO_NAMESPACES='1') or LocalRay(1)", marks=pytest.mark.ray, id="loopback"
        ),
    ],
)
def test_everything_dies_with_the_process_that_owns_the_cluster(cluster_code):
    code = f"""
import os, sys
from testbed import Cluster, LocalRay
with {cluster_code} as cluster:
    cluster.head.popen(["sleep", "300"])
    print(cluster.shared.parent, flush=True)
    sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parent.parent, **pipes) as owner:
        scratch = Path(owner.stdout.readline().strip())
        descendants = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    assert scratch.name.startswith("testbed-") and len(descendants) >= 4

    def ended(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(ended, descendants)), 120, "the cluster's processes to end")
    shutil.rmtree(scratch)


def test_reset_undoes_every_fault(cluster):
    lost, preempted, cut = cluster.nodes
    odd = cluster.add_node(cpus=2, resources={"disk": 1}, labels={"zone": "b"})
    start(cluster.head, HOLD_ACTOR, preempted.node_id, says="holding")
    preempted.drain(300)
    assert preempted.node_id in cluster.gcs.ask("draining")
    lost.vanish()
    cut.cut()

    cluster.reset()

    assert len(cluster.nodes) == 3 and not {lost, preempted, odd} & set(cluster.nodes)
    assert cluster.gcs.ask("nodes") == {node.address: node.node_id for node in (cluster.head, *cluster.nodes)}
    visit_all = """
import ray, socket
ray.init()
name = ray.remote(lambda: socket.gethostname())
alive = [node["NodeID"] for node in ray.nodes() if node["Alive"] and "CPU" in node["Resources"]]
print(*ray.get([name.options(label_selector={"ray.io/node-id": node}).remote() for node in alive]))
"""
    names = cluster.head.run(["python", "-c", visit_all], check=True).stdout.split()
    assert sorted(names) == sorted(node.name for node in cluster.nodes)
    wait_until(lambda: not cluster.leftovers(), 120, "the killed driver's actor to go")


def check_leftovers(ray):
    wait_until(lambda: not ray.leftovers(), 120, "an idle cluster")
    driver = start(ray.head, HOLD_ACTOR, ray.head.node_id, says="holding")
    found = ray.leftovers()
    assert {line.split()[0] for line in found} == {"actor", "placement", "process"}
    assert any("ray::Holder" in line for line in found)
    driver.communicate("")
    wait_until(lambda: not ray.leftovers(), 120, "the driver's actor and group to go")


def test_a_wait_fails_with_the_drivers_error_when_that_has_died(local_ray):
    with pytest.raises(AssertionError, match=r"(?s)the driver ended, with status 1, before step 1.*no_such_job"):
        Run(local_ray, "no_such_job").wait_for_step()


def test_leftovers_are_found(local_ray):
    check_leftovers(local_ray)


@pytest.mark.ray
def test_without_namespaces_ray_listens_on_loopback_only(monkeypatch):
    monkeypatch.setenv("RAYWATCH_NO_NAMESPACES", "1")
    with LocalRay(cpus=1) as ray:
        check_leftovers(ray)
        pids = ray.head.processes()
        listening = {s.laddr.ip for s in psutil.net_connections() if s.pid in pids and s.status == psutil.CONN_LISTEN}
    assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not any(psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE for pid in pids)


def test_ray_has_nowhere_to_send_a_usage_report(local_ray):
    code = "from ray._common.usage import usage_lib; print(repr(usage_lib._usage_stats_report_url()))"
    assert local_ray.head.run(["python", "-c", code], check=True).stdout.strip() == "''"
