import threading
import time

import pytest
import torch

from raywatch.checkpoint import side_stream as cuda
from raywatch.checkpoint.tensors import on_host
from raywatch.worker import staging
from raywatch.worker.objects.group import Group
from raywatch.worker.objects.pickles import Dump, loads
from raywatch.worker.samples import sample
from tests.state.harness import Fault, ProcessCrew
from tests.state.loops import Loop
from tests.state.run import Run
from tests.state.test_exactness import check


@pytest.mark.parametrize(("mode", "unsafe"), [("0", False), ("1", True), ("2", True), ("3", False)])
def test_which_nccl_modes_hide_an_abort(monkeypatch, mode, unsafe):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", mode)
    assert cuda.aborts_look_finished() == unsafe


def test_the_actors_thread_takes_the_ranks_gpu_before_it_touches_cuda(storage, monkeypatch):
    """torch.cuda is played by a recorder of which thread has set which device."""
    devices, copiers, copy = {}, [], staging.copy_to_host
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: devices.update({threading.get_ident(): device}))
    record = lambda: copiers.append(devices.get(threading.get_ident()))  # noqa: E731
    monkeypatch.setattr(staging, "copy_to_host", lambda *arguments: record() or copy(*arguments))
    side = cuda.SideStream.__new__(cuda.SideStream)
    side._home, side._streams = torch.device("cuda", 3), {}
    monkeypatch.setattr(Group, "side", property(lambda self: side, lambda self, value: None), raising=False)
    assert Run(storage).fail(Loop(), 3, Fault("kill", 0, "forward", 1, 2)).step == 7
    assert torch.device("cuda", 3) in copiers


@pytest.mark.gpu
def test_own_state_on_a_gpu_comes_back_in_its_layout():
    base = torch.randn(4, 6, device="cuda")
    tree = [base, base[1:, ::2], torch.tensor(3, device="cuda"), torch.ones(2)]
    loaded = loads(Dump(tree).finish())
    torch.testing.assert_close(loaded, tree, rtol=0, atol=0, check_stride=True)
    assert loaded[0].untyped_storage().data_ptr() == loaded[1].untyped_storage().data_ptr()


@pytest.mark.gpu
def test_copies_keep_values_whatever_the_layout():
    side = cuda.SideStream({torch.device("cuda", 0)})
    image = torch.randn(2, 3, 4, 5, device="cuda")
    large = torch.randn(cuda.STAGING_BYTES + 3, device="cuda", dtype=torch.bfloat16)
    tensors = [image, image.to(memory_format=torch.channels_last), image[:, ::2], image.sum(), image[:0], large]
    side.drain()
    for tensor in tensors:
        assert torch.equal(on_host(tensor, side, time.monotonic() + 60), tensor.cpu())


@pytest.mark.gpu
def test_a_busy_compute_stream_blocks_neither_the_copy_nor_the_deadline():
    side, weights = cuda.SideStream({torch.device("cuda", 0)}), torch.ones(1000, device="cuda")
    side.drain()
    sample([weights], side, time.monotonic() + 60)  # as the first routine snapshot does
    torch.cuda._sleep(20_000_000_000)  # about ten seconds, in place of a stuck collective
    (busy,) = side.record()
    assert on_host(weights, side, time.monotonic() + 60).sum() == 1000
    assert sample([weights], side, time.monotonic() + 60) == sample([torch.ones(1000)], None, 0)
    with pytest.raises(TimeoutError):
        cuda.wait_for(busy, time.monotonic() + 0.01)
    side.drain()


@pytest.mark.gpu
@pytest.mark.parametrize("fault", [Fault("kill", 1, "forward", 1, 2), Fault("kill", 0, "evaluation", 1)], ids=str)
def test_a_run_on_a_gpu_ends_like_one_without_a_fault(fault):
    loop = Loop(device="cuda", data="ray", batch_norm=True, evaluate=True)
    assert check(loop, 2, [fault], ProcessCrew).rescues[0].source in ("rescue", "snapshot")
