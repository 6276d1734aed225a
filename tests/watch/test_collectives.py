import os
import pickle
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from raywatch.diagnose.evidence import Collective
from raywatch.worker.collectives import recent_collectives
from raywatch.worker.cuda_probe import probe
from testbed import wait_until
from tests.watch.scripts import start_fixture  # noqa: F401

RANK = """
    import queue, torch, torch.distributed as dist
    from dataclasses import asdict
    from raywatch.diagnose.stacks import waits_in
    from raywatch.worker.collectives import recent_collectives
    from raywatch.node.stacks import own_stacks

    rank, orders, done = int(sys.argv[1]), queue.Queue(), threading.Event()
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    tensor = torch.ones(3)
    calls = {
        "ddp": lambda: model(torch.ones(4)).sum().backward(),
        "barrier": dist.barrier,
        "broadcast": lambda: dist.broadcast(tensor, 1),
        "send": lambda: dist.recv(tensor, 0) if rank else dist.send(tensor, 1),
        "recv": lambda: dist.send(tensor, 0) if rank else dist.recv(tensor, 1),
        "monitored_barrier": dist.monitored_barrier,
        "all_reduce": lambda: dist.all_reduce(tensor),
    }
    def train():
        while True:
            calls[orders.get()](); done.set()
    threading.Thread(target=train, name="TrainingThread(train)", daemon=True).start()
    while True:
        if order := input():
            done.clear(); orders.put(order)
        say((done.is_set(), [asdict(each) for each in recent_collectives()], waits_in(own_stacks()[0])))
"""


def ask(script, order=""):
    script.tell(order)
    done, entries, call = script.hear()
    entries = [Collective(**entry) for entry in entries]
    return SimpleNamespace(done=done, call=call, entries=entries, open=[each for each in entries if not each.finished])


def test_a_blocked_gloo_call_shows_and_ranks_agree_on_sequences(start, tmp_path):
    early, late = (start(RANK, rank, tmp_path / "store", env={"GLOO_SOCKET_IFNAME": "lo"}) for rank in (0, 1))
    recorded = {"ddp": "all_reduce", "barrier": "barrier", "broadcast": "broadcast", "all_reduce": "all_reduce"}
    for order in ("ddp", "barrier", "broadcast", "send", "recv", "monitored_barrier", "all_reduce"):
        ask(early, order)
        if order != "ddp":
            wait_until(lambda order=order: ask(early).call == order)
        if order in recorded:
            (waiting,) = wait_until(lambda: ask(early).open)
            assert waiting.name == recorded[order]
            assert waiting.sequence > ask(late).entries[-1].sequence
        else:
            assert ask(early).open == []
        ask(late, order)
        wait_until(lambda: all(answer.done and not answer.open for answer in (ask(early), ask(late))))

    shared = ([each for each in ask(rank).entries if not each.point_to_point] for rank in (early, late))
    first, second = ([(each.group, each.sequence, each.name) for each in entries] for entries in shared)
    assert first == second
    assert ask(early).entries[-1].sizes == ((3,),)


def entry(sequence, **changes):
    return {
        "process_group": ("0", "default_pg"),
        "collective_seq_id": sequence,
        "p2p_seq_id": 0,
        "profiling_name": "nccl:all_reduce",
        "input_sizes": [[2, 3]],
        "time_created_ns": sequence * 10**9,
        "state": "completed",
        "retired": False,
        "is_p2p": False,
        **changes,
    }


def use_nccl_dump(monkeypatch, dump):
    """NCCL's recorder is missing from builds of torch for the CPU."""
    monkeypatch.setitem(sys.modules, "torch._C._distributed_c10d", SimpleNamespace(_dump_nccl_trace=dump))


