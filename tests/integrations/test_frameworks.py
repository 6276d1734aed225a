from pathlib import Path

from tests.integrations.harness import Script
from tests.runs.faults import Fault


def test_a_worker_that_is_killed_in_a_save_leaves_no_folder_behind(cluster):
    run = Script(cluster, "saving", [Fault("kill", 0, 2, point="reported")])
    run.value()
    assert len(run.lines("scratch")) == 8 and not any(Path(folder).exists() for folder in run.lines("scratch"))
