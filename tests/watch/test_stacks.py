import signal
import threading

import pytest

from raywatch.diagnose.stacks import format_stacks, user_frame
from raywatch.node import procfs, stacks
from raywatch.sentinel.processes import ProcessTree
from testbed import wait_until
from tests.watch.scripts import start_fixture, state  # noqa: F401

# The file and function are named as Ray's are, since a signal's dump has no thread names to go by.
WORKER = """
    import ctypes, multiprocessing
    from raywatch.node import stacks
    class Data:
        def __getitem__(self, index):
            say(os.getpid()); time.sleep(1000)
    def größe():
        say(0); ctypes.PyDLL(None).sleep(1000) if sys.argv[2] == "gil" else time.sleep(1000)
        größe()  # A signal cuts the C call short.
    def _run_target():
        if sys.argv[2] == "loader":
            multiprocessing.get_context("fork").Process(target=Data().__getitem__, args=(0,)).start()
            say(subprocess.Popen(["sleep", "1000"]).pid)
        größe()
    stacks.allow(sys.argv[1])
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    threading.Thread(target=_run_target, name="TrainingThread(train)").start()
    time.sleep(1000)
"""


def use_py_spy(monkeypatch, folder, body):
    (folder / "py-spy").write_text(f"#!/bin/sh\n{body}\n")
    (folder / "py-spy").chmod(0o755)
    monkeypatch.setattr(stacks, "_find_py_spy", lambda: str(folder / "py-spy"))


@pytest.fixture(params=["py-spy", "ptrace denied", "no py-spy"])
def read(request, tmp_path, monkeypatch):
    if request.param == "no py-spy":
        monkeypatch.setattr(stacks, "_find_py_spy", lambda: None)
    if request.param == "ptrace denied":
        use_py_spy(monkeypatch, tmp_path, "echo 'Permission Denied' >&2; exit 1")
    return lambda pid: stacks.read_stacks(pid, ProcessTree(pid).children(), tmp_path, timeout_s=120)


@pytest.fixture
def worker(start, tmp_path):
    return lambda mode: start(WORKER, tmp_path, mode, name="thread_runner.py")


@pytest.mark.parametrize("mode", ["asleep", "gil", "stopped"])
def test_the_training_threads_line_is_found(worker, read, mode):
    script = worker(mode)
    script.hear()
    if mode == "stopped":
        script.send_signal(signal.SIGSTOP)
        wait_until(lambda: state(script.pid) == "T")
    for _ in range(2):
        found = read(script.pid)
        assert [stack.training for stack in found] == [True, False, False]
        assert ("größe", 10) in [(frame.function, frame.line) for frame in found[0].frames]
        assert user_frame(found[0]).file.endswith("/thread_runner.py")
        wait_until(lambda: (state(script.pid) == "T") == (mode == "stopped"))
    assert script.poll() is None


def test_a_loader_child_shows_its_own_frames_and_other_programs_are_unharmed(worker, read):
    script = worker("loader")
    pids = {script.hear() for _ in range(3)} - {0}
    (child,) = [stack for stack in read(script.pid) if stack.child]
    assert (child.pid in pids, child.training) == (True, False)
    assert [frame.function for frame in child.frames][:2] == ["run", "__getitem__"]
    assert not {state(pid) for pid in pids} & {None, "Z"}


def test_a_process_that_has_gone_has_no_stacks(worker, read):
    script = worker("asleep")
    script.kill()
    script.wait()
    assert read(script.pid) == ()


@pytest.mark.skipif(int(procfs.read("/proc/sys/kernel/yama/ptrace_scope") or 0) > 0, reason="Yama restricts ptrace")
def test_py_spy_needs_no_preparation(start, tmp_path):
    script = start("def wait(): say(0); input()\nwait()")
    script.hear()
    found = stacks.read_stacks(script.pid, (), tmp_path, timeout_s=120)
    assert [frame.function for frame in found[0].frames][:2] == ["<module>", "wait"]


def test_a_py_spy_that_hangs_is_given_up_on(worker, tmp_path, monkeypatch):
    script = worker("asleep")
    script.hear()
    use_py_spy(monkeypatch, tmp_path, "exec sleep 1000")
    assert wait_until(lambda: stacks.read_stacks(script.pid, (), tmp_path, timeout_s=1))[0].training


def test_the_users_own_handler_is_kept_and_never_triggered(start, tmp_path, monkeypatch):
    script = start(
        """
        from raywatch.node import stacks
        calls = []
        signal.signal(signal.SIGUSR2, lambda *_: calls.append(1))
        stacks.allow(sys.argv[1]); say(0); input()
        os.kill(os.getpid(), signal.SIGUSR2); say(len(calls))
        """,
        tmp_path,
    )
    script.hear()
    monkeypatch.setattr(stacks, "_find_py_spy", lambda: None)
    assert stacks.read_stacks(script.pid, (), tmp_path) == ()
    script.tell()
    assert script.hear() == 1


def test_own_stacks():
    entered, done = threading.Event(), threading.Event()

    def train():
        entered.set()
        done.wait()

    threading.Thread(target=train, name="TrainingThread(train)").start()
    entered.wait()
    found = stacks.own_stacks()
    done.set()
    assert (found[0].training, user_frame(found[0]).function) == (True, "train")
    assert "in train\n" in format_stacks({0: found})
