import pytest

from tests.runs.harness import Run


@pytest.fixture(scope="session")
def faultless(local_ray):
    """The tracked job, run to its end with no fault."""
    run = Run(local_ray, config={"step_s": 0})
    run.finish()
    return run


@pytest.fixture
def weights(faultless):
    return faultless.value()
