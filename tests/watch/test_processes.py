import os
import select
import signal
import socket

import pytest

from raywatch.diagnose.evidence import Activity, Exit
from raywatch.node import procfs
from raywatch.sentinel.hidden_work import QueueTime
from raywatch.sentinel.processes import ProcessTree
from testbed import wait_until
from tests.watch.scripts import start_fixture, state  # noqa: F401

IDLE = "say(0); input()"
BURN = """
    def burn(seconds):
        end = time.thread_time() + seconds
        while time.thread_time() < end: pass
"""
KERNEL = tuple(int(part) for part in os.uname().release.split(".")[:2])


def watch(script):
    script.hear()
    return ProcessTree(script.pid)


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("os._exit(0)", Exit(None, 0)),
        ("sys.exit(3)", Exit(None, 3)),
        ("os.kill(os.getpid(), signal.SIGKILL)", Exit(signal.SIGKILL, None)),
        ("os.kill(os.getpid(), signal.SIGTERM)", Exit(signal.SIGTERM, None)),
    ],
)
@pytest.mark.parametrize("reaped", [False, True])
def test_an_exit_is_read_before_and_after_the_parent_reaps(start, ending, expected, reaped):
    script = start(f"{IDLE}; {ending}")
    tree = watch(script)
    assert (tree.exit(), tree.gone()) == (None, False)
    assert not select.select([tree], [], [], 0)[0]

    script.tell()
    assert select.select([tree], [], [], 120)[0]
    if reaped:
        script.wait()
    assert tree.exit() == (Exit(None, None) if reaped and KERNEL < (6, 15) else expected)
    assert tree.gone()


def test_a_process_that_went_before_it_was_watched(start):
    script = start("pass")
    script.wait()
    tree = ProcessTree(script.pid)
    assert (tree.sample(True), tree.children(), tree.exit()) == (Activity(0, 0), (), Exit(None, None))
    tree.kill()
    assert tree.gone()


def test_a_kernel_without_pidfds(start, monkeypatch):
    monkeypatch.setattr("raywatch.sentinel.pidfd._OPEN", -1)  # No such system call.
    tree = watch(start(IDLE))
    assert tree.fileno() is None
    tree.kill()
    assert wait_until(tree.exit) == Exit(signal.SIGKILL, None)


def test_a_zombie_with_a_living_thread_has_not_ended(start):
    script = start("""
        import ctypes
        ctypes.CDLL(None).prctl(15, b"a) Z (b 1")  # a name that misleads a careless parser
        threading.Thread(target=time.sleep, args=(1000,)).start()
        say(0); input(); ctypes.CDLL(None).pthread_exit(0)
    """)
    tree = watch(script)
    script.tell()
    wait_until(lambda: state(script.pid) == "Z")
    assert (tree.exit(), tree.gone()) == (None, False)
    tree.kill()
    wait_until(tree.gone)


@pytest.mark.parametrize(
    ("counted", "killer", "expected"), [(True, "kernel", True), (False, "kernel", False), (True, "tree", False)]
)
def test_a_kill_is_oom_only_if_the_kernel_counted_one(start, tmp_path, monkeypatch, counted, killer, expected):
    assert b"oom_kill " in procfs.read(procfs.oom_counter_path(os.getpid()))
    counter = tmp_path / "memory.oom_control"
    counter.write_text("oom_kill_disable 0\nunder_oom 0\noom_kill 4\n")
    monkeypatch.setattr(procfs, "oom_counter_path", lambda pid: str(counter))
    script = start(IDLE)
    tree = watch(script)
    counter.write_text(f"oom_kill_disable 0\nunder_oom 0\noom_kill {4 + counted}\n")
    tree.sample()  # The victim takes a while to die.
    (tree if killer == "tree" else script).kill()
    assert wait_until(tree.exit) == Exit(signal.SIGKILL, None, oom_killed=expected)


def test_kill_reaches_stopped_orphaned_and_detached_descendants_and_nobody_else(start):
    bystander = start(IDLE)
    script = start("""
        def child(first=lambda: None):
            if os.fork() == 0:
                first(); say(os.getpid()); time.sleep(1000)
        say(0); input()
        child(child)
        child(os.setsid)
        threading.Thread(target=lambda: (child(), time.sleep(1000))).start()
        child(lambda: os.fork() and os._exit(0))
        time.sleep(1000)
    """)
    tree = watch(script)
    script.tell()
    pids = [script.hear() for _ in range(5)]
    os.kill(pids[0], signal.SIGSTOP)
    tree.kill()
    wait_until(tree.gone)
    assert {state(pid) for pid in [script.pid, *pids]} <= {None, "Z"}
    assert bystander.poll() is None


def test_children_never_seen_are_found_after_the_worker_has_died(start):
    script = start(f"{IDLE}\nif os.fork() == 0: say(os.getpid()); time.sleep(1000)")
    tree = watch(script)
    script.tell()
    orphan = script.hear()
    script.wait()
    assert not tree.gone()
    tree.kill()
    wait_until(tree.gone)
    assert state(orphan) in (None, "Z")


