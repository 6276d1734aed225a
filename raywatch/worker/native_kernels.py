"""The C++ that Inductor builds. torch's cache artifacts leave it out, though it is most of a compile for the CPU."""

import functools
import os
from pathlib import Path
from typing import Any

from torch._dynamo.utils import counters

from raywatch.node import procfs


def built_in(cache: Path) -> list[Path]:
    """The kernels that this process has loaded, and the probes by which torch learns what the processor can do."""
    mapped = procfs.libraries()
    kernels = {Path(each) for each in mapped if each.startswith(f"{cache}{os.sep}") and each.endswith(".so")}
    # A child process loads each probe. A kernel's name has a second suffix.
    sources = (each for each in cache.glob("??/*.cpp") if len(each.suffixes) == 1)
    probes = {each.with_suffix(".so") for each in sources if b"_chk_kernel" in each.read_bytes()}
    return sorted(each for each in kernels | probes if each.exists())


@functools.cache
def put_off_header() -> None:
    """Leaves Inductor's header uncompiled until a graph is missing from the cache.

    torch precompiles it, which takes ten seconds, before it looks whether any kernel must be built. Its own switch
    for that is part of the cache's keys.
    """
    from torch._inductor import codecache, config

    precompile = codecache._precompile_header

    def if_needed(*args: Any, **kwargs: Any) -> str | None:
        seen = counters["inductor"]
        builds = seen["fxgraph_cache_miss"] or seen["fxgraph_cache_bypass"] or not config.fx_graph_cache
        return precompile(*args, **kwargs) if builds else None

    codecache._precompile_header = if_needed  # type: ignore[assignment]
