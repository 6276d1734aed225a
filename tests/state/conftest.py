import uuid

import pytest

from raywatch.state.link import Storage
from tests.state.harness import folder


def pytest_collection_modifyitems(items):
    for item in items:
        if item.module.__name__.startswith("tests.state."):
            # A scheduler says this when a scaler has skipped the first step.
            item.add_marker(pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step"))
            item.add_marker(pytest.mark.filterwarnings("ignore:'set_vital' is deprecated"))  # from torchdata


@pytest.fixture
def storage(tmp_path):
    return folder(tmp_path / "run")


@pytest.fixture(params=["folder", "bucket", "google_bucket", "azure_container"])
def any_storage(request, storage):
    if request.param == "folder":
        return storage
    bucket = request.getfixturevalue(request.param)
    return Storage(bucket.filesystem(), f"{bucket.name}/{uuid.uuid4().hex}", 3, 300.0)
