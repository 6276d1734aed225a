from tests.integrations.harness import Script, files_in
from tests.runs.faults import Fault


def test_a_sharded_model_resumes_from_what_it_reported(cluster):
    run = Script(cluster, "fsdp", [Fault("kill", step=9)])
    run.value()
    assert [(each["cause"], each["ranks"]) for each in run.incidents] == [("process_killed", [1])]
    losses = run.lines("losses-1")
    assert [step for step, _ in losses] == [*range(9), *range(5, 15)]
    assert losses[5:9] == losses[9:13], "the redone steps differ, so a shard or its optimizer state was not restored"
    assert files_in(run.finish()["checkpoint"]) == {".metadata", "__0_0.distcp", "__1_0.distcp"}
