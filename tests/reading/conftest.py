from tests.journal.conftest import registry_home  # noqa: F401
from tests.state.conftest import closed_runs, storage  # noqa: F401
