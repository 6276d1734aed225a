import uuid

import pytest

from raywatch.checkpoint.storage import Storage
from tests.state.harness import folder
from tests.state.run import OPEN_RUNS


def pytest_collection_modifyitems(items):
    # pyarrow takes up to 7 s to delete a blob on Azurite, so there one kind of damage stands for the others.
    slow = "test_a_damaged_checkpoint_is_passed_over[azure_container-"
    items[:] = [item for item in items if not item.name.startswith(slow) or item.name == f"{slow}flipped bit]"]
    for item in items:
        if item.module.__name__.startswith("tests.state."):
            # A scheduler says this when a scaler has skipped the first step.
            item.add_marker(pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step"))
            item.add_marker(pytest.mark.filterwarnings("ignore:'set_vital' is deprecated"))  # from torchdata


@pytest.fixture(autouse=True)
def closed_runs():
    yield
    for run in list(OPEN_RUNS):
        run.close()


@pytest.fixture
def storage(tmp_path):
    return folder(tmp_path / "run")


@pytest.fixture(params=["folder", "bucket", "google_bucket", "azure_container"])
def any_storage(request, storage):
    if request.param == "folder":
        return storage
    bucket = request.getfixturevalue(request.param)
    return Storage(bucket.filesystem(), f"{bucket.name}/{uuid.uuid4().hex}", 3, 300.0)
