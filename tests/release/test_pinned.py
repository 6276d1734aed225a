"""Programs that were written against the last release keep working. `surface.py` says how to pin the next one."""

import json
from dataclasses import field, fields, make_dataclass
from pathlib import Path

import pytest

import raywatch
from raywatch.journal import metrics
from raywatch.ui.commands import logs
from tests.release import surface

PINNED = json.loads(Path(__file__).with_name("pinned.json").read_text())


@pytest.fixture(autouse=True)
def registry(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYWATCH_HOME", str(tmp_path / "home"))


@pytest.mark.parametrize("part", ["api", "commands", "routes"])
def test_nothing_is_gone_or_changed(part):
    assert surface.broken(PINNED[part], getattr(surface, part)()) == {}


def test_the_helpers_for_lightning_and_hugging_face_take_what_they_took():
    pytest.importorskip("lightning"), pytest.importorskip("transformers")
    assert surface.broken(PINNED["helpers"], surface.helpers()) == {}


def test_every_json_field_and_metric_is_there(tmp_path):
    assert surface.broken(PINNED["outputs"], surface.outputs(tmp_path)) == {}


@pytest.mark.parametrize(("place", "breaks"), [(0, True), (99, False)])
def test_a_new_setting_may_only_come_last(monkeypatch, place, breaks):
    settings = [(each.name, each.type, field(default=each.default)) for each in fields(raywatch.WatchConfig)]
    settings.insert(place, ("new", int, field(default=1)))
    monkeypatch.setattr("raywatch.config.WatchConfig", make_dataclass("WatchConfig", settings))
    assert ("WatchConfig[0]" in (found := surface.broken(PINNED["api"], surface.api()))) == bool(found) == breaks


def test_a_lost_flag_and_a_newly_required_one_are_noticed(monkeypatch):
    options = {each.name: each for each in logs.command.params}
    monkeypatch.setattr(options["nccl"], "opts", ["--only-nccl"])
    monkeypatch.setattr(options["rank"], "required", True)
    assert surface.broken(PINNED["commands"], surface.commands()).keys() == {
        "raywatch logs --nccl",
        "raywatch logs requires",
    }


def test_a_changed_field_and_a_changed_metric_are_noticed(tmp_path, monkeypatch):
    to_dict = raywatch.Incident.to_dict
    monkeypatch.setattr(raywatch.Incident, "to_dict", lambda self: {**to_dict(self), "step": str(self.step)})
    monkeypatch.setitem(metrics.GAUGES, "step", ("", ("rank",)))
    found = surface.broken(PINNED["outputs"], surface.outputs(tmp_path))
    assert found.keys() == {"Incident.to_dict: .step", "metric raywatch_step"}
