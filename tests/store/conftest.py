import pytest

from tests.store.rig import Nodes


@pytest.fixture
def nodes(tmp_path):
    nodes = Nodes(tmp_path)
    nodes["a"], nodes["b"]
    yield nodes
    nodes.close()
