from tests.integrations.harness import Script
from tests.runs.faults import Fault


def test_later_seeding_sets_the_ranks_apart_and_goes_through_crashes(cluster):
    whole = Script(cluster, "seeded")
    weights, drawn = whole.value(), whole.lines("drawn-0") + whole.lines("drawn-1")
    assert len({number for _, *numbers in drawn for number in numbers}) == 2 * len(drawn) == 72
    run = Script(cluster, "seeded", [Fault("kill", rank=1, step=10), Fault("kill", rank=0, step=14)])
    assert run.value() == weights
    assert [cause for cause, *_ in run.story] == ["process_killed"] * 2
