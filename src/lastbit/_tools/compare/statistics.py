"""How many elements lie at each distance in ULPs, for `compare` and `lastbit diff` alike."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

# Distances are counted by their leading 8 bits: exactly up to 256, and to within 1% beyond. A distance with no more
# bits than those has a bin to itself, so a histogram's edge may stand on a power of two or just after it.
_SHIFT, _ONE = 45, 1023 << 7
_INFINITE = 2 * (65 << 7)


def _bins(ulps: np.ndarray) -> np.ndarray:
    bits = ulps.view(np.int64)
    bins = bits - 1
    bins >>= _SHIFT
    bins += bits >> _SHIFT
    bins -= 2 * _ONE - 2
    return bins.clip(0, _INFINITE, out=bins)


class UlpStatistics:
    """Counts of distances, gathered piece by piece.

    Attributes:
        differing: Elements at a distance above zero.
        unmeasured: Those of them with no finite distance, as a number has none from NaN or from its own overflow.
    """

    def __init__(self) -> None:
        self.size = self.differing = self.unmeasured = 0
        self._counts = np.zeros(1, np.int64)

    def add(self, size: int, ulps: np.ndarray | None = None) -> None:
        """Count `size` elements. `ulps` holds their distances as float64, and may leave out any that are zero."""
        self.size += size
        if ulps is not None:
            counts = np.bincount(_bins(ulps), minlength=self._counts.size)
            self.differing += ulps.size - int(counts[0])
            self.unmeasured += int(counts[_INFINITE:].sum())
            counts[: self._counts.size] += self._counts
            self._counts = counts

    @property
    def median_ulps(self) -> float:
        """The lower median, among the elements that differ."""
        if not self.differing:
            return 0.0
        index = int(np.searchsorted(np.cumsum(self._counts[1:]), (self.differing + 1) // 2))
        return float(np.int64((index // 2 + _ONE) << _SHIFT).view(np.float64)) if index + 1 < _INFINITE else math.inf

    def histogram(self, edges: Sequence[float]) -> list[int]:
        """How many elements lie from each edge up to the next. The first edge is zero."""
        above = np.append(np.cumsum(self._counts[::-1])[::-1], 0)
        at_least = [self.size, *above[np.minimum(_bins(np.array(edges[1:], float)), self._counts.size)].tolist(), 0]
        return [here - later for here, later in pairwise(at_least)]
