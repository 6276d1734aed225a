import json

import pytest

from raywatch.journal.reader import find_run
from testbed import wait_until
from tests.integrations.harness import Script
from tests.runs.faults import Fault
from tests.runs.harness import assert_nothing_left

SAVE_OFTEN = {"TUNE_GLOBAL_CHECKPOINT_S": "1"}


def saved_states(search):
    try:
        saved = json.loads(max(search.path.glob("experiment_state-*.json")).read_text())
    except ValueError:  # not there yet, or half written
        return []
    return sorted(json.loads(trial)["status"] for trial, _ in saved["trial_data"])


@pytest.mark.timeout(900)
def test_a_search_outlives_its_nodes_and_its_driver(cluster):
    faults = [
        Fault("vanish", rank=0, point="preempted evaluation"),
        Fault("kill", rank=0, point="broken step", step=6, always=True),
    ]
    first = Script(cluster, "search", faults, env=SAVE_OFTEN, linger=True)

    def heard(search, fate):
        return [(epoch, score) for each, epoch, score in search.lines("results") if each == fate]

    def status(fate):
        return find_run(f"{first.path}-{ids[fate]}").status()

    first.wait(lambda: first.fired(0), "the preemption")
    first.wait(lambda: first.lines("fitted") == ["preempted"], "the end of the preempted run")
    first.wait(lambda: heard(first, "interrupted"), "the interrupted trial's first epoch")
    first.wait(lambda: saved_states(first) == ["ERROR", "RUNNING", "RUNNING", "TERMINATED"], "Tune's saving two ends")
    ids = dict(first.lines("trials"))
    first.wait(lambda: status("stopped")["state"] == "stopped", "the stopped run's end")
    (first.folder / "kill").touch()
    first.wait(lambda: first.process.poll() is not None, "the driver's death")

    assert first.fired(0) and first.fired(1)
    *epochs, (_, score) = heard(first, "preempted")
    assert epochs == [(0, -1), (1, -1), (2, -1)] and score > 0
    assert [each["cause"] for each in status("preempted")["incidents"]] == ["node_lost"]
    assert heard(first, "stopped") == [(0, -1), (1, -1)]
    assert first.lines("starts").count("stopped") == 1 and not status("stopped")["incidents"]
    assert status("broken")["state"] == "failed" and heard(first, "broken") == [(0, -1)]
    assert sorted(first.lines("told")) == sorted([[ids["stopped"], -1, False], [ids["broken"], None, True]])
    wait_until(lambda: status("interrupted")["state"] == "lost", 90, "the interrupted run to be lost")
    assert_nothing_left(cluster)

    second = Script(cluster, "search", name=first.name, env=SAVE_OFTEN)
    # The two trials train alike, so each one's score is the check on the other's.
    assert second.value() == {"preempted": score, "interrupted": score, "stopped": -1, "broken": "error"}
    assert sorted(second.lines("told")) == sorted([ids[fate], score, False] for fate in ("preempted", "interrupted"))
    assert heard(second, "preempted") == [(3, score)]
    assert heard(second, "interrupted")[-3:] == [(1, -1), (2, -1), (3, score)]
    assert (status("interrupted")["state"], status("stopped")["state"]) == ("finished", "stopped")
    assert_nothing_left(cluster)


def test_the_best_result_leads_to_its_model_and_each_report_comes_once(local_ray):
    # The first comes with a report still held, and the second when the epoch before has had its checkpoint.
    faults = [Fault("kill", 0, 1, point="reported"), Fault("kill", 0, 10)]
    value = Script(local_ray, "best_trial", faults).value()
    assert value["epochs"] == [[0, 1, 2, 3]] * 2
    assert [saved for _, saved in value["biases"]] == [reported for reported, _ in value["biases"]]
