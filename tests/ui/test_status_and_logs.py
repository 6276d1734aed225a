import json
import os
import pty
import select
import subprocess
import sys

import pytest
from click.testing import CliRunner

from raywatch.ui.cli import main
from raywatch.ui.printable import printable
from testbed import wait_until
from tests.journal.conftest import registry_home  # noqa: F401
from tests.journal.simulated import SimulatedRun, eventful_run


def raywatch(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def shows(text, *arguments):
    return wait_until(lambda: text in (output := CliRunner().invoke(main, arguments).output) and output)


def test_with_no_runs():
    assert "No run" in raywatch("status")
    assert json.loads(raywatch("status", "--json")) == []
    for command in ("status", "logs", "dashboard"):
        assert "No run named 'typo'" in raywatch(command, "typo", code=1)


def test_a_run_live_and_ended(tmp_path):
    run = eventful_run(tmp_path / "resnet")
    text = shows("12,792", "status", "resnet")
    for part in ("resnet  running for 2", "99.7%", "hang (restart, 11.2 s down", "(ranks 0-7)", "19/22 GiB"):
        assert part in text
    assert "detection 7.8 s, rescue 0.22 s" in text
    run.end("failed", "out of luck")
    assert "ago: out of luck" in raywatch("status", run.path)
    assert raywatch("status").splitlines()[1].split()[:2] == ["resnet", "failed"]
    status = json.loads(raywatch("status", "resnet", "--json"))
    assert {"state", "step", "goodput", "ranks", "warnings"} <= status.keys()
    assert {"cause", "ranks", "node", "step", "evidence", "action", "downtime_s", "steps_redone"} <= status[
        "incidents"
    ][0].keys()


def test_waiting_shows_for_what_and_how_long_and_no_dead_ranks(tmp_path):
    run = SimulatedRun(tmp_path / "run", ago_s=43 * 60)
    run.fault(action="wait")
    run.journal.emit("state", state="waiting", detail="6 of 8 GPUs")
    run.go_live()
    text = shows("6 of 8 GPUs", "status", "run")
    run.end()
    assert "waiting for 4" in text and "0 of 2" in text


def test_a_large_run_shows_the_ranks_that_stand_out(tmp_path):
    run = SimulatedRun(tmp_path / "run", workers=512, gpus=True)
    run.go_live()
    ranks = run.ranks()
    ranks[300]["heartbeat_age_s"] = 9.0
    ranks[400]["gpu"]["fault"] = "fell off the bus"
    ranks[500]["phase"] = "paused"
    run.observe(ranks)
    text = shows("511 in step", "status", "run")
    run.end()
    assert all(f"\n{rank} " in text for rank in (300, 400, 500)) and len(text.splitlines()) < 30


def test_a_run_s_text_is_neither_markup_nor_terminal_codes(tmp_path):
    text = "[/bold] :smile: \x1b[31mred\x1b]0;title\x07\x9b"
    run = SimulatedRun(tmp_path / "run", name="[red]run")
    run.fault(summary=text, evidence=(text,))
    run.journal.emit("warning", key="k", message=text)
    run.journal.output(1, 0, text + "\n", False)
    run.end("failed", text)
    for command, count in (("status", 4), ("logs", 1)):
        output = raywatch(command, "[red]run")
        assert output.count("[/bold] :smile: red\n") == count and "title" not in output
    assert "[red]run" in raywatch("status")


@pytest.mark.parametrize(("raw", "shown"), [("a\r\nb\r\n", "a\nb\n"), ("1%\r50%\r100%\n", "100%\n"), ("\té", "\té")])
def test_line_ends_and_progress_bars(raw, shown):
    assert printable(raw) == shown


def test_logs_by_rank_attempt_and_source(tmp_path):
    run = SimulatedRun(tmp_path / "run")
    run.journal.output(1, 0, "zero\n", False)
    run.journal.output(1, 1, "one\nh:1:1 [0] NCCL INFO on stdout\n", False)
    run.journal.output(2, 1, "h:1:1 [0] NCCL WARN trouble\n", True)
    run.end()
    assert raywatch("logs", "run", "--rank=0") == "==> attempt 1, rank 0 <==\nzero\n"
    assert raywatch("logs", "run", "--nccl").splitlines() == [
        "==> attempt 1, rank 1 <==",
        "h:1:1 [0] NCCL INFO on stdout",
        "==> attempt 2, rank 1, NCCL <==",
        "h:1:1 [0] NCCL WARN trouble",
    ]
    assert "zero" not in raywatch("logs", run.path, "--attempt=2")
    assert "No output of rank 9" in raywatch("logs", "run", "--rank=9")


def test_watch_redraws_a_terminal_until_the_run_ends(tmp_path):
    run = SimulatedRun(tmp_path / "run")
    run.go_live()
    shows("running", "status", "run")
    ours, theirs = pty.openpty()
    screen = bytearray()

    def sees(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 65536))
        return text in screen

    argv = [sys.executable, "-m", "raywatch", "status", "run", "--watch"]
    with subprocess.Popen(argv, stdout=theirs, env={**os.environ, "TERM": "xterm"}) as process:
        try:
            wait_until(lambda: sees(b"running"))
            run.step = 4321
            run.observe()
            wait_until(lambda: sees(b"4,321"))
            run.end()
            wait_until(lambda: sees(b"finished"))
            assert process.wait(120) == 0 and b"\x1b[2K" in screen
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
