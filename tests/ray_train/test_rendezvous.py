import socket
import threading

import pytest

from raywatch.ray_train.rendezvous import await_store


@pytest.mark.parametrize("method", ["env://", "tcp://127.0.0.1:{port}"])
def test_a_rank_waits_until_rank_0_listens_but_not_for_ever(monkeypatch, method):
    with socket.socket() as store:
        store.bind(("127.0.0.1", 0))
        port = store.getsockname()[1]
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        monkeypatch.setenv("MASTER_PORT", str(port) if method == "env://" else "unused")
        assert not await_store(method.format(port=port), timeout_s=0.05)
        threading.Timer(0.05, store.listen).start()
        assert await_store(method.format(port=port), timeout_s=60)


def test_an_address_that_cannot_be_read_is_left_to_torch(monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    assert not await_store("env://", timeout_s=60)
    assert not await_store("tcp://127.0.0.1:port", timeout_s=60)
