import time

import pytest
from pyarrow.fs import LocalFileSystem

from raywatch.journal.incident import Incident
from raywatch.supervisor.announcer import Announcer
from raywatch.supervisor.incidents import Incidents


@pytest.mark.parametrize(("state", "action"), [("waiting", "wait"), ("starting", "warn")])
def test_a_run_without_progress_calls_for_a_person_once(tmp_path, monkeypatch, state, action):
    monkeypatch.setenv("RAYWATCH_HOME", str(tmp_path / "home"))
    announcer = Announcer(LocalFileSystem(), str(tmp_path / "run"), "run")
    announcer.journal.emit("run_started", min_workers=3, max_workers=3)
    announcer.journal.emit("state", state=state, detail="2 of 3 GPUs")
    incidents = Incidents("run", announcer, alert_after_s=0.01)
    time.sleep(0.02)
    incidents.expect_progress(None)
    incidents.expect_progress(None)
    announcer.journal.close()
    (alert,) = [item for item in announcer.collect(0) if isinstance(item, Incident)]
    assert (alert.action, alert.needs_person) == (action, True)
    assert f"the run is {state} (2 of 3 GPUs)" in alert.summary
