"""A Ray driver that debugs an actor built like Ray Train's worker. Its standard input holds the commands."""

import os
import signal
import threading

import ray

from raywatch.ui.terminal import debug_session
from raywatch.worker.debugger.debugger import Debugger
from testbed import wait_until


@ray.remote
class Worker:
    def __init__(self):
        from ray.train.v2._internal.logging.patch_print import patch_print_function

        patch_print_function()
        self.pauses, self.steps = [], 0
        self.debugger = Debugger(lambda where, _: self.pauses.append(where), lambda: None, 300, post_mortem=False)
        self.debugger.install()
        threading.Thread(target=self.debugger.run, args=[self.train], daemon=True).start()

    def train(self):
        import torch

        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(50)))
        breakpoint()
        while True:
            model(torch.ones(4)).sum().backward()
            self.steps += 1

    def exchange(self, request):
        return self.debugger.exchange(request)

    def status(self):
        return {"pid": os.getpid(), "pauses": self.pauses, "steps": self.steps}


def main():
    ray.init()
    worker = Worker.remote()
    silenced = Worker.options(runtime_env={"env_vars": {"PYTHONBREAKPOINT": "0"}}).remote()

    def status(actor=worker):
        return ray.get(actor.status.remote())

    def visit():
        assert debug_session(lambda request: ray.get(worker.exchange.remote(request), timeout=60), str, rank=0) == 0
        steps = status()["steps"]
        wait_until(lambda: status()["steps"] > steps, what="training to go on")

    wait_until(lambda: status(silenced)["steps"], what="breakpoint() to be skipped")
    ray.kill(silenced)
    wait_until(lambda: status()["pauses"], what="the pause at breakpoint()")
    visit()
    os.kill(status()["pid"], signal.SIGUSR1)
    wait_until(lambda: len(status()["pauses"]) == 2, what="the pause on SIGUSR1")
    visit()
    visit()
    print("pauses:", *status()["pauses"], sep="\n")


if __name__ == "__main__":
    main()
