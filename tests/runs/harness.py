"""Launches a job on a cluster, plays the faults that need a hand from outside, and collects what happened."""

import json
import subprocess
import sys
import threading
import time
import uuid
from dataclasses import asdict
from typing import ClassVar

from raywatch.journal.reader import RunNotFound, find_run
from testbed import wait_until

PATIENCE_S = 300


class Run:
    launched: ClassVar = []

    def __init__(self, cluster, job="tracked", faults=(), *, name=None, env=None, linger=False, config=None, **spec):
        self.cluster, self.faults = cluster, faults
        self.name = name or f"run-{uuid.uuid4().hex[:6]}"
        self.folder = cluster.shared / f"launch-{uuid.uuid4().hex[:6]}"
        self.folder.mkdir()
        self.path = cluster.shared / "runs" / self.name
        if linger:
            (self.folder / "linger").touch()
        config = {"folder": str(self.folder), "faults": [asdict(fault) for fault in faults], **(config or {})}
        spec = {"job": job, "name": self.name, "workers": 2, "storage": str(self.path.parent), "config": config, **spec}
        (self.folder / "spec").write_text(json.dumps(spec))
        argv = [sys.executable, "-m", "tests.runs.driver", self.folder / "spec"]
        with (self.folder / "output").open("w") as output:
            self.process = cluster.head.popen(argv, env, stdout=output, stderr=subprocess.STDOUT)
        self.launched.append(self)
        threading.Thread(target=self._play, daemon=True).start()

    def _play(self):
        waiting = {
            index: fault for index, fault in enumerate(self.faults) if fault.action in ("vanish", "cut", "notice")
        }
        while waiting and self.process.poll() is None:
            for index in [index for index in waiting if self.fired(index)]:
                fault, node = waiting.pop(index), self.cluster.node_at(self.fired(index)["address"])
                if fault.action == "vanish":
                    node.vanish()
                elif fault.action == "notice":
                    node.drain(fault.seconds)
                else:
                    node.cut()
                    threading.Timer(fault.seconds, node.mend).start()
                self.release(index)
            time.sleep(0.01)

    def fired(self, index):
        marker = self.folder / f"fault-{index}"
        return json.loads(marker.read_text()) if marker.exists() else None

    def release(self, index):
        (self.folder / f"done-{index}").touch()

    def hurry(self):
        """Let a lingering run finish."""
        (self.folder / "linger").unlink()

    def wait(self, condition, what):
        def met():
            code = self.process.poll()
            value = condition()
            assert value or code is None, f"the driver ended, with status {code}, before {what}:\n{self.output}"
            return value

        try:
            return wait_until(met, PATIENCE_S, what)
        except TimeoutError as error:
            raise AssertionError(f"{error}:\n{self.output}\n{self.status}") from None

    def wait_for_step(self, step=1):
        self.wait(lambda: self.status.get("step", 0) >= step and self.status["state"] == "running", f"step {step}")

    def finish(self):
        """Returns the outcome, after checking that every fault has fired."""
        self.wait(lambda: self.process.poll() is not None, "its end")
        assert self.lines("outcome"), self.output
        unfired = [fault for index, fault in enumerate(self.faults) if not self.fired(index)]
        assert not unfired, f"{unfired} did not fire:\n{self.output}"
        return self.lines("outcome")[0]

    def value(self):
        outcome = self.finish()
        assert "error" not in outcome, f"{outcome['message']}\n{self.output}"
        return outcome["value"]

    def command(self, verb, *arguments, **options):
        return self.cluster.head.run(["raywatch", verb, self.name, *arguments], **options)

    def lines(self, name):
        path = self.folder / name
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    @property
    def output(self):
        return (self.folder / "output").read_text()

    @property
    def status(self):
        try:
            return find_run(str(self.path)).status()
        except RunNotFound:
            return {}

    @property
    def incidents(self):
        return self.status.get("incidents", [])

    @property
    def story(self):
        """Each incident's cause, blamed ranks and steps redone."""
        return [(each["cause"], each["ranks"], each["steps_redone"]) for each in self.incidents]

    @property
    def warnings(self):
        return [warning["message"] for warning in self.status.get("warnings", [])]


def assert_nothing_left(cluster):
    try:
        wait_until(lambda: not cluster.leftovers(), 90, "the clean-up")
    except TimeoutError:
        raise AssertionError(cluster.leftovers()) from None
