import pickle

import torch

from raywatch.checkpoint.snapshot import Position
from raywatch.checkpoint.tensors import HostCopy, arrays, plain, to_tensors


def copy_of(tree, reuse=None):
    return plain(tree, HostCopy(None, 0, reuse))


def test_a_copy_reuses_the_memory_of_an_old_one_only_for_the_same_shape_and_type():
    old = copy_of({"same": torch.zeros(2, 3), "reshaped": torch.zeros(4), "cast": torch.zeros(5)})
    now = {"same": torch.rand(2, 3), "reshaped": torch.rand(2, 2), "cast": torch.arange(5, dtype=torch.int32)}
    new = copy_of(now, reuse=old)
    assert [new[name] is old[name] for name in now] == [True, False, False]
    torch.testing.assert_close(to_tensors(new), now, rtol=0, atol=0)


def test_a_copy_made_in_inference_mode_can_be_written_over_outside_it():
    weight = torch.nn.Parameter(torch.ones(3))
    with torch.inference_mode():
        old = copy_of([weight])
    (tensor,) = to_tensors(copy_of([2 * weight], reuse=old))
    assert tensor.tolist() == [2, 2, 2] and not tensor.requires_grad


def test_a_copy_travels_once_and_without_torch():
    (array,) = arrays(copy_of([torch.ones(10_000)]))
    pickled = pickle.dumps(array)
    assert len(pickled) < 41_000 and b"torch" not in pickled
    assert pickle.loads(pickled).tensor().sum() == 10_000


def test_a_batch_moves_only_its_own_fields_of_a_position():
    at = Position(*range(100, 100 + len(Position._fields)))
    assert at.after_batch(7, 16) == at._replace(step=7, batch=at.batch + 1, samples=at.samples + 16)
