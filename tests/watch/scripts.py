"""Real Python processes for the probes to look at."""

import ast
import contextlib
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from raywatch.node import procfs

PRELUDE = "import os, signal, subprocess, sys, threading, time\ndef say(x): os.write(1, b'%r\\n' % (x,))\n"


class Script(subprocess.Popen):
    """It answers with `say(value)`, and waits for `tell` with `input()`."""

    def hear(self):
        line = self.stdout.readline()
        assert line, f"the script ended with {self.wait()}"
        return ast.literal_eval(line)

    def tell(self, line=""):
        self.stdin.write(f"{line}\n")
        self.stdin.flush()


@pytest.fixture(name="start")
def start_fixture(tmp_path):
    """Starts a script as the leader of a process group, as Ray starts a worker, and ends the group afterwards."""
    started = []

    def start(code, *arguments, name=None, env=None, **options):
        path = tmp_path / (name or f"script{len(started)}.py")
        path.write_text(PRELUDE + textwrap.dedent(code), encoding="utf-8")
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True, **options}
        command = [sys.executable, path, *map(str, arguments)]
        started.append(Script(command, env={**os.environ, **(env or {})}, text=True, **options))
        return started[-1]

    yield start
    for script in started:
        with script, contextlib.suppress(ProcessLookupError):
            if script.returncode is None:
                script.kill()
                os.killpg(script.pid, signal.SIGKILL)


def state(pid):
    found = procfs.stat(pid)
    return found.state if found else None
