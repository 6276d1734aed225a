import pytest
import torch

from tests.store.rig import Nodes


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine torch's threads spend seconds in waiting for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def nodes(tmp_path):
    nodes = Nodes(tmp_path)
    nodes["a"], nodes["b"]
    yield nodes
    nodes.close()
