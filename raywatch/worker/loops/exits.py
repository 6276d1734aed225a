"""Tells a `break` out of a loop from an exception."""

import dis
import inspect
import sys


def left_on_purpose() -> bool:
    """Whether the loop that is closing our generator met a `break` or `return`, rather than an exception.

    A generator is told the same in both cases. But after a break the user's code goes on and may change the weights,
    while after an exception they are what a rescue needs. A break drops the iterator with an instruction of its own.
    """
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_flags & inspect.CO_GENERATOR:  # ours, or a progress bar's
        frame = frame.f_back
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER")
