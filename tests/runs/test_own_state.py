"""State that is not alike on all ranks, or not finite."""

import raywatch
from tests.runs.faults import Fault
from tests.runs.harness import Run


def test_a_killed_rank_0_keeps_its_best_model_and_stops_in_time(local_ray):
    run = Run(local_ray, "own.early_stopping", [Fault("kill", 0, 12), Fault("freeze", 0, 17)])
    assert run.value() == {"stopped": 4, "bank": 2}
    assert (run.folder / "best").read_text() == "1"
    assert [(each["steps_redone"], each["note"]) for each in run.incidents] == [(0, "")] * 2


def test_rank_0_keeps_its_best_model_when_its_node_is_lost(cluster):
    run = Run(cluster, "own.early_stopping", [Fault("outside", 0, 17)])
    run.wait(lambda: run.fired(0) and (run.status["checkpoint"] or {}).get("step") == 15, "the checkpoint")
    cluster.node_at(run.fired(0)["address"]).vanish()
    assert run.value() == {"stopped": 4, "bank": 2}
    assert (run.folder / "best").read_text() == "1"
    (incident,) = run.incidents
    assert "rank 0 left no state after step 1" in incident["note"] and "best['loss']" in incident["note"]


def test_a_forgotten_prepare_model_is_pointed_out_and_each_ranks_weights_are_kept(local_ray):
    run = Run(local_ray, "own.unprepared")
    run.value()
    (warning,) = run.warnings
    assert "model differs between ranks 0 and 1 at step 1" in warning and "prepare_model" in warning
    saved = raywatch.load(run.path)["model"]["ranks"]
    assert not saved[0]["weight"].equal(saved[1]["weight"])


def test_nan_weights_go_back_once_and_end_the_run_if_they_return(local_ray):
    clean, once, always = (Run(local_ray, "own.diverging", config={"times": times}) for times in (0, 1, 9))
    assert once.value() == clean.value()
    assert [(each["cause"], each["action"]) for each in once.incidents] == [("non_finite", "restart")]
    assert once.incidents[0]["resumed_step"] <= 12
    assert "the NaN or infinite weights came back" in always.finish()["message"]
    assert [each["action"] for each in always.incidents] == ["restart", "gave_up"]


def test_a_survivor_that_waits_after_its_update_costs_no_step(local_ray):
    faults = [Fault("kill", 1, 7, point="updated"), Fault("kill", 0, 13, point="reduced")]
    clean, run = Run(local_ray, "own.waiting"), Run(local_ray, "own.waiting", faults)
    assert run.value() == clean.value()
    assert [(each["resumed_step"], each["steps_redone"]) for each in run.incidents] == [(7, 0), (13, 0)]
    assert run.lines("reports") == clean.lines("reports") != []
