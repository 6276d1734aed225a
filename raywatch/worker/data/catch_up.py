"""Reads past the batches that have been trained on."""

from collections.abc import Iterator
from itertools import islice
from time import monotonic
from typing import Any

from raywatch.worker.data.passes import Reader

SAY_AFTER_S = 10.0
"""It is said again each time that the wait has doubled."""


def read_past(batches: Iterator[Any], count: int, reader: Reader) -> bool:
    """Each batch is a sign of life. Returns whether there were so many."""
    began, say_after_s, done = monotonic(), SAY_AFTER_S, 0
    for done, _ in enumerate(islice(batches, count), 1):
        reader.moved()
        if (spent_s := monotonic() - began) >= say_after_s and reader.rank == 0 and done < count:
            say_after_s *= 2
            reader.say(
                f"catching up with the data: read past {done:,} of the {count:,} batches already trained on, "
                f"about {spent_s * (count - done) / done:,.0f} s to go"
            )
    return done == count
