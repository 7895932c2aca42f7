"""The memory in which one thread multiplies: a list of doubts, and an arena that each route lays out as it likes."""

import numpy as np

from ..memory import address, new_array
from ..pool import Pooled

MOST_DOUBTS = 1 << 15
# DOUBTS is a count, and then the addresses of that many results that are in doubt, as far as there is room.
DOUBTS = 0
ARENA = 8 * MOST_DOUBTS + 128
ARENA_SIZE = 40 << 20


class Workspace(Pooled):
    """Its user leaves no doubts in it. Pages that no product needs are never touched."""

    def __init__(self) -> None:
        self._words = new_array(((ARENA + ARENA_SIZE) // 8,), np.dtype(np.int64))
        self.address = address(self._words)
        self.doubts = self.words(DOUBTS, 1 + MOST_DOUBTS)
        self.doubts[0] = 0

    def words(self, offset: int, count: int) -> np.ndarray:
        return self._words[offset // 8 :][:count]

    def reals(self, offset: int, count: int) -> np.ndarray:
        return self.words(offset, count).view(np.float64)
