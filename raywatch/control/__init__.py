"""The Ray Train subclasses. They translate between Ray Train and `raywatch.recover`."""

import gc
import importlib


def import_quickly(*modules: str) -> None:
    """Python's garbage collector takes half the time of importing torch and Ray Train, and finds nothing."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        for module in modules:
            importlib.import_module(module)
    finally:
        if collecting:
            gc.enable()


import_quickly("ray.train")
