import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from raywatch import Cause, Incident
from raywatch.journal.reader import RunNotFound, find_run
from testbed import wait_until
from tests.integrations.chat import webhook

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


@pytest.fixture
def storage(local_ray, request):
    return local_ray.shared / re.sub(r"\W", "", request.node.name)


def run_example(ray, storage, script, *arguments):
    done = ray.head.run([sys.executable, EXAMPLES / script, *arguments], {"RAYWATCH_STORAGE": str(storage)})
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def figure(name, output):
    return float(re.findall(rf"with {name} (\d+\.\d+)", output)[-1])


def status(path):
    try:
        return find_run(str(path)).status()
    except RunNotFound:
        return {}


def test_image_classifier(local_ray, storage):
    output = run_example(local_ray, storage, "image_classifier.py", "--cpu", "--epochs", "3")
    assert figure("accuracy", output) > 70  # of 10 by chance
    assert status(storage / "digits")["step"] == 3 * 20


@pytest.mark.parametrize(
    ("launched", "present", "expected"), [(True, {}, True), (False, {"GPU": 1}, True), (False, {"CPU": 8}, False)]
)
def test_image_classifier_asks_for_gpus_that_are_yet_to_start(monkeypatch, tmp_path, launched, present, expected):
    if launched:
        shutil.copy(ROOT / "cluster.yaml", tmp_path / "ray_bootstrap_config.yaml")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("ray.cluster_resources", lambda: present)
    assert runpy.run_path(str(EXAMPLES / "image_classifier.py"))["cluster_offers_gpus"]() is expected


def test_gpt(local_ray, storage):
    output = run_example(local_ray, storage, "gpt.py", "--steps", "40", "--workers", "1")
    assert figure("loss", output) < 2.5  # from 5.5


def test_ray_data(local_ray, storage):
    output = run_example(local_ray, storage, "ray_data.py", "--epochs", "2")
    assert figure("loss", output) < 0.05
    assert status(storage / "rows")["step"] == 2 * 32


def test_tune_optuna(local_ray, storage):
    pytest.importorskip("optuna")
    output = run_example(local_ray, storage, "tune_optuna.py", "--trials", "1", "--epochs", "2")
    assert figure("loss", output) < 10
    (run,) = storage.glob("search-*")
    assert (status(run)["state"], status(run)["step"]) == ("finished", 2 * 64)


def test_chat_webhook(local_ray, storage):
    inbox = local_ray.shared / "inbox.json"
    example = [EXAMPLES / "chat_webhook.py", "--workers", "1", "--steps", "100000", "--storage", storage]
    argv = [sys.executable, "-m", "tests.integrations.chat", inbox, sys.executable, *example]
    with local_ray.head.popen(argv, stdin=subprocess.PIPE):
        wait_until(lambda: status(storage / "chatty").get("step"), 180, "the first step")
        local_ray.head.run(["raywatch", "drill", "chatty", "crash", "--rank", "0"], check=True)
        posted = wait_until(lambda: inbox.exists() and inbox.read_text(), 180, "the message")
    assert "rank 0" in posted and "training again after" in posted
    wait_until(lambda: not local_ray.leftovers(), 90, "the clean-up")


def test_chat_webhook_sends_text_as_text(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    summary = 'ValueError: <!channel> & "*é*" :x:\n' + "y" * 10_000
    incident = Incident(1, "run", 0, 0.0, Cause.USER_ERROR, (0,), None, 5, summary, (), "gave_up", needs_person=True)
    bodies = []
    with webhook(bodies.append) as url:
        runpy.run_path(str(EXAMPLES / "chat_webhook.py"))["post"](url, incident)
    (body,) = bodies
    assert body["text"].startswith('run needs a person\nraywatch: ValueError: &lt;!channel&gt; &amp; "*é*" :x:\n')
    assert len(body["text"]) == 3000 and body["mrkdwn"] is False
    assert body["blocks"][0]["text"] == {"type": "plain_text", "text": body["text"], "emoji": False}
