"""An export gives the plain log's answer, or a message that names the problem."""

import json
import random

import pytest

from raywatch.diagnose.explain import explain, explain_together
from raywatch.ui.logfiles import reader
from tests.diagnose.test_explain import (
    BUG,
    EXCEPTIONS,
    KILLED,
    MESSAGES,
    NOTICE,
    OOM,
    PEER,
    RESTART,
    STORIES,
    TIMEOUT,
    steps,
)
from tests.diagnose.test_explain_kinds import KINDS
from tests.ui.exports import EXPORTS, START_NS, as_csv, entries, kubectl, timed
from tests.ui.test_explain import run

TEXTS = [
    *("\n".join(parts) for _, parts in (*STORIES.values(), *KINDS.values())),
    *(f"{steps(1)}\n{line}" for _, line in MESSAGES),
    *(text for _, text in EXCEPTIONS),
]
LOGS = [text.split("\n") for text in TEXTS]
CHATTER = ["GET /healthz 200", "sync: done", "flush failed, retrying", "flush succeeded"]


@pytest.fixture
def answer(tmp_path):
    def read(*texts):
        for number, text in enumerate(texts):
            (tmp_path / str(number)).write_bytes(text.encode())
        logs = reader.LogReader()
        finding = explain_together(logs.logs(str(tmp_path / str(number)) for number in range(len(texts))))
        assert not logs.doubts
        return finding

    return read


