import pytest

from testbed.metadata import MetadataServer


@pytest.fixture
def server():
    with MetadataServer() as server:
        yield server
