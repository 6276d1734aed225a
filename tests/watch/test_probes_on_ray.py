"""What the probes assume about a real Ray worker: its log files, its process group and its training thread."""

import sys

DRIVER = """
import os, sys, tempfile, time
import ray
from raywatch.diagnose.stacks import user_frame
from raywatch.node import nccl
from raywatch.node import stacks
from raywatch.sentinel.output import Follower
from raywatch.sentinel.processes import ProcessTree

def until(condition):
    while not (value := condition()):
        time.sleep(0.1)
    return value

@ray.remote
class Worker:
    def start(self, folder):
        from ray.train.v2._internal.execution.worker_group.thread_runner import ThreadRunner
        from torch.utils.data import DataLoader

        class Data:
            def __len__(self): return 1
            def __getitem__(self, index):
                print("loading"); time.sleep(1000)
        def train():
            list(DataLoader(Data(), num_workers=1, multiprocessing_context="fork"))

        stacks.allow(folder)
        nccl.prepare(folder)
        ThreadRunner().run(train)
        return os.getpid(), nccl.log_path()

ray.init()
with tempfile.TemporaryDirectory() as folder:
    worker = Worker.remote()
    pid, path = ray.get(worker.start.remote(folder))
    assert os.getpgid(pid) == pid
    tree, follower = ProcessTree(pid), Follower(pid, path)
    until(lambda: follower.read() and "loading" in follower.last_lines())
    assert not [line for line in follower.last_lines() if line.startswith(":")], follower.last_lines()

    for way in ("py-spy", "signal"):
        found = stacks.read_stacks(pid, tree.children(), folder, timeout_s=120)
        print(way, [user_frame(stack).function for stack in found if stack.training or stack.child])
        stacks._find_py_spy = lambda: None
    tree.kill()
    until(tree.gone)
"""


def test_a_worker_with_a_stuck_loader_child(local_ray):
    done = local_ray.head.run([sys.executable, "-c", DRIVER])
    assert done.returncode == 0, done.stderr
    assert "py-spy ['train', '__getitem__']" in done.stdout
    assert "signal ['train', '__getitem__']" in done.stdout
