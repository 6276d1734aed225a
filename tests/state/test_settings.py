"""What a checkpoint keeps of `train_loop_config`."""

from argparse import Namespace
from dataclasses import dataclass

import numpy

from raywatch.checkpoint.settings import changes, describe


@dataclass
class Data:
    url: str
    workers: int


def config(secret, lr=0.1, workers=2):
    return {
        "args": Namespace(hf_token=secret, lr=numpy.float64(lr), fused=True, seed=None),
        "data": [Data(f"https://me:{secret}@host/x", workers), secret.encode()],
        "accessToken": secret,
        "mixture": {f"https://me:{secret}@host/x": 0.5},
        "files": [secret] * 50,
        "client": ValueError(secret),
        "tags": {"a", "b", "c"},
        "thing": object(),
    }


def test_numbers_and_flags_are_kept_wherever_they_are_and_no_text_is():
    kept = describe(config("hunter2"))
    assert "hunter2" not in str(kept)
    assert [kept[name] for name in ("args.lr", "args.fused", "args.seed", "data[0].workers")] == [
        *("0.1", "True", "None", "2")
    ]
    assert changes(kept, describe(config("hunter2"))) is None


def test_a_change_of_anything_is_named():
    said = changes(describe(config("hunter2")), describe(config("hunter3", lr=1e-5, workers=4)))
    assert (
        "(args.hf_token: changed; args.lr: 0.1 -> 1e-05; data[0].url: changed; data[0].workers: 2 -> 4; "
        "data[1]: changed; accessToken: changed; files: changed; client: changed)"
    ) in said


def test_the_text_in_an_older_manifest_is_neither_shown_nor_called_a_change():
    old = {"args": "Namespace(hf_token='hunter2')", "pin": "'1234'", "gone": "['hunter2']", "epochs": "2"}
    now = {"args": Namespace(hf_token="hunter2"), "pin": "1234", "epochs": 3}
    assert changes(old, describe(now)) == "train_loop_config differs from the checkpoint's (epochs: 2 -> 3)"


def test_no_config_can_break_a_run():
    class Awkward:
        def __repr__(self):
            raise RuntimeError

    circle = {"awkward": Awkward(), "huge": 10**5000}
    circle.update({str(key): circle for key in range(50)})
    assert len(describe(circle)) == 1000 and describe(None) == {}
