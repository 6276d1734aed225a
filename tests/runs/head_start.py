"""Functions that show what a restart has been spared. Each trains until the test lets it go on to its fault."""

import importlib
import json
import os
import random
import sys
import time
from pathlib import Path

import ray.train.torch
import torch

from tests.runs.faults import Injector


def linger(config, seen):
    with Path(config["folder"], "seen").open("a") as log:
        print(json.dumps(seen), file=log)
    fault, optimizer = Injector(config), torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    optimizer.step()
    while Path(config["folder"], "linger").exists():
        optimizer.step()
        time.sleep(0.1)
    fault("step")


def imports(config):
    early = [name for name in config["packages"] if name in sys.modules]
    importlib.import_module(config["packages"][0])
    os.environ["HF_HOME"] = "/data"
    random.seed(0)
    values = [getattr(importlib.import_module(name), "VALUE", None) for name in config["packages"]]
    gpus = [ray.get_gpu_ids(), os.environ["CUDA_VISIBLE_DEVICES"], list(map(str, ray.train.torch.get_devices()))]
    linger(config, {"early": early, "world": [values, random.random(), gpus], "pid": os.getpid()})


def compiles(config):
    """Each node has a cache directory of its own, or with `each_attempt` each process."""
    import torch._inductor.config
    from torch._dynamo.utils import counters

    cache = Path(config["cache"], str(os.getpid()) if config.get("each_attempt") else "")
    os.environ["TORCHINDUCTOR_CACHE_DIR"], was_empty = str(cache), not cache.exists()
    compiler_runs, device = [], config.get("device", "cpu")

    def note(event, how):
        if event == "subprocess.Popen" and "-o" in how[1]:
            compiler_runs.append(how[1])

    sys.addaudithook(note)
    with torch._inductor.config.patch(compile_threads=1):
        x = torch.arange(8.0, device=device, requires_grad=True)
        torch.compile(lambda x: (x * x + 1).sum())(x).backward()
    seen = {
        "node": ray.util.get_node_ip_address(),
        "was_empty": was_empty,
        "gradient": x.grad.tolist(),
        "hits": counters["inductor"]["fxgraph_cache_hit"],
        "misses": counters["inductor"]["fxgraph_cache_miss"],
        "compiler_ran": len(compiler_runs),
        "cubins": len(list(cache.rglob("*.cubin"))),
    }
    linger(config, seen)
