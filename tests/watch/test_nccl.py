import os
import socket

import pytest

from raywatch.watch import nccl


@pytest.fixture(autouse=True)
def conf(tmp_path, monkeypatch):
    """An environment without NCCL's settings, and the paths of the user's and the site's files."""
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(nccl, "_user_conf", lambda: str(tmp_path / "user.conf"))
    monkeypatch.setattr(nccl, "_SITE_CONF", str(tmp_path / "site.conf"))
    return {place: tmp_path / f"{place}.conf" for place in ("user", "site", "named")}


def test_only_settings_that_suit_every_node_are_copied():
    copied = ["NCCL_DEBUG", "NCCL_DEBUG_SUBSYS", "NCCL_IB_DISABLE", "NCCL_NET_GDR_LEVEL", "TORCH_FR_BUFFER_SIZE"]
    copied += ["TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_DISTRIBUTED_DEBUG"]
    kept = ["NCCL_HOSTID", "NCCL_COMM_ID", "NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "NCCL_IB_GID_INDEX", "NCCL_NET"]
    kept += ["NCCL_TOPO_FILE", "NCCL_GRAPH_FILE", "NCCL_CONF_FILE", "NCCL_NET_PLUGIN", "NCCL_TUNER_PLUGIN"]
    kept += ["NCCL_DEBUG_FILE", "GLOO_SOCKET_IFNAME", "CUDA_VISIBLE_DEVICES", "PATH"]
    assert nccl.settings_to_copy(dict.fromkeys(copied + kept, "1")) == dict.fromkeys(copied, "1")


@pytest.mark.parametrize(("pattern", "copied"), [("/logs/%h.%p", True), ("/logs/%h", False), ("/logs/%p", False)])
def test_a_debug_file_is_copied_only_if_no_two_ranks_would_share_it(pattern, copied):
    assert bool(nccl.settings_to_copy({"NCCL_DEBUG_FILE": pattern})) == copied


def test_defaults(tmp_path):
    nccl.prepare(tmp_path)
    assert (os.environ["NCCL_DEBUG"], os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"]) == ("WARN", "3")
    assert nccl.log_path() == str(tmp_path / f"raywatch-nccl-{os.getpid()}.log")
    assert nccl.is_own_log(nccl.log_path())


@pytest.mark.parametrize("place", ["environment", "user", "site", "named"])
def test_the_users_choice_stands_wherever_it_was_made(tmp_path, conf, place):
    chosen = {"NCCL_DEBUG": "info", "NCCL_DEBUG_FILE": "/logs/%h-%p.txt"}
    if place == "environment":
        os.environ.update(chosen)
    else:
        conf[place].write_bytes(b"# caf\xe9\n\n" + "".join(f"{k}={v}\n" for k, v in chosen.items()).encode())
    if place == "named":
        os.environ["NCCL_CONF_FILE"] = str(conf[place])
    nccl.prepare(tmp_path)
    assert {name: os.environ[name] for name in chosen if name in os.environ} == (
        chosen if place == "environment" else {}
    )
    assert nccl.log_path() == f"/logs/{socket.gethostname().split('.')[0]}-{os.getpid()}.txt"
    assert not nccl.is_own_log(nccl.log_path())


def test_the_users_file_outranks_the_sites_and_a_comment_sets_nothing(tmp_path, conf):
    conf["user"].write_text("#NCCL_DEBUG=INFO\nNCCL_DEBUG_FILE=mine.log")
    conf["site"].write_text("NCCL_DEBUG_FILE=/site.log\n")
    nccl.prepare(tmp_path)
    assert (os.environ["NCCL_DEBUG"], nccl.log_path()) == ("WARN", os.path.abspath("mine.log"))


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}, "0"),
        ({"NCCL_ASYNC_ERROR_HANDLING": "2"}, "2"),
        ({"TORCH_NCCL_BLOCKING_WAIT": "1"}, None),
    ],
)
def test_the_users_error_handling_stands(tmp_path, chosen, expected):
    os.environ.update(chosen)
    nccl.prepare(tmp_path)
    assert os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") == expected


@pytest.mark.parametrize(
    "chosen", [{"NCCL_DEBUG": "VERSION"}, {"NCCL_DEBUG_FILE": "/dev/stderr"}, {"NCCL_DEBUG_FILE": ""}]
)
def test_no_path_when_nccl_writes_to_the_standard_streams(tmp_path, chosen):
    os.environ.update(chosen)
    nccl.prepare(tmp_path)
    assert nccl.log_path() is None
