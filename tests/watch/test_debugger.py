"""The debugger as users meet it: a client on a real terminal, and a rank in another process."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pexpect
import pytest

from testbed import wait_until
from tests.watch import debugger_rank

PROMPT = "(Pdb) "
PROGRAM = [sys.executable, debugger_rank.__file__]

HEADER = """\
import ctypes, multiprocessing, os, sys, threading, time
from pathlib import Path

def told(name):
    return os.path.exists(name)

def traced():
    frames = [sys._getframe(depth) for depth in range(3)]
    tools = [sys.monitoring.get_tool(tool) for tool in range(6)] if hasattr(sys, "monitoring") else []
    return bool(sys.gettrace() or any(frame.f_trace for frame in frames) or any(tools))

def loop():
    Path("looping").touch()
    while not told("finish"):
        time.sleep(0.01)
    return traced()

"""

LOOP = """
def double(x):
    y = x * 2  # in double
    return y

def train():
    step, rate = 0, 0.5
    Path("looping").touch()
    while not told("finish"):
        step += 1
        loss = double(step)  # the call
        time.sleep(0.01)  # after the call
    return {"rate": rate, "traced": traced()}
"""
UNHARMED = {"rate": 0.5, "traced": False}


class Rank:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(dir="/tmp"))  # A socket's path must be short.
        self.clients = []

    def start(self, job, env=None, **settings):
        self.source = HEADER + textwrap.dedent(job)
        (self.folder / "job.py").write_text(self.source)
        (self.folder / "events").touch()
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [*PROGRAM, "rank", self.folder, json.dumps(settings)],
                cwd=self.folder,
                env={**os.environ, "PYTHONBREAKPOINT": "ray.util.rpdb.set_trace", **(env or {})},
                stderr=log,
                start_new_session=True,
            )
        self.wait("listening")
        return self

    def close(self):
        for client in self.clients:
            client.close(force=True)
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        log = self.log
        shutil.rmtree(self.folder)
        assert "Traceback" not in log, log

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def events(self, kind):
        lines = (self.folder / "events").read_text().split("\n")[:-1]
        return [event[1:] for event in map(json.loads, lines) if event[0] == kind]

    def wait(self, kind, count=1):
        wait_until(lambda: len(self.events(kind)) >= count, 60, f"{count} of {kind}")
        return self.events(kind)[count - 1]

    def wait_for_file(self, name="looping"):
        wait_until((self.folder / name).exists, 60, name)
        return self

    def tell(self, name):
        (self.folder / name).touch()

    def finish(self):
        self.tell("finish")
        return self.wait("returned")[0]

    def line(self, text):
        return next(number for number, line in enumerate(self.source.split("\n"), 1) if text in line)

    def call(self, **request):
        return debugger_rank.call(self.folder, request, timeout_s=60)

    def terminal(self, **options):
        arguments = [PROGRAM[1], "client", str(self.folder)]
        env = {**os.environ, "TERM": "dumb"}
        client = pexpect.spawn(PROGRAM[0], arguments, encoding="utf-8", timeout=60, env=env, **options)
        client.delaybeforesend = None
        self.clients.append(client)
        return client

    def attach(self, **options):
        client = self.terminal(**options)
        client.expect_exact(PROMPT)
        return client

    def pipe(self, commands):
        done = subprocess.run([*PROGRAM, "client", self.folder], input=commands, capture_output=True, timeout=60)
        assert not done.stderr
        return done.returncode, done.stdout.decode()


@pytest.fixture
def rank():
    rank = Rank()
    yield rank
    rank.close()


@pytest.fixture
def looping(rank):
    return rank.start(LOOP).wait_for_file()


def ask(client, command, prompt=PROMPT):
    """The command's output, without its echo."""
    client.sendline(command)
    client.expect_exact(prompt)
    return client.before.replace("\r", "").partition("\n")[2].strip()


def ending(client):
    client.expect(pexpect.EOF)
    return client.wait(), client.before


def leave(client, command="continue"):
    client.sendline(command)
    assert ending(client)[0] == 0


def test_an_unused_debugger_traces_nothing(looping):
    assert looping.finish() == UNHARMED
    assert not looping.events("pause")


