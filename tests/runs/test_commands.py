"""The commands that reach into a live run, as a user types them."""

import json
import os
import pty
import select
import signal

from tests.runs.faults import Fault
from tests.runs.harness import Run


def test_debugging_and_drills_leave_the_result_alone(local_ray, weights):
    run = Run(local_ray, faults=[Fault("stop_in_debugger", 1, 2)], linger=True)
    run.wait(lambda: run.status.get("state") == "paused", "the breakpoint")
    run.wait(lambda: f"raywatch debug {run.name} --rank 1" in run.output, "the hint")
    status = json.loads(run.command("status", "--json").stdout)
    assert [rank["phase"] for rank in status["ranks"]] == ["step", "paused"]
    assert "There is no rank 7" in run.command("drill", "crash", "--rank", "7").stderr
    assert "in stop_in_debugger" in run.command("stacks").stdout
    assert "1" in run.command("debug", input="p self.rank\ncontinue\n").stdout

    ours, theirs = pty.openpty()
    client = local_ray.head.popen(["raywatch", "debug", run.name], stdin=theirs, stdout=theirs, stderr=theirs)
    screen = bytearray()

    def shows(text):
        if select.select([ours], [], [], 0.05)[0]:
            screen.extend(os.read(ours, 65536))
        return text in screen

    run.wait(lambda: shows(b"Pdb"), "a prompt")
    os.write(ours, b"p 'job-' + str(config['folder'] is not None)\n")
    run.wait(lambda: shows(b"job-True"), "the answer")
    os.write(ours, b"\x04")
    assert client.wait(120) == 0
    os.close(ours), os.close(theirs)

    local_ray.head.signal(status["ranks"][0]["pid"], signal.SIGUSR1)
    run.wait(lambda: f"raywatch debug {run.name} --rank 0" in run.output and run.status["state"] == "paused", "SIGUSR1")
    assert run.command("debug", input="quit\n").returncode == 0
    assert not run.incidents

    for count, kind in enumerate(("crash", "freeze"), 1):
        run.wait_for_step()
        assert "drill: rank 1" in run.command("drill", kind, "--rank", "1").stdout
        run.wait(lambda count=count: len(run.lines("incidents")) == count, f"the recovery from the {kind}")
    run.hurry()
    assert run.value() == weights
    assert [(cause, ranks) for cause, ranks, _ in run.story] == [("process_killed", [1]), ("hang", [1])]
    assert "needs a live run" in run.command("stacks").stderr
