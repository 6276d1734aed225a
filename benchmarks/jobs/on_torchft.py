"""One torchft replica of the job. `benchmarks.jobs.restarter` starts it, and reads its standard output."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torchft import Manager, ProcessGroupGloo

from benchmarks.jobs import common
from benchmarks.jobs.restarter import IN_TORCHFT, WORKING


def main(folder: str, rank: int, timeout_s: float) -> None:
    # Only marks may reach the restarter, so whatever else is printed goes to standard error.
    marks = os.dup(1)
    os.dup2(2, 1)
    probe = common.Probe(folder, rank)
    model = common.build_model()
    optimizer = common.build_optimizer(model)
    parameters = list(model.parameters())
    store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    timeout = timedelta(seconds=timeout_s)
    probe.obey("rendezvous")
    manager = Manager(
        pg=ProcessGroupGloo(timeout=timeout),
        load_state_dict=lambda state: common.load_state(model, optimizer, state),
        state_dict=lambda: common.gather_state(model, optimizer, 0),
        min_replica_size=1,
        replica_id=f"replica_{rank}",
        rank=0,
        world_size=1,
        store_addr=os.uname().nodename,
        store_port=store.port,
        timeout=timeout,
        connect_timeout=timeout,
    )
    while True:
        os.write(marks, WORKING)
        probe.obey("step", manager.current_step())
        manager.start_quorum()
        common.compute_gradients(model)
        os.write(marks, IN_TORCHFT)
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        flat = torch.nn.utils.parameters_to_vector(gradients)
        manager.allreduce(flat).wait()
        if not manager.should_commit():
            continue
        torch.nn.utils.vector_to_parameters(flat, gradients)
        optimizer.step()
        step = manager.current_step()
        probe.log("step", step)
        if rank == 0 and common.checkpoint_due(step):
            common.save_atomically(common.gather_state(model, optimizer, step), probe.folder / "state.pt")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))