@pytest.mark.parametrize("keys", ["continue\n", "quit\n", "exit()\n", "\x04"])
def test_every_way_out_lets_the_run_go_on(looping, keys):
    client = looping.attach()
    where, seconds_left = looping.wait("pause")
    assert where.startswith("job.py:") and 200 < seconds_left <= 300
    assert not looping.events("resume")
    client.send(keys)
    code, output = ending(client)
    assert code == 0 and "rank 3 goes on" in output
    assert looping.finish() == UNHARMED
    assert len(looping.events("resume")) == 1


def test_breakpoints_and_stepping(looping):
    client = looping.attach()
    ask(client, f"break {looping.line('# the call')}")
    assert "# the call" in ask(client, "continue")
    step = int(ask(client, "p step"))
    assert "--Call--" in ask(client, "step")
    assert "# in double" in ask(client, "next")
    assert "--Return--" in ask(client, "return")
    assert "# after the call" in ask(client, "next")
    assert ask(client, "loss") == str(2 * step)
    stack = ask(client, "where")
    assert "train()" in stack and "debugger" not in stack and "threading" not in stack
    ask(client, "continue")
    assert ask(client, "p step") == str(step + 1)
    leave(client, "quit")
    second = looping.attach()
    assert ask(second, "break") == ""
    leave(second)
    assert looping.finish() == UNHARMED
    pauses = looping.events("pause")
    assert len(pauses) == len(looping.events("resume")) == 4
    assert pauses[0][1] > pauses[1][1] > pauses[2][1]


def test_the_prompt_takes_whatever_is_typed(looping):
    client = looping.attach()
    assert ask(client, "print('one', 2, sep='\\n')") == "one\n2"
    assert ask(client, "print('oops', file=sys.stderr)") == "oops"
    assert ask(client, "p 'é'") == "'é'"
    assert ask(client, "print('\\x1b]0;title\\x07text')") == "text"
    assert "output cut" in ask(client, "print(('x' * 999 + '\\n') * 1100)")
    assert "ZeroDivisionError" in ask(client, "1 / 0")
    assert "SyntaxError" in ask(client, "1 +* 2")
    assert "cannot be restarted" in ask(client, "restart")
    ask(client, "breakpoint()")
    ask(client, "interact", prompt=">>> ")
    assert ask(client, "6 * 7", prompt=">>> ") == "42"
    client.sendeof()
    client.expect_exact(PROMPT)
    ask(client, "p 7 * 7")
    assert ask(client, "\x1b[A") == "49"  # The up arrow recalls it.
    leave(client)
    assert looping.finish() == UNHARMED
    assert "one" not in looping.log


def test_the_prompt_is_on_the_users_frame_and_assignments_hold(rank):
    job = """
    library = {"__name__": "torch.fake", "told": os.path.exists, "time": time, "Path": Path}
    exec("def spin():\\n  Path('looping').touch()\\n  while not told('finish'): time.sleep(0.01)", library)

    def train():
        rate = 0.5
        library["spin"]()  # mine
        return rate
    """
    client = rank.start(job).wait_for_file().attach()
    assert "# mine" in client.before and "in a call to" in client.before
    assert rank.wait("pause")[0] == f"job.py:{rank.line('# mine')} in train"
    ask(client, "rate = 0.25")
    assert "spin()" in ask(client, "down")
    ask(client, "up")
    rank.tell("finish")
    assert "return rate" in ask(client, "next")
    assert "--Return--" in ask(client, "next")
    client.sendline("next")
    code, output = ending(client)
    assert code == 0 and "the training function ended" in output
    assert rank.wait("returned") == [0.25]


def test_a_loop_on_one_line_can_be_stopped(rank):
    job = """
    def train():
        going = True
        Path("looping").touch()
        while going: time.sleep(0.01)
        return traced()
    """
    assert rank.start(job).wait_for_file().pipe(b"going = False\nc\n")[0] == 0
    assert rank.wait("returned") == [False]


def test_it_never_stops_while_logging_holds_its_lock(rank):
    job = """
    import logging

    class Slow:
        def __str__(self):
            for _ in range(10):
                time.sleep(0.02)
            return "slow"

    def train():
        Path("looping").touch()
        while not told("finish"):
            logging.info("%s", Slow())
    """
    code, output = rank.start(job).wait_for_file().pipe(b"where\n")
    assert code == 0 and "train()" in output and "__str__" not in output


