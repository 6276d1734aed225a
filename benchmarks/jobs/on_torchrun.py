"""The job under torchrun: torchrun ... -m benchmarks.jobs.on_torchrun FOLDER TIMEOUT_S"""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from benchmarks.jobs import common


def main(folder: str, timeout_s: float) -> None:
    probe = common.Probe(folder, int(os.environ["RANK"]))
    probe.obey("rendezvous")
    # Two processes do not finish their imports within a second of each other, so the short timeout comes later.
    dist.init_process_group("gloo", timeout=timedelta(seconds=5 * timeout_s))
    model = torch.nn.parallel.DistributedDataParallel(common.build_model())
    optimizer = common.build_optimizer(model)
    checkpoint = probe.folder / "state.pt"
    step = common.load_state(model, optimizer, torch.load(checkpoint)) if checkpoint.exists() else 0
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=timeout_s))
    while True:
        probe.obey("step", step)
        common.compute_gradients(model)
        optimizer.step()
        step += 1
        probe.log("step", step)
        if probe.rank == 0 and (common.checkpoint_due(step) or (probe.folder / "notice").exists()):
            (probe.folder / "notice").unlink(missing_ok=True)
            common.save_atomically(common.gather_state(model, optimizer, step), checkpoint)
            probe.log("saved", step)


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
