"""Carries the user's function to the workers, and their exceptions back, without opening either on the way."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from ray import cloudpickle
from ray.exceptions import RayTaskError

from raywatch.diagnose.causes import Cause
from raywatch.journal.events import clip
from raywatch.messages.errors import TEXT_LIMIT, Raised, describe

_PICKLE_LIMIT = 1_000_000


class ShippedFunction:
    """The pickled training function.

    The controller puts it into Ray's object store afresh for each attempt.

    An object that earlier workers have fetched has copies on their nodes, and Ray waits 10 s for a silent one.
    """

    def __init__(self, function: Callable[[], Any]) -> None:
        buffers: list[pickle.PickleBuffer] = []
        try:
            self.pickled = cloudpickle.dumps(function, protocol=5, buffer_callback=buffers.append)
        except Exception as error:
            raise TypeError(
                f"The training function, or something that it or its config refers to, cannot be pickled: {error}. "
                "ray.util.inspect_serializability(function) finds it."
            ) from error
        # As arrays, large constants are shared by a node's workers instead of being copied.
        self._buffers = [np.frombuffer(buffer.raw(), dtype=np.uint8) for buffer in buffers]

    def unpack(self) -> Callable[[], Any]:
        return pickle.loads(self.pickled, buffers=self._buffers)


@dataclass(frozen=True)
class ShippedError:
    raised: Raised
    pickled: bytes | None
    unloadable: str | None = None
    """The reported checkpoint whose loading raised it."""

    @classmethod
    def of(cls, error: BaseException, unloadable: str | None = None) -> "ShippedError":
        raised, inner = describe(error, Cause.STORAGE if unloadable else None), error
        while isinstance(inner, RayTaskError) and inner.cause is not None:  # Its own first line names only the task.
            inner = inner.cause
            raised = replace(raised, headline=describe(inner).headline)
        return cls(raised, _pickle(error) or _pickle_shortened(error), unloadable)

    def unpack(self) -> BaseException:
        try:
            return pickle.loads(self.pickled or b"")
        except Exception:
            return RuntimeError(self.raised.headline)


def _pickle(error: BaseException) -> bytes | None:
    try:
        pickled = cloudpickle.dumps(error)
        return pickled if len(pickled) <= _PICKLE_LIMIT and pickle.loads(pickled) is not None else None
    except Exception:
        return None


def _pickle_shortened(error: BaseException) -> bytes | None:
    """The same kind of exception, with only its message."""
    try:
        return _pickle(type(error)(clip(str(error), TEXT_LIMIT)))
    except Exception:
        return None
