import itertools
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raywatch.diagnose.advice import ADVICE
from raywatch.diagnose.causes import Cause
from raywatch.diagnose.explain import explain, explain_exception, explain_together


def raised(exception, source="work()", file="train.py"):
    return f'Traceback (most recent call last):\n  File "{file}", line 7, in main\n    {source}\n{exception}'


def steps(first, count=3):
    return "\n".join(f"step {step} loss 0.5" for step in range(first, first + count))


DURING = "\nDuring handling of the above exception, another exception occurred:\n"
BECAUSE = "\nThe above exception was the direct cause of the following exception:\n"
OOM = raised("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB")
PEER = raised("RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [192.0.2.4]:7001")
BUG = raised("ZeroDivisionError: division by zero")
TIMEOUT = "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE)"
KILLED = "E0101 api.py:869] failed (exitcode: -9) local_rank: 0 (pid: 12) of binary: python"
CHILD_FAILED = raised("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
NOTICE = "PreemptionWatcher: preemption detected, preempted_ranks=[1]"
RESTART = "Attempting to start training worker group of size 2"
KERNEL_OOM = "[81.2] Out of memory: Killed process 12 (python) total-vm:9kB"
MARKED_DEAD = (
    "WARNING The node with node id: ab has been marked dead because the detector has missed too many heartbeats"
)
WORKER_DIED = (
    "Worker unexpectedly exits with a connection error code 2. Some common causes include: (1) the process was killed "
    "by the OOM killer due to high memory usage, (2) ray stop --force was called, or (3) the worker crashed "
    "unexpectedly due to SIGSEGV or another unexpected error."
)

MESSAGES = [
    ("preemption", "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO PREEMPTION ***"),
    ("preemption", "Rank 0 received preemption signal (this_worker_preempted=True)"),
    ("preemption", "operationType: compute.instances.preempted"),
    ("node_lost", MARKED_DEAD + ". This can happen when a (1) raylet crashes unexpectedly (OOM, preempted node)"),
    ("node_lost", "srun: error: Node failure on n4"),
    ("process_killed", WORKER_DIED),
    ("process_killed", "run.sh: line 3:  4242 Killed                  python train.py"),
    ("process_killed", "ProcessExitedException: process 1 terminated with signal SIGSEGV"),
    ("process_killed", "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***"),
    ("hang", "INFO: task python:311 blocked for more than 120 seconds."),
    ("hang", "`ray.train.report` has not been called by all 4 workers in the group."),
    ("host_oom", KERNEL_OOM),
    ("host_oom", "    Reason:       OOMKilled"),
    ("host_oom", "ray.exceptions.OutOfMemoryError: 1 worker(s) were killed due to the node running low on memory."),
    ("gpu_oom", "n1:7:9 [0] include/alloc.h:179 NCCL WARN Cuda failure 'out of memory'"),
    ("gpu_hardware", "NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus."),
    ("network", "n1:7:9 [0] NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory"),
    ("network", "n1:7:9 [0] NCCL WARN socketStartConnect: Connect to 192.0.2.9<4100> failed : No route to host"),
    ("collective_timeout", "RuntimeError: Rank 0 failed to pass monitoredBarrier in 2000 ms"),
    ("shared_memory", "NCCL WARN Error: failed to extend /dev/shm/nccl-a1 to 9637892 bytes"),
    ("storage", "OSError: When completing upload for key 'a' in bucket 'b': AWS Error SLOW_DOWN during PutObject"),
    ("storage", "nfs: server files not responding, still trying"),
    ("environment", "Failed to initialize NVML: Driver/library version mismatch"),
    ("user_error", "NVRM: Xid (PCI:0000:3b:00): 31, pid=1, MMU Fault"),
    ("unknown", "Job 'raysubmit_1' failed"),
    (None, "NCCL_TIMEOUT=1800 max_preemption_failures=-1 preemptible=True oom_retry=True"),
    (None, 'config: {"preempted": false, "OOMKilled": false, "exit_code": 0}'),
    (None, "Registered preemption handler; will save if the node is preempted"),
    (None, "n1:7:7 [0] NCCL INFO NET/Plugin: libnccl-net.so: cannot open shared object file"),
    (None, "NVRM: Xid (PCI:0000:3b:00): 145, RLW_RXPIPE Nonfatal XC0 i0 Link 02"),
    ("gpu_hardware", "NVRM: Xid (PCI:0000:3b:00): 149, NETIR_LINK_EVT Fatal XC0 i0 Link 02"),
    ("gpu_hardware", "NVRM: Xid (PCI:0:3b:00): 154, GPU recovery action changed from 0x0 to 0x1 (GPU Reset Required)"),
    ("environment", "host:41:41 [0] net.cc:579 NCCL WARN Error: network gIB not found."),
    (None, "NVRM: Xid (PCI:0000:3b:00): 63, Row Remapper: New row marked for remapping"),
    (None, "4 trials: 4 done, 0 failed"),
    (None, ""),
]

STORIES = {
    "a cause after its symptom": ("gpu_oom", [PEER, OOM, CHILD_FAILED]),
    "the kernel explains a kill": ("host_oom", [KILLED, CHILD_FAILED, KERNEL_OOM]),
    "a kill explains a lost peer": ("process_killed", [PEER, WORKER_DIED]),
    "a timeout explains a dead worker": ("collective_timeout", [TIMEOUT, WORKER_DIED, PEER]),
    "a bug before the launcher's kill": ("user_error", [BUG, KILLED]),
    "a notice long before the loss": ("preemption", [NOTICE, steps(1, 50), MARKED_DEAD, PEER]),
    "a notice does not explain a bug": ("user_error", [NOTICE, steps(1), BUG]),
    "an earlier attempt's error": ("collective_timeout", [NOTICE, MARKED_DEAD, RESTART, steps(1), TIMEOUT]),
    "a restart that fails anew": ("gpu_oom", [NOTICE, RESTART, OOM]),
    "a restart with no machines": ("preemption", [NOTICE, RESTART, "The worker group startup timed out after 60 s"]),
    "a restart that trains": (None, [KILLED, RESTART, steps(1)]),
    "an error that training outlives": (None, [OOM, steps(1)]),
    "an outlived error explains no kill": ("process_killed", [OOM, steps(1), KILLED]),
    "peers print the step they were in": ("gpu_oom", [OOM, steps(5, 1), steps(5, 1)]),
    "a peer's buffered output": ("user_error", [BUG, steps(1, 30), PEER]),
    "stdout after stderr": ("gpu_oom", [OOM, CHILD_FAILED, steps(1, 30)]),
    "a retried error": (None, ["upload failed: Connection reset by peer, retrying", steps(1, 1)]),
    "a retry that works": (None, ["AWS Error SLOW_DOWN, retrying", "upload succeeded"]),
    "retries that never end": ("network", ["Connection refused, retrying"] * 9),
    "a traceback, then a retry": ("peer_lost", [OOM, "halving the batch size", steps(1), PEER]),
    "a retry, then its traceback": ("collective_timeout", ["eval failed, skipping it", BUG, TIMEOUT]),
    "a bug after a handled one": ("user_error", ["eval failed, skipping it", OOM, "loading", BUG, PEER]),
    "an optional package": ("user_error", ["apex is absent: No module named 'apex'", BUG]),
    "a warning that training outlives": (None, ["NCCL WARN Cuda failure 'out of memory'", steps(1, 1)]),
    "noise at shutdown": (None, ["Training complete.", "[W101 TCPStore.cpp:125] recvValue failed on SocketImpl"]),
    "an error in a destructor": (None, [steps(1), "Exception ignored in: <function __del__>", BUG]),
    "a destructor after a bug": ("user_error", [BUG, "Exception ignored in: <function __del__>", OOM, PEER]),
    "a failure after training": ("storage", ["Training complete.", raised("OSError: No space left on device")]),
    "a script that ends regardless": ("process_killed", [KILLED, "Training finished at noon"]),
    "a stack dump is no exception": ("collective_timeout", ['  File "a.py", line 3 in f', "Epoch: 2", TIMEOUT]),
    "a launcher and nothing else": ("unknown", [steps(1), CHILD_FAILED]),
    "files joined by tail": ("gpu_oom", ["==> 1.log <==", OOM, "==> 0.log <==", steps(1), "Training complete."]),
}

EXCEPTIONS = [
    ("user_error", raised("FileNotFoundError: [Errno 2] No such file or directory: 'labels.csv'")),
    ("user_error", raised("ValueError: the node was preempted, Connection reset by peer")),
    ("user_error", raised("RuntimeError: no good", source="check('CUDA out of memory')")),
    ("user_error", raised("__main__.Diverged: at step 4")),
    ("user_error", raised("AssertionError")),
    ("user_error", raised("SystemExit: 3")),
    ("user_error", "not a traceback"),
    ("user_error", BUG + DURING + PEER),
    ("user_error", raised("ImportError: no apex") + DURING + BUG),
    ("peer_lost", PEER + DURING + BUG),
    ("peer_lost", PEER + BECAUSE + raised("RuntimeError: step failed") + BECAUSE + raised("RuntimeError: run failed")),
    ("peer_lost", raised("StopIteration") + DURING + PEER),
    ("peer_lost", raised("ModuleNotFoundError: No module named 'apex'") + DURING + PEER),
    (
        "peer_lost",
        raised("torch.distributed.DistNetworkError: Failed to recv, got 0 bytes. Connection was likely closed."),
    ),
    ("network", raised("torch.distributed.DistNetworkError: The server socket has failed to listen. name: EADDRINUSE")),
    ("network", raised("torch.distributed.DistStoreError: Timed out after 3 seconds waiting for clients. 1/2 joined.")),
    ("network", raised("requests.exceptions.ReadTimeout: Read timed out.")),
    (
        "process_killed",
        raised("_queue.Empty") + BECAUSE + raised("RuntimeError: DataLoader worker exited unexpectedly"),
    ),
    ("process_killed", raised("FileNotFoundError: [Errno 2] No such file", file="lib/multiprocessing/connection.py")),
    ("environment", raised("ModuleNotFoundError: No module named 'timm'")),
    ("gpu_oom", OOM),
    ("unknown", raised("torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:94, internal error")),
]


@pytest.mark.parametrize(("cause", "line"), MESSAGES)
def test_message(cause, line):
    finding = explain([steps(1), line])
    assert finding.cause == cause
    assert finding.evidence == ((line.strip(),) if cause else ())


@pytest.mark.parametrize("prefix", ["", "(RayTrainWorker pid=7, ip=192.0.2.1) [rank3]: "])
@pytest.mark.parametrize("name", STORIES)
def test_story(name, prefix):
    cause, parts = STORIES[name]
    lines = [line if line.startswith("==>") else prefix + line for line in "\n".join(parts).split("\n")]
    assert explain(lines).cause == cause


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.sampled_from(list(STORIES)), st.integers(31_000, 33_000), st.booleans())
def test_where_blocks_begin_makes_no_difference(name, padding, newlines):
    lines = "\n".join(STORIES[name][1]).splitlines(newlines)
    assert explain(["x" * padding, *lines, *["loading"] * 5_000]) == explain(lines)


