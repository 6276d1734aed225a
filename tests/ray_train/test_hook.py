"""`on_incident` is called again when it fails."""

import threading
from dataclasses import replace

import pytest
from tenacity import wait_fixed

from raywatch import Cause, Incident
from raywatch.ray_train import hook
from raywatch.ray_train.hook import IncidentHook
from testbed import wait_until

CRASH = Incident(1, "run", 1, 0.0, Cause.UNKNOWN, (0,), None, 5, "crash", (), "restart")
GAVE_UP = replace(CRASH, id=2, summary="gave up", action="gave_up", needs_person=True)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(hook, "BACKOFF", wait_fixed(0.01))
    monkeypatch.setattr(hook, "BACKOFF_WHILE_CLOSING", wait_fixed(0.01))


class Chat:
    def __init__(self, refuses):
        self.refuses, self.calls, self.taken = refuses, [], []

    def __call__(self, incident):
        self.calls.append(incident)
        if self.refuses(incident):
            raise OSError("503 from https://chat.example/hook?key=SECRET")
        self.taken.append(incident)


def test_an_incident_that_is_refused_holds_up_no_later_one_and_arrives_once(caplog):
    chat = Chat(lambda incident: incident is CRASH and GAVE_UP not in chat.taken)
    calls = IncidentHook(chat)
    calls.send(CRASH)
    calls.send(GAVE_UP)
    wait_until(lambda: len(chat.taken) == 2, 60, "both incidents")
    calls.close()
    assert chat.calls[0] is CRASH and chat.taken == [GAVE_UP, CRASH]
    assert caplog.text.count("on_incident failed") == 1 and "SECRET" not in caplog.text


def test_the_end_of_the_run_waits_only_for_the_incident_that_needs_a_person(caplog):
    chat = Chat(lambda incident: incident is CRASH or chat.calls.count(GAVE_UP) < 30)
    calls = IncidentHook(chat)
    calls.send(CRASH)
    calls.send(GAVE_UP)
    calls.close()
    assert chat.taken == [GAVE_UP] and "never took 'crash'" in caplog.text


def test_a_call_for_a_person_outlasts_the_others_but_not_the_deadline(monkeypatch, caplog):
    monkeypatch.setattr(hook, "RETRY_FOR_S", 0.05)
    monkeypatch.setattr(hook, "CLOSE_WITHIN_S", 0.2)
    calls = IncidentHook(Chat(lambda incident: True))
    calls.send(GAVE_UP)
    calls.send(CRASH)
    wait_until(lambda: "never took 'crash'" in caplog.text, 60, "giving up on the crash")
    assert "never took 'gave up'" not in caplog.text
    calls.close()
    assert "never took 'gave up'" in caplog.text


def test_a_call_that_hangs_holds_up_neither_the_next_nor_the_end(monkeypatch, caplog):
    monkeypatch.setattr(hook, "TURN_S", 0.05)
    monkeypatch.setattr(hook, "CLOSE_WITHIN_S", 0.2)
    released = threading.Event()
    chat = Chat(lambda incident: incident is CRASH and not released.wait())
    calls = IncidentHook(chat)
    calls.send(CRASH)
    calls.send(GAVE_UP)
    wait_until(lambda: chat.taken, 60, "the later incident")
    calls.close()
    assert chat.taken == [GAVE_UP] and "never took 'crash'" in caplog.text
    released.set()


def test_nobody_is_called_to_a_hang_that_is_over():
    held = replace(CRASH, action="hold", needs_person=True)
    chat = Chat(lambda incident: incident is held)
    calls = IncidentHook(chat)
    calls.send(held)
    calls.send(CRASH)
    wait_until(lambda: chat.taken, 60, "the recovery")
    chat.refuses = lambda incident: False
    calls.close()
    assert chat.taken == [CRASH]
