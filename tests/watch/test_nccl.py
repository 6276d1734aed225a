import os
import socket
import sys
from types import SimpleNamespace

import pytest
import torch

from raywatch.node import nccl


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
    copied += ["TORCH_DIST_USE_NCCL2", "TORCH_NCCL2_RECONFIGURE_SHRINK_GROW"]
    kept = ["NCCL_HOSTID", "NCCL_COMM_ID", "NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "NCCL_IB_GID_INDEX", "NCCL_NET"]
    kept += ["NCCL_TOPO_FILE", "NCCL_GRAPH_FILE", "NCCL_CONF_FILE", "NCCL_NET_PLUGIN", "NCCL_TUNER_PLUGIN"]
    kept += ["NCCL_DEBUG_FILE", "GLOO_SOCKET_IFNAME", "CUDA_VISIBLE_DEVICES", "PATH"]
    assert nccl.settings_to_copy(dict.fromkeys(copied + kept, "1")) == dict.fromkeys(copied, "1")


@pytest.mark.parametrize(("pattern", "copied"), [("/logs/%h.%p", True), ("/logs/%h", False), ("/logs/%p", False)])
def test_a_debug_file_is_copied_only_if_no_two_ranks_would_share_it(pattern, copied):
    assert bool(nccl.settings_to_copy({"NCCL_DEBUG_FILE": pattern})) == copied


def test_the_settings_that_an_image_makes_for_gib_stay_on_the_head():
    image = {"NCCL_CROSS_NIC": "0", "NCCL_NET_GDR_LEVEL": "PIX", "NCCL_P2P_NET_CHUNKSIZE": "131072", "NCCL_IB_TC": "52"}
    own = {"NCCL_DEBUG": "INFO", "NCCL_P2P_DISABLE": "1"}
    assert nccl.settings_to_copy({"NCCL_NET": "gIB", **image, **own}) == own
    assert nccl.settings_to_copy(image | own) == image | own


OLD, NEW = type("ProcessGroupNCCL", (), {}), type("ProcessGroupNCCL2", (), {})


@pytest.mark.parametrize(
    ("old", "new", "chosen", "asked", "backend", "handling"),
    [
        (OLD, None, {}, "nccl", "nccl-legacy", "3"),
        (OLD, None, {"TORCH_DIST_USE_NCCL2": "1"}, "nccl", "nccl-legacy", "3"),
        (OLD, NEW, {}, "nccl", "nccl-legacy", "3"),
        (OLD, NEW, {"TORCH_DIST_USE_NCCL2": "1"}, "nccl", "nccl2", "0"),
        (OLD, NEW, {}, "cpu:gloo,cuda:nccl2", "nccl2", "0"),
        (NEW, NEW, {}, "nccl", "nccl2", "0"),
        (NEW, NEW, {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "3"}, "nccl", "nccl2", "3"),
    ],
)
def test_error_handling_suits_the_backend_that_torch_has(monkeypatch, old, new, chosen, asked, backend, handling):
    c10d = SimpleNamespace(ProcessGroupNCCL=old, ProcessGroupNCCL2=new)
    monkeypatch.setitem(sys.modules, "torch._C._distributed_c10d", c10d)
    os.environ.update(chosen)
    nccl.prepare(None)
    nccl.choose_error_handling(asked)
    assert (nccl.backend(asked), os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"]) == (backend, handling)


def test_the_description_names_the_backend_that_the_installed_torch_would_build(conf):
    conf["site"].write_text("NCCL_IB_DISABLE=1\n")
    os.environ.update(TORCH_NCCL_ENCRYPTION_PSK="hunter2", HOME="/home")
    nccl.prepare(None)
    described = nccl.describe()
    assert (described["NCCL_IB_DISABLE"], described["TORCH_NCCL_ENCRYPTION_PSK"]) == ("1", "(set)")
    assert "HOME" not in described
    if torch.distributed.is_nccl_available():
        has_legacy = getattr(torch.distributed.distributed_c10d, "_NCCL_LEGACY_AVAILABLE", True)
        assert (described["backend"], described["version"][:2]) == ("nccl-legacy" if has_legacy else "nccl2", "2.")
    else:
        assert described["backend"] == "none"


def test_defaults(tmp_path):
    nccl.prepare(tmp_path)
    assert os.environ["NCCL_DEBUG"] == "WARN"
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
    nccl.choose_error_handling()
    assert os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") == expected


@pytest.mark.parametrize(
    "chosen", [{"NCCL_DEBUG": "VERSION"}, {"NCCL_DEBUG_FILE": "/dev/stderr"}, {"NCCL_DEBUG_FILE": ""}]
)
def test_no_path_when_nccl_writes_to_the_standard_streams(tmp_path, chosen):
    os.environ.update(chosen)
    nccl.prepare(tmp_path)
    assert nccl.log_path() is None
