"""Following a run from outside, by its journal."""

import time

from raywatch.journal.reader import RunNotFound, find_run
from testbed import wait_until


def status_of(path):
    try:
        return find_run(str(path)).status()
    except RunNotFound:
        return {}


def await_status(path, condition, what, output):
    """The first status that meets `condition`. A failure shows `output()`."""

    def met():
        time.sleep(0.2)
        status = status_of(path)
        if status and condition(status):
            return status
        assert status.get("state") not in ("failed", "finished"), f"the run ended before {what}:\n{output()}"

    try:
        return wait_until(met, 300, what)
    except TimeoutError as error:
        raise AssertionError(f"{error}:\n{output()}\n{status_of(path)}") from None


def trains_past(step):
    return lambda status: status["state"] == "running" and status["step"] > step


def has_recovered(status):
    return any(incident["downtime_s"] is not None for incident in status["incidents"])


def story(status):
    return [(each["cause"], each["steps_redone"]) for each in status["incidents"]]
