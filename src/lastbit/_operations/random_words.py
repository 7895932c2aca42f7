"""The random stream as 32-bit words, from which the reproducible mode draws all its distributions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from .base import Math, Operation, Shape, kernel

if TYPE_CHECKING:
    from .._engines.gpu.compiler import Device, Tensor


@dataclass(frozen=True)
class RandomWords(Operation):
    """For each of a vector of positions, a row of `length` int32 words from there on.

    Word `i` is output `i % 4` of the Philox block whose counter is `i // 4`. It never enters a stored graph.
    """

    key: int
    length: int

    @property
    def title(self) -> str:
        return "random draw"

    def shapes(self, *inputs: Shape) -> Sequence[Shape]:
        return [(*inputs[0], self.length)]

    @kernel("cpu")
    def run(self, starts: np.ndarray) -> np.ndarray:
        from .._engines.cpu.random_words import draw_words

        return draw_words(self.key, starts, self.length)

    @kernel("cuda")
    def run_on_gpu(self, device: "Device", starts: "Tensor") -> "Tensor":
        from .._engines.gpu.random_words import draw_words

        return draw_words(device, self.key, starts, self.length)

    def jvp(self, xp: Math, inputs: Sequence[Any], tangents: Sequence[Any]) -> None:
        """Integers have no derivative."""

    def vjp(self, xp: Math, inputs: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        return [None]
