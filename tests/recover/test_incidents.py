import time

import pytest
from pyarrow.fs import LocalFileSystem

from raywatch.record.incident import Incident
from raywatch.recover.incidents import Incidents
from raywatch.recover.news import News


@pytest.mark.parametrize(("state", "action"), [("waiting", "wait"), ("starting", "warn")])
def test_a_run_without_progress_calls_for_a_person_once(tmp_path, monkeypatch, state, action):
    monkeypatch.setenv("RAYWATCH_HOME", str(tmp_path / "home"))
    news = News(LocalFileSystem(), str(tmp_path / "run"), "run")
    news.journal.emit("run_started", min_workers=3, max_workers=3)
    news.journal.emit("state", state=state, detail="2 of 3 GPUs")
    incidents = Incidents("run", news, alert_after_s=0.01)
    time.sleep(0.02)
    incidents.expect_progress(None)
    incidents.expect_progress(None)
    news.journal.close()
    (alert,) = [item for item in news.collect(0) if isinstance(item, Incident)]
    assert (alert.action, alert.needs_person) == (action, True)
    assert f"the run is {state} (2 of 3 GPUs)" in alert.summary
