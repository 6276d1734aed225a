"""The Ray Train subclasses. They translate between Ray Train and `raywatch.supervisor`."""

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
        if not gc.get_freeze_count():
            # This makes the new objects old. As young ones, they would all be walked twice right afterwards.
            gc.freeze()
            gc.unfreeze()
        if collecting:
            gc.enable()