def test_piped_commands_with_a_bom_and_crlf(looping):
    code, output = looping.pipe(b"\xef\xbb\xbfp 6 * 7\r\np 'a' * 3\r\ncommands 99")
    assert code == 0
    assert "(Pdb) p 6 * 7\n42\n(Pdb) p 'a' * 3\n'aaa'\n" in output
    assert looping.finish() == UNHARMED


def test_the_client_supplies_source_that_the_node_lacks(rank, tmp_path):
    rank.start(LOOP, has_source=False).wait_for_file()
    (tmp_path / "driver.py").write_bytes(b"\xef\xbb\xbf" + rank.source.replace("\n", "\r\n").encode())
    client = rank.attach(cwd=str(tmp_path))
    ask(client, f"break {rank.line('# the call')}")
    assert "# the call" in ask(client, "continue")


def test_ctrl_c_clears_a_line_ends_a_command_and_stops_the_run_again(looping):
    client = looping.attach()
    client.send("half a li")
    client.expect_exact("half a li")
    client.sendintr()
    client.expect_exact(PROMPT)
    client.sendline("!print('spinning'); exec('while True: time.sleep(0.01)')")
    client.expect("\nspinning")
    client.sendintr()
    client.expect_exact(PROMPT)
    assert "KeyboardInterrupt" in client.before
    ask(client, f"break {looping.line('# the call')}, False")
    client.sendline("continue")
    looping.wait("resume")
    client.sendintr()
    client.expect_exact(PROMPT)
    leave(client, "quit")
    assert looping.finish() == UNHARMED


def test_a_second_client_is_turned_away(looping):
    client = looping.attach()
    code, output = looping.pipe(b"continue\n")
    assert code == 1 and "another debugger is attached to rank 3" in output
    assert ask(client, "1 + 1") == "2"


@pytest.mark.parametrize("running", [False, True])
@pytest.mark.slow
def test_a_killed_client_lets_the_run_go_on(rank, running):
    client = rank.start(LOOP, client_silence_s=2).wait_for_file().attach()
    ask(client, f"break {rank.line('# the call')}, False")
    if running:
        client.sendline("continue")
        rank.wait("resume")
    client.kill(signal.SIGKILL)
    wait_until(lambda: "the debugger stopped answering" in rank.log)
    assert rank.finish() == UNHARMED


@pytest.mark.slow
def test_a_forgotten_prompt_is_kept_alive_until_the_limit(rank):
    client = rank.start(LOOP, limit_s=4, client_silence_s=3).wait_for_file().attach()
    code, output = ending(client)
    assert code == 1 and "the pause reached its limit" in output
    assert rank.finish() == UNHARMED


@pytest.mark.slow
def test_an_endless_command_ends_at_the_limit(rank):
    rank.start(LOOP, limit_s=2).wait_for_file()
    code, output = rank.pipe(b"!exec('while True: time.sleep(0.01)')\n")
    assert code == 1 and "the pause reached its limit" in output
    assert rank.finish() == UNHARMED


def test_the_client_says_when_the_rank_is_gone(looping):
    client = looping.attach()
    looping.process.send_signal(signal.SIGKILL)
    code, output = ending(client)
    assert code == 1 and "rank 3 is gone" in output


@pytest.mark.parametrize("library", ["CDLL", "PyDLL"], ids=["in native code", "holding the GIL"])
@pytest.mark.slow
def test_a_stuck_rank_gets_its_stacks_printed_and_is_not_stopped_later(rank, library):
    job = f"""
    def train():
        os.mkfifo("gate")
        gate = os.open("gate", os.O_RDWR)
        while not told("block"):
            time.sleep(0.01)
        read, buffer = ctypes.{library}(None).read, ctypes.create_string_buffer(1)
        Path("blocked").touch(); read(gate, buffer, 1)
        return loop()
    """
    rank.start(job).tell("block")
    code, output = rank.wait_for_file("blocked").pipe(b"p 1\n")
    assert code == 1 and "reached no Python line" in output and "THE STACKS" in output
    (rank.folder / "gate").write_text("x")
    rank.wait_for_file().call()  # Behind every call that the client left in the queue.
    assert rank.finish() is False
    assert not rank.events("pause")


