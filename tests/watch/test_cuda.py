import sys
import threading
from types import SimpleNamespace

import pytest

from raywatch.worker.cuda_probe import queue_stands
from testbed import wait_until


def use_cuda(monkeypatch, query):
    """A process that sees four GPUs, and has a context on the third. Returns each thread's current device."""
    current = {}

    def default_stream(device):
        assert device == current[threading.get_ident()] == 2
        return SimpleNamespace(query=query)

    cuda = SimpleNamespace(is_initialized=lambda: True, device_count=lambda: 4, default_stream=default_stream)
    cuda.set_device = lambda device: current.update({threading.get_ident(): device})
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    monkeypatch.setitem(sys.modules, "torch._C", SimpleNamespace(_cuda_hasPrimaryContext=lambda device: device == 2))
    return current


@pytest.mark.parametrize("empty", [True, False])
def test_only_the_gpu_in_use_is_asked(monkeypatch, empty):
    current = use_cuda(monkeypatch, lambda: empty)
    assert queue_stands(timeout_s=120) is not empty
    assert list(current.values()) == [2]


def test_a_query_that_hangs_costs_one_thread(monkeypatch):
    release, calls = threading.Event(), []
    use_cuda(monkeypatch, lambda: calls.append(1) or release.wait())
    assert [queue_stands(timeout_s=0.01) for _ in range(3)] == [True] * 3
    assert wait_until(lambda: calls) == [1]
    release.set()
    wait_until(lambda: not queue_stands())


@pytest.mark.gpu
def test_a_long_kernel_shows_as_a_queue_that_stands():
    import torch

    torch.cuda._sleep(5 * 10**9)
    assert queue_stands()
    torch.cuda.synchronize()
    assert not queue_stands(timeout_s=120)
