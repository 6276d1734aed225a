"""Whatever one field of a stored document holds, the commands show the run, and it can go on."""

import copy
import gzip
import json

import pytest

from tests.journal.simulated import SimulatedRun, eventful_run
from tests.ui.test_status_and_logs import raywatch

ODD = [None, "text", {}, [{}], 1e300]


def places(value, path=()):
    """The path of each value in a document, with only the last item of a list."""
    items = value.items() if isinstance(value, dict) else list(enumerate(value))[-1:] if isinstance(value, list) else ()
    for key, item in items:
        yield (*path, key)
        yield from places(item, (*path, key))


def damaged(document):
    for *parents, key in places(document):
        for odd in ODD if key != "format" else ():
            changed = holder = copy.deepcopy(document)
            for parent in parents:
                holder = holder[parent]
            holder[key] = odd
            yield json.dumps(changed).encode()


@pytest.fixture
def run(tmp_path):
    run = eventful_run(tmp_path / "run")
    run.journal.emit("note", message="a note")
    run.journal.output(1, 0, "a line\n")
    run.journal.close()
    return run


@pytest.mark.parametrize("change", [{"updated": None}, {"incidents": [{}]}], ids=["no time", "an empty incident"])
def test_a_damaged_status_is_rebuilt_from_the_events(run, registry_home, change):
    for path in (run.path / "raywatch/status.json", *registry_home.rglob("status.json")):
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    for name in (run.path, "run"):
        assert "hang (restart, 11.2 s down" in raywatch("status", name)
    again = SimulatedRun(run.path)
    again.end()
    assert not again.warnings and again.journal.status()["totals"]["incidents"] == 3


@pytest.mark.parametrize("name", ["status.json", "heartbeat.json", "entry.json", "*.json.gz"])
@pytest.mark.slow
def test_no_value_of_any_field_gives_a_traceback(run, registry_home, name):
    [path] = (registry_home if name == "entry.json" else run.path).rglob(name)
    pack, unpack = (gzip.compress, gzip.decompress) if name.endswith(".gz") else (bytes, bytes)
    document = json.loads(unpack(path.read_bytes()))
    if name == "status.json":  # Without the charts' bulk, and as another machine sees it.
        for series in (document["series"]["step_s"], *document["series"]["metrics"].values()):
            del series["points"][1:]
        next(registry_home.rglob(name)).unlink()
    for content in damaged(document):
        path.write_bytes(pack(content))
        command = {"entry.json": ["status"], "*.json.gz": ["logs", run.path]}.get(name, ["status", run.path])
        assert raywatch(*command)
