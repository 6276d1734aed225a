import pytest

from raywatch import Cause
from raywatch.diagnose.evidence import Collective
from raywatch.diagnose.retries import Allowance, Tally, decide_retry
from raywatch.diagnose.stragglers import find_straggler
from raywatch.diagnose.verdict import Remedy, Verdict


def attempts(cause, remedy=Remedy.RESTART, started=True, progress=lambda number: False, **allowance):
    """How many a run gets if each ends the same way. None for more than 50."""
    tally = Tally()
    for number in range(1, 51):
        verdict = Verdict(Cause(cause), remedy, (0,), "")
        tally, reason = decide_retry(verdict, started, progress(number), tally, Allowance(**allowance))
        if reason:
            return number
    return None


@pytest.mark.parametrize(
    ("cause", "options", "expected"),
    [
        ("preemption", {}, None),
        ("node_lost", {}, None),
        ("node_lost", {"started": False}, None),
        ("hang", {}, 3),
        ("network", {"started": False}, 3),
        ("process_killed", {"progress": lambda number: True}, None),
        ("process_killed", {"progress": lambda number: number % 3 == 0}, None),
        ("process_killed", {"progress": lambda number: number == 1}, 4),
        ("user_error", {"remedy": Remedy.END, "progress": lambda number: True}, 1),
        ("user_error", {"remedy": Remedy.END, "max_failures": 2}, 3),
        ("user_error", {"remedy": Remedy.END, "max_failures": -1}, None),
        ("node_lost", {"max_failures": 1}, 2),
        ("preemption", {"max_failures": 1}, None),
        ("preemption", {"remedy": Remedy.MOVE, "max_preemption_failures": 0}, 1),
        ("node_lost", {"remedy": Remedy.MOVE, "max_failures": 1}, None),
        ("network", {"started": False, "controller_failure_limit": 5}, 6),
    ],
)
def test_retries(cause, options, expected):
    assert attempts(cause, **options) == expected


def entries(delay_s, skew_s=0.0, steps=20):
    """Three ranks and two collectives a step. `delay_s(step, rank)` comes on top of 0.1 s of work."""
    entered, now = {rank: [] for rank in range(3)}, 0.0
    for step in range(steps):
        for rank, collectives in entered.items():
            for bucket in range(2):
                at = now + 0.1 + delay_s(step, rank) + 0.001 * bucket + (skew_s if rank == 2 else 0)
                collectives.append(Collective("0", 2 * step + bucket, "all_reduce", (), at, True))
        now += 0.1 + max(delay_s(step, rank) for rank in entered)
    return entered, {0: 0.0, 1: 0.0, 2: skew_s}


def test_a_straggler_and_its_cost():
    straggler = find_straggler(*entries(lambda step, rank: 0.1 * (rank == 1), skew_s=5))
    assert (straggler.rank, straggler.share) == (1, pytest.approx(0.5, abs=0.05))


@pytest.mark.parametrize(
    "delay_s",
    [
        lambda step, rank: 0.005 * rank,
        lambda step, rank: 30.0 * (step == 9 and rank == 0),
        lambda step, rank: 0.1 * (step % 3 == rank),
    ],
    ids=["a little", "one evaluation", "in turns"],
)
def test_no_straggler(delay_s):
    assert find_straggler(*entries(delay_s, skew_s=5)) is None