def test_a_process_that_took_over_the_number_is_left_alone(start):
    script = start(f"{IDLE}; say('alive')")
    script.hear()
    now = procfs.stat(script.pid)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(procfs, "stat", lambda pid: now._replace(started=now.started - 1))
        tree = ProcessTree(script.pid)
    tree.kill()
    assert tree.gone()
    script.tell()
    assert script.hear() == "alive"


def test_stopped_children_are_named(start):
    script = start("say(subprocess.Popen(['sleep', '1000']).pid); input()")
    child = script.hear()
    tree = ProcessTree(script.pid)
    assert tree.children() == (child,)
    assert tree.sample().stopped == ()
    os.kill(child, signal.SIGSTOP)
    assert not wait_until(lambda: (activity := tree.sample()).stopped == (child,) and activity).traced


def test_a_debugger_is_not_a_stop(start):
    script = start("""
        import ctypes
        if os.fork() == 0:
            say(ctypes.CDLL(None).ptrace(0, 0, 0, 0))  # PTRACE_TRACEME
            os.kill(os.getpid(), signal.SIGSTOP)
        input()
    """)
    if script.hear() != 0:
        pytest.skip("ptrace is denied here")
    tree = ProcessTree(script.pid)
    wait_until(lambda: tree.sample().traced)
    assert tree.sample().stopped == ()


@pytest.mark.parametrize("seen_alive", [True, False])
def test_a_childs_work_counts_once_and_stays_counted(start, seen_alive):
    script = start(f"""{BURN}
    {IDLE}
    if os.fork() == 0:
        burn(0.3); open("/dev/null", "wb").write(bytes(10_000_000))
        {IDLE}; os._exit(0)
    os.wait(); {IDLE}
    """)
    tree = watch(script)
    samples = [tree.sample()]
    script.tell()
    script.hear()
    if seen_alive:
        assert tree.children()
        samples.append(tree.sample())
        assert samples[1].cpu_s - samples[0].cpu_s > 0.25
    script.tell()
    script.hear()
    samples += [tree.sample(), tree.sample(True), tree.sample()]
    assert 0.25 < samples[-1].cpu_s - samples[0].cpu_s < 0.55
    assert 10e6 <= samples[-1].io_bytes - samples[0].io_bytes < 15e6

    script.kill()
    script.wait()
    samples.append(tree.sample(True))
    for totals in ([sample.cpu_s for sample in samples], [sample.io_bytes for sample in samples]):
        assert totals == sorted(totals)


def test_an_upload_counts_only_for_its_own_process_and_only_when_thorough(start):
    with socket.create_server(("127.0.0.1", 0)) as server:
        script = start(
            """
            import socket
            link = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
            while True:
                say(0); input(); link.sendall(bytes(5_000_000)); link.recv(1)
            """,
            server.getsockname()[1],
        )
        tree, bystander = watch(script), watch(start(IDLE))
        link, _ = server.accept()

    def upload(thorough):
        before = [each.sample(thorough).io_bytes for each in (tree, bystander)]
        script.tell()
        assert len(link.recv(5_000_000, socket.MSG_WAITALL)) == 5_000_000
        link.send(b".")
        script.hear()
        after = [each.sample(thorough).io_bytes for each in (tree, bystander)]
        return [round((new - old) / 1e6) for old, new in zip(before, after, strict=True)]

    with link:
        assert [upload(False), upload(True), upload(False), upload(True)] == [[0, 0], [5, 0], [0, 0], [5, 0]]


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="this kernel does not count queueing")
def test_on_a_crowded_cpu_a_working_thread_counts_its_queueing_and_idle_threads_do_not(start):
    pin = f"    os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])\n"
    idle = start(f"""{pin}
    def tick():
        while True: time.sleep(0.01)
    for _ in range(50): threading.Thread(target=tick, daemon=True).start()
    {IDLE}
    """)
    rivals = [start(f"{pin}    {IDLE}\n    while True: pass") for _ in range(2)]
    worker = start(f"{pin}{BURN}\n    {IDLE}; burn(0.4); {IDLE}")
    trees = [watch(script) for script in (worker, idle, *rivals)]
    for rival in rivals:
        rival.tell()

    def queued_s(pid):
        threads = procfs.numbers_in(f"/proc/{pid}/task")
        return sum(int(procfs.read(f"/proc/{pid}/task/{tid}/schedstat").split()[1]) for tid in threads) / 1e9

    counter = QueueTime()
    counter.added_s([idle.pid])
    idle_before, worker_before = queued_s(idle.pid), trees[0].sample(True).cpu_s
    worker.tell()
    worker.hear()
    assert trees[0].sample(True).cpu_s - worker_before > 0.4 * 1.5
    assert counter.added_s([idle.pid]) < (queued_s(idle.pid) - idle_before) / 20
