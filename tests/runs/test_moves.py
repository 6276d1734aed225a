"""Restarts that are planned: preemption notices and elastic runs."""

from collections import Counter

from tests.runs.faults import Fault
from tests.runs.harness import Run
from tests.runs.jobs import SAMPLES


def test_a_notice_moves_a_tracked_run_and_so_does_one_for_every_node(cluster, weights):
    run = Run(cluster, faults=[Fault("notice", 0, 1, seconds=280)], linger=True, config={"linger_s": 1})
    run.wait(lambda: run.lines("incidents"), "the move")
    assert run.status["checkpoint"] and run.fired(0)["address"] not in [rank["node"] for rank in run.status["ranks"]]

    leaving = [cluster.node_at(rank["node"]) for rank in run.status["ranks"]]
    for node in leaving:
        node.drain(6)
    run.wait(lambda: run.status["state"] == "waiting", "the last call")
    for node in cluster.nodes:
        node.vanish()
    run.hurry()
    cluster.top_up(2)
    assert run.value() == weights
    assert run.story == [("preemption", [0], 0), ("preemption", [0, 1], 0)]
    assert [incident["action"] for incident in run.incidents] == ["move", "move"]


def test_an_untracked_function_hears_of_a_drills_notice_and_moves_after_it_saves(cluster):
    config = {"heed_notices": True, "epochs": 40, "linger_s": 0.2, "step_s": 0}
    run = Run(cluster, "untracked", config=config, linger=True, watch={"spares": 1})
    run.wait(lambda: run.status.get("spares_ready"), "the spare")
    assert "30 s preemption notice" in run.command("drill", "notice", "--rank", "1").stdout
    run.wait(lambda: run.lines("incidents"), "the move")
    run.hurry()
    run.value()
    assert [1] in [report["metrics"][0]["preempted"] for report in run.lines("reports")]
    assert [report["metrics"][0]["epoch"] for report in run.lines("reports")] == list(range(40))
    assert [(incident["cause"], incident["action"]) for incident in run.incidents] == [("preemption", "move")]


def test_a_growth_after_a_preemption_is_no_second_preemption(cluster):
    options = {"workers": (1, 3), "failures": {"max_preemption_failures": 1}, "config": {"epochs": 20, "step_s": 0}}
    run = Run(cluster, faults=[Fault("notice", 1, 1, seconds=6)], linger=True, **options)
    run.wait(lambda: run.lines("incidents"), "the shrinking")
    cluster.add_node()
    run.wait(lambda: len(run.lines("incidents")) == 2, "the growth")
    run.hurry()
    run.value()
    assert [attempt["workers"] for attempt in run.status["attempts"]] == [3, 2, 3]


def test_an_elastic_run_shrinks_and_grows_with_no_sample_skipped_or_repeated(cluster):
    config = {"log_samples": True, "accumulate": 1, "epochs": 20, "linger_s": 0.5, "step_s": 0}
    run = Run(cluster, faults=[Fault("vanish", 1, 5)], workers=(1, 3), config=config, linger=True)
    run.wait(lambda: run.lines("incidents"), "the shrinking")
    cluster.add_node()
    run.wait(lambda: len(run.lines("incidents")) == 2, "the growth")
    run.hurry()
    run.value()
    assert [attempt["workers"] for attempt in run.status["attempts"]] == [3, 2, 3]
    assert "global batch size from 12 to 8" in run.incidents[0]["note"]
    assert "global batch size from 8 to 12" in run.incidents[1]["note"]

    # A step that was rolled back has been logged twice. The later attempt's is the one that counts.
    steps = {}
    rows = [
        (path.name, line.split()) for path in run.folder.glob("samples-*") for line in path.read_text().splitlines()
    ]
    starts = [attempt["started"] - 1 for attempt in run.status["attempts"]]
    for _, (epoch, step, at, *indices) in sorted(rows, key=lambda row: float(row[1][2])):
        attempt = sum(start < float(at) for start in starts)
        if steps.get(step, (0,))[0] < attempt:
            steps[step] = attempt, epoch, []
        steps[step][2].extend(indices)
    for epoch in map(str, range(20)):
        seen = Counter(index for _, each, indices in steps.values() if each == epoch for index in indices)
        assert len(seen) == SAMPLES
        assert seen.total() - SAMPLES <= 2, "only DistributedSampler's padding, at most one less than the workers"
