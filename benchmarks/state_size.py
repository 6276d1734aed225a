"""Checkpoint stall, rescue time and peak memory by size of state."""

import json
import shutil
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks.results import Results, parser
from tests.state.harness import ProcessCrew, folder, wait_until
from tests.state.run import Run

REPEATS = 5


def memory_mb(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def train(me, megabytes, scratch):
    model = torch.nn.ParameterList(torch.randn(megabytes * 1_000_000 // 8 // 50) for _ in range(50))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    for parameter in model:
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    saves = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, scratch / "local.pt")
        shutil.copy(scratch / "local.pt", scratch / "stored.pt")
        saves.append(time.perf_counter() - began)
        (scratch / "local.pt").unlink()
        (scratch / "stored.pt").unlink()
    before_mb = memory_mb("self", "VmRSS")
    state, stalls, ended = me.track(model=model, optimizer=optimizer), [], None
    for epoch in state.epochs(REPEATS + 1):
        if ended is not None:
            stalls.append(time.perf_counter() - ended)
        me.wait_for_storage()
        for batch in state.batches(range(3)):
            if (epoch, batch) == (REPEATS, 1):
                figures = {"stall_s": statistics.median(stalls), "torch_save_s": statistics.median(saves)}
                (scratch / "figures").write_text(json.dumps([figures, before_mb]))
                me.fire("move")
            optimizer.step()
        ended = time.perf_counter()


def measure(megabytes):
    with tempfile.TemporaryDirectory() as path:
        scratch, run = Path(path), Run(folder(f"{path}/run", keep=1), crew=ProcessCrew)
        crew = run.start(partial(train, megabytes=megabytes, scratch=scratch), 1)
        try:
            wait_until(lambda: crew.fired or crew.ended(), timeout_s=1800)
            assert crew.fired, crew.outcomes
            began = time.perf_counter()
            rescue = run.keeper.rescue([0], set(), patience_s=60)
            rescue_s = time.perf_counter() - began
            assert rescue.source == "rescue", rescue
            peak_mb = memory_mb(crew.processes[0].pid, "VmHWM")
        finally:
            crew.kill()
        run.keeper.flush(600)
        figures, before_mb = json.loads((scratch / "figures").read_text())
    figures.update(rescue_s=rescue_s, write_s=run.keeper.last_write_s, extra_memory_mb=peak_mb - before_mb)
    return {"state_mb": megabytes, **{name: round(value, 4) for name, value in figures.items()}}


def main(argv: list[str] | None = None) -> int:
    flags = parser(__doc__)
    flags.add_argument("--megabytes", type=int, nargs="+", default=[10, 100, 1000])
    options = flags.parse_args(argv)
    for megabytes in options.megabytes:
        Results(options.results, "state_size").record(measure(megabytes), "state_mb")
    return 0


if __name__ == "__main__":
    sys.exit(main())
