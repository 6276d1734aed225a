import pytest
import torch

from raywatch.checkpoint.snapshot import Position
from raywatch.checkpoint.tensors import all_finite, copy_to_host, from_bytes, to_bytes


def test_a_copy_takes_the_values_whatever_the_layout_and_no_gradient():
    complex_values = torch.randn(2, 3, dtype=torch.complex64)
    sources = [torch.nn.Parameter(torch.randn(2, 3)), torch.randn(3, 2).t(), complex_values.conj()]
    targets = [torch.empty(each.shape, dtype=each.dtype) for each in sources]
    copy_to_host(sources, targets, None, 0)
    assert to_bytes(targets) == to_bytes(sources) and not targets[0].requires_grad


@pytest.mark.filterwarnings("error")
def test_bytes_become_a_tensor_without_a_warning():
    for tensor in (torch.randn(2, 3).bfloat16(), torch.empty(0, 3).bfloat16()):
        assert from_bytes(*to_bytes([tensor]), "bfloat16", tuple(tensor.shape)).equal(tensor)


def test_values_are_finite_even_if_their_sum_is_not():
    large = torch.full((10,), 60_000.0, dtype=torch.float16)
    assert all_finite([large, torch.arange(3), torch.empty(0)])
    assert not all_finite([large, torch.tensor([float("inf"), -float("inf")])])


def test_a_batch_moves_only_its_own_fields_of_a_position():
    at = Position(*range(100, 100 + len(Position._fields)))
    assert at.after_batch(7, 16) == at._replace(step=7, batch=at.batch + 1, samples=at.samples + 16)
