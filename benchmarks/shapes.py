"""The transformer's sizes."""

from typing import NamedTuple

VOCABULARY, POSITIONS, TOKENS = 50_257, 4_096, 4


class Shape(NamedTuple):
    width: int
    layers: int

    @property
    def state_bytes(self) -> int:
        """Weights and AdamW's two moments, in float32."""
        block = 12 * self.width**2 + 13 * self.width
        return 12 * ((VOCABULARY + POSITIONS + 2) * self.width + self.layers * block)


SHAPES = {"100mb": Shape(132, 6), "1gb": Shape(768, 6), "2gb": Shape(768, 18)}
"""The middle one is distilgpt2's, with the four times as many positions that take it over a gigabyte."""
TRIAL = Shape(32, 1)
