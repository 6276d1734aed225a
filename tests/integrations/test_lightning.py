import functools
import json
import multiprocessing.forkserver
from pathlib import Path

import pytest

pl = pytest.importorskip("lightning.pytorch")

import torch  # noqa: E402
from lightning.pytorch.callbacks import StochasticWeightAveraging  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402

import raywatch.lightning  # noqa: E402
from raywatch import frameworks  # noqa: E402
from tests.integrations import lit  # noqa: E402
from tests.integrations.harness import Script, files_in  # noqa: E402
from tests.runs.faults import Fault as RealFault  # noqa: E402
from tests.state.harness import Fault, ProcessCrew, folder  # noqa: E402
from tests.state.run import OPEN_RUNS, Run  # noqa: E402

RELEASED = Path(__file__).parent / "released_lightning"


@pytest.fixture(scope="module", autouse=True)
def forks_with_lightning():
    server = multiprocessing.forkserver._forkserver
    before = server._preload_modules
    server._stop()
    server.set_forkserver_preload([*before, lit.__name__])
    yield
    server._stop()
    server.set_forkserver_preload(before)
    for run in list(OPEN_RUNS):
        run.close()


class Fit:
    """One run of a variant, without Ray. Each attempt but the last ends in one of the faults."""

    def __init__(self, path, variant, faults=(), workers=None, **config):
        path.mkdir(exist_ok=True)
        self.path, self.run = path, Run(folder(path / "run"), crew=ProcessCrew, step_s=0.001, budget=1e-9)
        function = functools.partial(lit.fit_in_crew, {"folder": str(path), "variant": variant, **config})
        workers = workers or [2] * (len(faults) + 1)
        for fault, count in zip(faults, workers, strict=False):
            self.run.fail(function, count, fault)
        self.values = self.run.finish(function, workers[-1])

    def lines(self, name):
        return [json.loads(line) for line in (self.path / name).read_text().splitlines()]

    def once(self, name):
        """An attempt writes a line again if the one before had come that far."""
        return list({json.dumps(line): line for line in self.lines(name)}.values())

    def samples(self, epoch, ranks=2):
        batches = {(rank, index): each for rank in range(ranks) for at, index, each in self.lines(f"batches-{rank}") if at == epoch}
        return [sample for batch in batches.values() for sample in batch]

    @property
    def redone(self):
        return [reached - each.step for reached, each in zip(self.run.reached, self.run.rescues, strict=True)]

    def assert_equals(self, other):
        for name in ("batches-0", "batches-1", "logged", "reports"):
            assert self.once(name) == other.lines(name), name
        assert self.values == other.values


@pytest.fixture(scope="module")
def without_faults(tmp_path_factory):
    return functools.cache(lambda variant: Fit(tmp_path_factory.mktemp(variant), variant))


FAULTS = {
    "plain": [
        (Fault("kill", 1, "step", 0, 3), 0),
        (Fault("raise", 0, "step", 1, 0), 0),
        (Fault("move", 1, "step", 1, 2), 0),
        (Fault("kill", 0, "epoch end", 1), 1),
        (Fault("kill", 1, "updated", 2, 2), 0),
        (Fault("kill", 1, "validation", 3, 5), 1),
    ],
    "datamodule": [
        (Fault("kill", 1, "step", 0, 5), 0),
        (Fault("kill", 0, "validation", 1, 2), 0),
        (Fault("kill", 1, "validation", 1, 5), 1),
        (Fault("move", 0, "step", 2, 3), 0),
    ],
    "manual": [(Fault("kill", 0, "step", 0, 4), 0), (Fault("kill", 1, "step", 2, 1), 0)],
    "several": [(Fault("kill", 1, "step", 1, 3), 0)],
}


@pytest.mark.slow
@pytest.mark.parametrize("variant", FAULTS)
def test_faults_change_no_batch_weight_logged_value_or_best_model(tmp_path, without_faults, variant):
    faults, redone = zip(*FAULTS[variant], strict=True)
    fit = Fit(tmp_path, variant, faults)
    fit.assert_equals(without_faults(variant))
    assert fit.redone == list(redone)
    assert fit.run.said("warning") == []
