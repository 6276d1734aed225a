"""Tells whether the user's code has seeded a global random generator, or has only drawn from it."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

LIBRARIES = ("torch", "numpy", "random")
GET_STATE: dict[str, Callable[[], Any]] = {
    "torch": torch.get_rng_state,
    "numpy": lambda: np.random.get_state(legacy=False),
    "random": random.getstate,
}
SET_STATE: dict[str, Callable[[Any], Any]] = {
    "torch": torch.set_rng_state,
    "numpy": np.random.set_state,
    "random": random.setstate,
}

_FAR_BYTES, _NEAR_BYTES = 16 << 20, 32 << 10
"""How much of a stream is searched. To draw more than that counts as seeding."""


class Seeded(NamedTuple):
    """The seeds that the global generators were last given."""

    torch: int
    numpy: int
    random: int
    cuda: int | None


def cuda_generator() -> torch.Generator | None:
    return torch.cuda.default_generators[torch.cuda.current_device()] if torch.cuda.is_initialized() else None


def random_states() -> tuple:
    """Those of all global generators, in a form that is quick to pickle."""
    cuda = cuda_generator()
    on_cuda = cuda and cuda.get_state().numpy().tobytes()
    return torch.get_rng_state().numpy().tobytes(), GET_STATE["numpy"](), random.getstate(), on_cuda


def set_random_states(states: tuple) -> None:
    for_torch, for_numpy, for_random, for_cuda = states
    torch.set_rng_state(torch.frombuffer(bytearray(for_torch), dtype=torch.uint8))
    np.random.set_state(for_numpy)
    random.setstate(for_random)
    if for_cuda and (cuda := cuda_generator()):
        cuda.set_state(torch.frombuffer(bytearray(for_cuda), dtype=torch.uint8))


@contextmanager
def random_states_kept() -> Iterator[None]:
    states = random_states()
    try:
        yield
    finally:
        set_random_states(states)


class SeedWatch:
    """Looks at the global generators without changing them.

    torch remembers its seed. numpy and `random` do not, so their next bytes are looked for in a replay of the stream
    that they were left with.
    """

    def __init__(self) -> None:
        self._left: dict[str, Any] | None
        self.start_here()

    def start_here(self) -> None:
        cuda = cuda_generator()
        self._seeded = Seeded(torch.default_generator.initial_seed(), 0, 0, cuda.initial_seed() if cuda else None)
        self._left = {name: GET_STATE[name]() for name in LIBRARIES}

    def start_from(self, seeded: Seeded) -> None:
        self._seeded, self._left = seeded, None

    def new_bases(self, thorough: bool = True) -> dict[str, int]:
        """A number that stands for the new state of each library that was seeded since the last start or call.

        Unless `thorough`, it is quick enough for every step, and looks at numpy and `random` only if torch was seeded.
        """
        found = {}
        if self._seeded.cuda is not None and (cuda := cuda_generator()) and cuda.initial_seed() != self._seeded.cuda:
            found["cuda"] = cuda.initial_seed()
        torch_seeded = torch.default_generator.initial_seed() != self._seeded.torch
        if not (thorough or torch_seeded or found):
            return found
        left = self._left or self._seeded._asdict()
        now = {name: GET_STATE[name]() for name in LIBRARIES}
        if now["numpy"]["bit_generator"] != "MT19937":  # np.random.set_bit_generator has put in another kind
            del now["numpy"]
        coming = {name: self._replay(name, state)(8) for name, state in now.items()}

        def follows(name: str, start: Any, limit: int = _NEAR_BYTES) -> bool:
            return _contains(self._replay(name, start), coming[name], limit)

        if self._left and not torch_seeded:  # the seed is the user's own, and they may have given it again
            torch_seeded = not follows("torch", left["torch"]) and follows("torch", self._seeded.torch)
        for name in coming:
            limit = _NEAR_BYTES if found else _FAR_BYTES  # some programs seed all three in every step
            if torch_seeded if name == "torch" else not follows(name, left[name], limit):
                found[name] = int.from_bytes(coming[name], "little") >> 2
        self.start_here()
        return found

    def _replay(self, name: str, start: Any) -> Callable[[int], bytes]:
        """Reads the bytes that the library would draw from this state or seed, until the next replay."""
        is_seed = isinstance(start, int)
        if name == "torch":
            copy = torch.Generator().manual_seed(start) if is_seed else torch.Generator().set_state(start)
            return lambda size: (
                torch.empty(size // 4, dtype=torch.int32, device="cpu").random_(generator=copy).numpy().tobytes()
            )
        if name == "numpy":
            (self._numpy.seed if is_seed else self._numpy.set_state)(start)
            return self._numpy.bytes
        (self._random.seed if is_seed else self._random.setstate)(start)
        return self._random.randbytes

    @cached_property
    def _numpy(self) -> np.random.RandomState:
        return np.random.RandomState(np.random.MT19937(0))

    @cached_property
    def _random(self) -> random.Random:
        return random.Random(0)


def _contains(read: Callable[[int], bytes], wanted: bytes, limit: int) -> bool:
    size, tail = 256, b""
    while limit > 0:
        chunk = tail + read(min(size, limit))
        if wanted in chunk:
            return True
        limit, size, tail = limit - size, min(4 * size, 1 << 20), chunk[-len(wanted) :]
    return False
