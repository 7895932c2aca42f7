"""The memory in which one thread multiplies. Kernels find its parts at fixed offsets.

A strip holds LANES lines of an operand as float64, interleaved: a vector for each step along the summed axis.
"""

from itertools import accumulate
from typing import Any

import numpy as np

from ..memory import address, new_array
from .vectors import VECTOR, whole_vectors

MOST_LINES = 8192  # of either operand in a block
MOST_DOUBTS = 1 << 15
X_BYTES, Y_BYTES, SUM_BYTES = 7 << 20, 1 << 20, 18 << 20

# What is known of each line, in a plane each: the sum of its squares, or its largest finite size if it is wide; its
# largest `unit_key`; its norm; and the power of two by which it is scaled.
_PLANE = 8 * (MOST_LINES + 40)
SIZE, KEY, NORM, SHIFT = range(0, 4 * _PLANE, _PLANE)

# DOUBTS is a count, and then the addresses of that many results that are in doubt, as far as there is room.
DOUBTS, X_LINES, Y_LINES, Y_STRIPS, X_STRIPS, Y_SIZES, X_SIZES, SUMS, _END = accumulate(
    [0, 8 * MOST_DOUBTS + 128, 4 * _PLANE, 4 * _PLANE, Y_BYTES, X_BYTES, Y_BYTES, 1 << 16, SUM_BYTES]
)


def strip_size(length: Any) -> Any:
    """In bytes. The spare vector keeps neighbouring strips in different sets of the cache."""
    return (whole_vectors(length) + 1) * VECTOR


class Workspace:
    """Take one from the pool, and give it back once no doubts are left in it. Pages that no product needs are never
    touched."""

    _free: "list[Workspace]" = []  # noqa: RUF012

    def __init__(self) -> None:
        self._words = new_array((_END // 8,), np.dtype(np.int64))
        self.address = address(self._words)
        self.doubts = self.words(DOUBTS, 1 + MOST_DOUBTS)
        self.doubts[0] = 0

    @classmethod
    def take(cls) -> "Workspace":
        try:
            return cls._free.pop()
        except IndexError:
            return cls()

    def give_back(self) -> None:
        self._free.append(self)

    def words(self, offset: int, count: int) -> np.ndarray:
        return self._words[offset // 8 :][:count]

    def reals(self, offset: int, count: int) -> np.ndarray:
        return self.words(offset, count).view(np.float64)
