import gzip
import json
import sys


def test_the_last_call_for_a_person_outlasts_a_503_and_no_secret_gets_out(local_ray):
    storage, inbox = local_ray.shared / "leaky", local_ray.shared / "leaky-inbox"
    done = local_ray.head.run([sys.executable, "-m", "tests.runs.leaky", storage, inbox], input="hunter2")
    console = done.stdout + done.stderr

    last = json.loads(inbox.read_text())[-1]
    assert "HTTP Error 503" in console and (last["action"], last["needs_person"]) == ("gave_up", True), console
    assert "https://***@data.example/a?***" in last["summary"]
    assert "hunter2" not in console + inbox.read_text()
    assert json.loads(next(storage.rglob("manifest.json")).read_text())["config"]["args.lr"] == "0.1"
    for path in (*storage.rglob("*"), *(local_ray.head.home / ".raywatch").rglob("*")):
        if path.is_file():
            assert b"hunter2" not in (gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes()), path