def test_late_and_repeated_requests_do_nothing(looping):
    now = looping.call()["clock"]
    assert looping.call(client="a", attach=True, valid_until=now)["state"] == "again"
    in_time = {"client": "a", "valid_until": now + 600}
    question = wait_until(lambda: looping.call(**in_time, attach=True).get("question"))
    command = {"answers": question["number"], "answer": "print('ran')\n"}
    assert looping.call(client="a", valid_until=now, **command)["question"] == question
    wait_until(lambda: looping.call(**in_time, **command)["question"] not in (None, question))
    assert looping.call(**in_time, **command)["output"].count("ran\n") == 1
    looping.call(client="a", leave=True)
    assert looping.call(**in_time, attach=True)["state"] == "over"
    assert looping.finish() == UNHARMED
    assert len(looping.events("pause")) == 1


def test_sigusr1_pauses_until_a_client_has_been(looping):
    looping.process.send_signal(signal.SIGUSR1)
    looping.wait("pause")
    looping.process.send_signal(signal.SIGUSR1)
    leave(looping.attach())
    assert looping.finish() == UNHARMED
    assert len(looping.events("pause")) == 1


BREAKPOINTS = """
def train():
    for step in range(3):
        breakpoint()
    return traced()
"""


def test_breakpoint_stops_again_after_continue_but_not_after_quit(rank):
    assert rank.start(BREAKPOINTS).wait("pause")[0] == f"job.py:{rank.line('breakpoint()')} in train"
    assert "p step\n0\n" in rank.pipe(b"p step\ncontinue\n")[1]
    rank.wait("pause", 2)
    output = rank.pipe(b"p step\nnext\nstep\nstep\np step\nquit\n")[1]
    assert "p step\n1\n" in output and "p step\n2\n" in output and "raywatch/worker" not in output
    assert rank.wait("returned") == [False]
    assert len(rank.events("pause")) == 2


def test_a_breakpoint_that_nobody_visits_expires_once(rank):
    assert rank.start(BREAKPOINTS, limit_s=1).wait("returned") == [False]
    assert len(rank.events("pause")) == len(rank.events("resume")) == 1
    assert "no debugger attached within 1 s; breakpoint() is skipped from now on" in rank.log


def test_pythonbreakpoint_0_turns_breakpoints_off(rank):
    assert rank.start(BREAKPOINTS, env={"PYTHONBREAKPOINT": "0"}).wait("returned") == [False]
    assert not rank.events("pause")


def test_children_and_other_threads_do_not_stop(rank):
    job = """
    import signal, subprocess

    def child():
        breakpoint()  # in the child
        os.kill(os.getpid(), signal.SIGUSR1)

    def train():
        thread = threading.Thread(target=breakpoint)
        thread.start()
        thread.join()
        spawned = subprocess.run([sys.executable, "-c", "breakpoint()"])
        breakpoint()
        forked = multiprocessing.get_context("fork").Process(target=child)
        forked.start()
        forked.join()
        return [spawned.returncode, forked.exitcode]
    """
    rank.start(job).wait("pause")
    assert rank.pipe(f"break {rank.line('# in the child')}\ncontinue\n".encode())[0] == 0
    assert rank.wait("returned") == [[0, 0]]
    assert len(rank.events("pause")) == 1


FAILS = """
import json

def train():
    text = "{"
    json.loads(text)
"""


@pytest.mark.parametrize("way_out", [b"continue\n", b"next\n", b"step\n", b""])
def test_post_mortem_shows_the_users_frame_and_then_raises(rank, way_out):
    assert rank.start(FAILS, post_mortem=True).wait("pause")[0] == f"job.py:{rank.line('json.loads')} in train"
    code, output = rank.pipe(b"p text\n" + way_out)
    assert code == 0 and "JSONDecodeError" in output and "'{'" in output
    assert rank.wait("raised")[0].startswith("JSONDecodeError")
    assert len(rank.events("resume")) == 1


def test_no_post_mortem_unless_asked(rank):
    assert rank.start(FAILS).wait("raised")[0].startswith("JSONDecodeError")
    assert not rank.events("pause")