def test_the_limit_does_not_hide_the_oldest_unfinished_entry(monkeypatch):
    send = entry(9, profiling_name="nccl:send 0->1", is_p2p=True, p2p_seq_id=1, state="scheduled")
    entries = [entry(1), entry(2, state="started"), entry(3), entry(4), send]
    use_nccl_dump(monkeypatch, lambda **_: pickle.dumps({"entries": entries}))
    assert recent_collectives(limit=2, timeout_s=120) == (
        Collective("nccl:0", 2, "all_reduce", ((2, 3),), 2.0, finished=False),
        Collective("nccl:0", 4, "all_reduce", ((2, 3),), 4.0, finished=True),
        Collective("nccl:0", 1, "send", ((2, 3),), 9.0, finished=False, point_to_point=True),
    )


@pytest.mark.parametrize("state", ["completed", "started"])
@pytest.mark.parametrize(
    ("members", "closer", "numbers"),
    [
        (["send 0->1", "recv 0<-1"], "coalesced", {"is_p2p": True, "p2p_seq_id": 2, "collective_seq_id": 1}),
        (["_broadcast_oop"] * 2, "ALLGATHER_coalesced", {"collective_seq_id": 2}),
    ],
)
def test_the_members_of_a_batch_end_with_it(monkeypatch, members, closer, numbers, state):
    states = [*((name, "scheduled") for name in members), (closer, state)]
    batch = [entry(at, profiling_name=f"nccl:{name}", state=own, **numbers) for at, (name, own) in enumerate(states, 2)]
    use_nccl_dump(monkeypatch, lambda **_: pickle.dumps({"entries": [entry(1), *batch, entry(9, state="scheduled")]}))
    found = recent_collectives(timeout_s=120)
    assert [each.finished for each in found] == [True, *[state == "completed"] * 3, False]


def test_nccl2s_recorder_is_read_beside_gloos(monkeypatch):
    def dump(backend="gloo", **_):
        at = {"gloo": 1, "nccl2": 2}.get(backend)
        return pickle.dumps({"entries": [entry(at, profiling_name=f"{backend}:barrier")] if at else []})

    monkeypatch.setitem(sys.modules, "torch._C._distributed_c10d", SimpleNamespace(_dump_fr_trace=dump))
    assert [each.group for each in recent_collectives(timeout_s=120)] == ["gloo:0", "nccl2:0"]


def test_a_dump_that_hangs_costs_one_thread_and_one_that_fails_nothing(monkeypatch):
    release, calls = threading.Event(), []
    use_nccl_dump(monkeypatch, lambda **_: calls.append(1) or release.wait())
    assert [recent_collectives(timeout_s=0.01) for _ in range(3)] == [()] * 3
    assert wait_until(lambda: calls) == [1]
    release.set()
    wait_until(lambda: recent_collectives() == () and len(calls) > 1)
    assert sum("flight-recorder" in thread.name for thread in threading.enumerate()) == 1
    wait_until(lambda: probe("raywatch-flight-recorder", lambda: None, 60))


def test_the_probes_import_neither_torch_nor_ray(start):
    script = start("""
        from raywatch.worker import collectives
        from raywatch.sentinel import gpu
        from raywatch.node import nccl
        from raywatch.sentinel import output
        from raywatch.sentinel import processes
        from raywatch.node import stacks
        say((collectives.recent_collectives(), sorted({"torch", "ray"} & set(sys.modules))))
    """)
    assert script.hear() == ((), [])


def test_reading_a_full_recorder_again_and_again_takes_no_more_memory():
    """The idle threads use up glibc's heaps, as Ray's do. Each new thread is then given the next one in turn."""
    code = """
import threading, psutil, torch, torch.distributed as dist
from raywatch.worker.collectives import recent_collectives

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for _ in range(30):
    threading.Thread(target=lambda: (bytearray(5000), threading.Event().wait()), daemon=True).start()
for _ in range(2000):
    dist.all_reduce(torch.ones(3))
for _ in range(8):
    assert len(recent_collectives(timeout_s=60)) == 64
    print(psutil.Process().memory_info().rss)
"""
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TORCH_FR_BUFFER_SIZE": "2000", "MALLOC_ARENA_MAX": "16"}
    first, *_, last = map(int, subprocess.check_output([sys.executable, "-c", code], env=env).splitlines()[-8:])
    assert last - first < 20e6  # Each heap would keep 11 MB.