def with_a_sidecar(rng, rows):
    return sorted(rows + timed(rng, CHATTER * (1 + len(rows) // 9), "sidecar"), key=lambda row: row[0])


@pytest.mark.parametrize("form", EXPORTS)
def test_cloud_logging_gives_the_plain_logs_answer(form, answer):
    rng = random.Random(form)
    for lines in LOGS:
        rows = timed(rng, lines, ties=rng.random() < 0.5)
        rows = with_a_sidecar(rng, rows) if rng.random() < 0.5 else rows
        text = EXPORTS[form](entries(rng, rows, structured=rng.random() < 0.5))
        assert answer(text) == explain(lines), text


@pytest.mark.parametrize("structured", [False, True])
@pytest.mark.parametrize(("prefix", "times"), [(False, True), (True, True), (True, False)])
def test_kubectl_gives_the_plain_logs_answer(prefix, times, structured, answer):
    rng = random.Random(0)
    for lines in LOGS:
        rows = timed(rng, lines, ties=True)
        rows = with_a_sidecar(rng, rows) if prefix else rows
        rows = sorted(rows, key=lambda row: row[1]) if rng.random() < 0.5 else rows  # Without --follow, pod after pod.
        text = kubectl(rows, structured, prefix, times)
        for line_end in ("\n", "\r\n", "\r"):
            assert answer(text.replace("\n", line_end)) == explain(lines), (line_end, text)


def test_pods_that_write_the_same_at_once_give_the_answer_of_one(answer):
    rng = random.Random(0)
    for lines in LOGS:
        rows = [(START_NS + 9 * at + pod, f"pod-{pod}", line) for at, line in enumerate(lines) for pod in range(2)]
        assert answer(EXPORTS["JSON lines"](entries(rng, rows))).cause == explain(lines).cause, lines


def test_entries_shuffled_by_random_ids_give_the_answer_or_say_that_their_order_is_lost(caplog):
    rng = random.Random(0)
    for lines in LOGS:
        caplog.clear()
        result = run("--json", stdin=json.dumps(entries(rng, timed(rng, lines, ties=True), counted_ids=False)))
        cause = json.loads(result.stdout)["cause"] if result.exit_code == 0 else None
        assert cause == (explain(lines).cause or "none") or ("order is lost" in caplog.text and cause != "none"), lines


WARNING = "WARNING upload failed: Connection reset by peer"
PODS = {
    "a peer flushes its steps": ("gpu_oom", [("a", 0, OOM), ("b", 1, steps(1, 30)), ("b", 600, TIMEOUT)]),
    "a peer finishes": ("user_error", [("a", 0, BUG), ("b", 1, steps(1)), ("b", 2, "Training complete.")]),
    "the earliest of equals": ("user_error", [("b", 0, BUG), ("a", 1, KILLED)]),
    "only rank 0 prints steps": (None, [("b", 0, WARNING), ("a", 1, steps(1, 1))]),
    "training outlives an error": (None, [("b", 0, OOM), ("a", 600, steps(1))]),
    "a bug after outlived ones": (
        "user_error",
        [*(("b", n, f"KeyError: {n}") for n in range(9)), ("a", 600, steps(1)), ("b", 601, BUG), ("a", 602, PEER)],
    ),
    "noise at shutdown": (None, [("a", 0, steps(1) + "\nTraining complete."), ("b", 1, WARNING)]),
    "a new pod trains": (None, [("a", 0, steps(1)), ("a", 1, KILLED), ("b", 2, RESTART), ("c", 3, steps(1))]),
    "a new pod fails": ("gpu_oom", [("a", 0, steps(1)), ("a", 1, NOTICE), ("b", 2, RESTART), ("c", 3, OOM)]),
    "no new pod comes": ("preemption", [("a", 0, steps(1)), ("a", 1, NOTICE), ("b", 2, RESTART)]),
    "a slow pod starts": ("user_error", [("a", 0, BUG), ("b", 1, "Resuming from checkpoint 7"), ("b", 600, TIMEOUT)]),
    "a sidecar is done": ("gpu_oom", [("a", 0, OOM), ("b", 600, "upload: done")]),
}


@pytest.mark.parametrize("name", PODS)
def test_what_one_pod_shows_of_another(name, answer):
    rng, (cause, parts) = random.Random(0), PODS[name]
    rows = []
    for pod, second, text in parts:
        rows += timed(rng, text.split("\n"), pod, start_ns=START_NS + second * 10**9)
    assert answer(kubectl(sorted(rows, key=lambda row: row[1]), prefix=True)).cause == cause
    assert answer(as_csv(entries(rng, rows))).cause == cause
    shards = [EXPORTS["JSON lines"](entries(rng, rows[start::2])) for start in range(2)]
    assert answer(*shards).cause == cause


def test_an_audit_entry_explains_a_lost_peer(answer):
    rng = random.Random(0)
    audit = {"protoPayload": {"methodName": "compute.instances.preempted"}, "timestamp": "2026-01-01T01:00:00+01:00"}
    assert answer(json.dumps([audit, *entries(rng, timed(rng, PEER.split("\n")))])).cause == "preemption"


def healthy_entries():
    rng = random.Random(0)
    return entries(rng, timed(rng, steps(1, 9).split("\n")))


def without(key):
    return [{name: value for name, value in entry.items() if name != key} for entry in healthy_entries()]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (EXPORTS["JSON"](healthy_entries())[:-99], "cut short or altered"),
        (EXPORTS["JSON"](healthy_entries())[150:], "not a whole export"),
        (EXPORTS["YAML"](healthy_entries())[:-9], "at line"),
        (EXPORTS["CSV"](healthy_entries()) + 'a,"b', "line 11"),
        ("timestamp,textPayload\n1/2/2026 3:04,step 1", "line 2: the timestamp '1/2/2026 3:04'"),
        (json.dumps(without("timestamp")), "lacks timestamps"),
        (json.dumps(without("textPayload")), "no entry with a textPayload"),
        (as_csv(without("textPayload")), "no entry with a textPayload"),
        ("[]\n", "no entries"),
    ],
    ids=lambda value: value[:20],
)
def test_an_export_that_cannot_be_trusted_is_refused(text, words):
    result = run(stdin=text)
    assert (result.exit_code, result.stdout) == (1, "")
    assert words in result.stderr


def test_exports_have_one_limit_together(tmp_path, monkeypatch):
    (tmp_path / "export").write_text(text := json.dumps(healthy_entries()))
    monkeypatch.setattr(reader, "MOST_EXPORT_BYTES", len(text))
    assert "none" in run(tmp_path / "export").stdout
    assert "for all exports together" in run(tmp_path / "export", "-", stdin=text).stderr