@pytest.mark.parametrize(("cause", "text"), EXCEPTIONS)
def test_exception(cause, text):
    finding = explain_exception(text)
    assert (finding.cause, finding.advice) == (cause, ADVICE[cause])
    assert finding.evidence


@pytest.mark.parametrize(
    ("cause", "logs"),
    [
        ("host_oom", [PEER, KILLED, KERNEL_OOM]),
        ("gpu_oom", [OOM, steps(1) + "\nTraining complete."]),
        ("collective_timeout", [PEER, TIMEOUT]),
        ("preemption", [NOTICE + "\n" + steps(1), PEER]),
    ],
)
def test_logs_are_judged_together_in_any_order(cause, logs):
    assert {explain_together([log] for log in order).cause for order in itertools.permutations(logs)} == {cause}


def test_a_bug_is_shown_with_its_place():
    assert explain([BUG]).evidence == ('File "train.py", line 7, in main', "ZeroDivisionError: division by zero")


def test_evidence_is_the_telling_part_of_a_long_line():
    (line,) = explain(["é" * 50_000 + " CUDA out of memory " + "z" * 50_000]).evidence
    assert "CUDA out of memory" in line
    assert len(line) < 500


@settings(derandomize=True, deadline=None, database=None)
@given(st.text(st.characters() | st.sampled_from("\x1b[]m;0\x07\x9b\u202e\ud800")))
def test_evidence_holds_no_control_codes(noise):
    for finding in (explain([f"CUDA out of memory {noise}"]), explain_exception(f"ValueError: {noise}")):
        assert finding.evidence
        assert all(line.isprintable() for line in finding.evidence)


def test_memory_does_not_grow_with_the_log():
    def peak(count):
        tracemalloc.start()
        explain(f"{raised(f'KeyError: {n}')}\n{steps(n) if n % 50 == 0 else ''}" for n in range(count))
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(4_000) < 1.5 * peak(1_000)


@pytest.mark.parametrize("cause", Cause)
def test_every_cause_has_advice_and_a_row_in_the_manual(cause):
    assert ADVICE[cause]
    assert f"| `{cause}` |" in (Path(__file__).parents[2] / "docs/troubleshooting.md").read_text()
