"""A vector of unrounded sums on the host, which the pieces of a reduction or a product merge before rounding."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..._arithmetic.summation.error_bounds import hand_down
from ..._arithmetic.summation.statistics import (
    INFINITY,
    NAN,
    NEGATIVE_INFINITY,
    NOT_NEGATIVE_ZERO,
    UNIT,
    Total,
    read_flags,
    to_units,
)
from .float_mode import ieee_mode

_BYTES_OF_A_SPILL = 500  # about, for a Python integer of 2,304 bits or more in a tuple in a dict
_STRETCH = 1 << 13  # columns that are merged at a time, so that the temporary arrays stay in the cache


@dataclass(frozen=True)
class ExactSums:
    """Each sum is a column of floats, plus a spilled total. Few sums spill, so few cost a Python object.

    Attributes:
        planes: A float64 matrix, with the largest parts first. The first is −0 just as long as every term is. If it
            is an infinity or NaN, that came from a term, and the other parts are zero.
        spilled: By column.
    """

    planes: np.ndarray
    spilled: dict[int, Total]

    @classmethod
    def of(cls, planes: np.ndarray, spilled: dict[int, Total]) -> "ExactSums":
        """Takes over `planes`, in which the spilled columns may hold anything."""
        planes[:, list(spilled)] = -0.0
        return cls(planes, spilled)

    @property
    def size(self) -> int:
        return self.planes.shape[1]

    @property
    def nbytes(self) -> int:
        """About right, so that a scheduler can budget memory."""
        return self.planes.nbytes + _BYTES_OF_A_SPILL * len(self.spilled)

    def totals(self, columns: np.ndarray) -> list[Total]:
        """The listed sums."""
        held = zip(columns.tolist(), self._held(columns), strict=True)
        return [total.merge(self.spilled[column]) if column in self.spilled else total for column, total in held]

    def _held(self, columns: np.ndarray) -> list[Total]:
        """The same, without what they have spilled."""
        return list(map(total_of, *self.planes[:, columns].tolist()))

    def whole_numbers(self) -> np.ndarray:
        """Each of some sums of integers."""
        if not self.spilled and (np.abs(self.planes) < 2.0**63 / len(self.planes)).all():
            return np.asarray(self.planes.astype(np.int64).sum(0))
        return np.array([total.units >> UNIT for total in self.totals(np.arange(self.size))], object)

    def as_floats(self) -> list[np.ndarray]:
        """Vectors that add up to the sums, none of which is all zeros.

        Raises:
            OverflowError: If a sum has digits outside float64's range.
        """
        further: list[np.ndarray] = []
        for column, total in self.spilled.items():
            for level, part in enumerate(_floats_of(total)):
                if level == len(further):
                    further.append(np.zeros(self.size))
                further[level][column] = part
        return [plane for plane in self.planes if plane.any()] + further

    def merge(self, other: "ExactSums") -> "ExactSums":
        """Of two vectors with planes of one shape."""
        planes = np.empty(self.planes.shape)
        fits = np.empty(self.size, bool)
        spilled = self.spilled | other.spilled
        for column in self.spilled.keys() & other.spilled.keys():
            spilled[column] = self.spilled[column].merge(other.spilled[column])
        with ieee_mode(), np.errstate(all="ignore"):
            for start in range(0, self.size, _STRETCH):
                some = slice(start, start + _STRETCH)
                fits[some] = _add(self.planes[:, some], other.planes[:, some], planes[:, some])
            lost = np.flatnonzero(~fits)
            for column, a, b in zip(lost.tolist(), self._held(lost), other._held(lost), strict=True):
                total = a.merge(b)
                spilled[column] = total.merge(spilled[column]) if column in spilled else total
        planes[:, lost] = -0.0
        return ExactSums(planes, spilled)


def _add(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Write the sum of two matrices of planes, and return which of its columns are exact."""
    parts = list(a)
    exact = np.ones(a.shape[1], bool)
    for level, part in enumerate(b):
        parts[level:], error = hand_down(parts[level:], part)
        exact &= error == 0  # an overflow leaves a NaN
    np.stack(parts, out=out)
    special = ~(np.isfinite(a[0]) & np.isfinite(b[0]))
    out[1:, special] = 0
    return exact | special


def _floats_of(total: Total) -> Iterator[float]:
    """The reverse of `total_of`, but for the sign of a zero."""
    minus, infinite, nan = read_flags(total.flags)
    if infinite or nan:
        yield math.nan if nan else -math.inf if minus else math.inf
        return
    units = total.units
    while units:
        if not (part := units / (1 << UNIT)):
            raise OverflowError("a sum has digits below the least float64")
        yield part
        units -= to_units(part)


def total_of(high: float, *lower: float) -> Total:
    """The sum of some floats that are like a column of `ExactSums`."""
    if not math.isfinite(high):
        return Total(0, INFINITY if high > 0 else NEGATIVE_INFINITY if high < 0 else NAN)
    units = 0
    for part in (high, *lower):
        if part:
            units += to_units(part)
    negative_zero = high == 0 and math.copysign(1, high) < 0
    return Total(units, 0 if negative_zero else NOT_NEGATIVE_ZERO)
