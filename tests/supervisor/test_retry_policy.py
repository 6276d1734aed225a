"""How many attempts a run gets, from what its ranks raise."""

import signal
from types import SimpleNamespace

import pytest

from raywatch import Cause
from raywatch.diagnose.evidence import Exit
from raywatch.diagnose.explain import Finding
from raywatch.diagnose.moves import Prospects, judge_growth, judge_notice
from raywatch.diagnose.retries import Allowance
from raywatch.diagnose.view import Failure, View
from raywatch.supervisor.retry_policy import RetryPolicy
from tests.diagnose.test_verdicts import PEER_GONE, judge, raised, rank


def learn(retry_policy, verdict, step, step_s=1.0, nodes="ab"):
    """The reason to give up after an attempt that got to `step`, which is None if it took none."""
    seats = [SimpleNamespace(node=SimpleNamespace(id=node)) for node in nodes]
    attempt = SimpleNamespace(launched_at=1.0, under_way_at=step and 2.0, step=step or 0, seats=seats, safe_step=0)
    return retry_policy.learn(attempt, verdict, 0, step_s)


def non_finite(lasting=False):
    return Failure("", "the weights are NaN", Finding(Cause.NON_FINITE, (), ""), 1.0, lasting)


@pytest.mark.parametrize("max_failures", [0, 5, -1])
@pytest.mark.parametrize(
    ("again_at", "step_s", "stops"),
    [(1000, 1, True), (990, 1, True), (1040, 1, True), (1500, 0.01, True), (1500, 1, False), (9000, 0.01, False)],
)
def test_non_finite_weights_get_one_more_try_at_a_step(max_failures, again_at, step_s, stops):
    retry_policy, verdict = RetryPolicy(Allowance(max_failures)), judge([rank(0, failure=non_finite()), rank(1)])
    assert learn(retry_policy, verdict, 1000, step_s) is None
    reason = learn(retry_policy, verdict, again_at, step_s)
    assert "came back" in reason if stops else reason is None


@pytest.mark.parametrize("max_failures", [0, 5, -1])
def test_non_finite_weights_stop_a_run_that_asked_for_it(max_failures):
    verdict = judge([rank(0, failure=non_finite(lasting=True))])
    assert "on_non_finite" in learn(RetryPolicy(Allowance(max_failures)), verdict, 10)


@pytest.mark.parametrize(
    "peer",
    [
        {"failure": raised(PEER_GONE, 3)},
        {"failure": raised("ValueError: Input contains NaN.", 3)},
        {"exit": Exit(signal.SIGABRT, None, last_output=(PEER_GONE,))},
    ],
)
def test_non_finite_weights_outrank_what_follows_from_them(peer):
    verdict = judge([rank(0, **peer), rank(1, failure=non_finite())])
    assert (verdict.cause, verdict.ranks) == ("non_finite", (1,))


def test_a_growth_after_a_preemption_uses_no_retry():
    retry_policy, prospects = RetryPolicy(Allowance(1, 1, 1)), Prospects(True, 2, False, False)
    notice = judge_notice(View((rank(0), rank(1, draining=True))), prospects, 0, 0)
    assert learn(retry_policy, notice, 10) is None
    growth = judge_growth(View((rank(0),)), prospects, 5, 2, retry_policy.shrunk_by(1))
    assert [learn(retry_policy, growth, 10) for _ in range(5)] == [None] * 5
    assert "max_preemption_failures" in learn(retry_policy, notice, 20)


@pytest.mark.parametrize("text", ["OSError: [Errno 116] Stale file handle", PEER_GONE])
def test_attempts_that_keep_failing_before_their_first_step_end_the_run(text):
    retry_policy, verdict = RetryPolicy(Allowance()), judge([rank(0, failure=raised(text, 9))])
    assert [learn(retry_policy, verdict, None) for _ in range(3)] == [None, None, "3 attempts made no progress"]
