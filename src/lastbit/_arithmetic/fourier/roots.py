"""Roots of unity, with both parts correctly rounded to float64.

Each is the product of two from short tables. Floats settle nearly all of those products, and integers the rest.
"""

import math
from functools import cache
from itertools import accumulate, repeat
from typing import NamedTuple

import numpy as np

_BITS = 192
_ONE = 1 << _BITS
# The last bits of a fixed-point number may be wrong. Rounding them away makes a zero exact.
_NOISE = 64
# A head is a multiple of 2⁻²⁶, so float64 holds the product of two heads, and the sum of two such products.
_HEAD_BITS = 26
# More than the error of a product's terms that have a tail in them.
_DOUBT = 2.0**-74
_AT_ONCE = 1 << 13


class _Fixed(NamedTuple):
    """A complex number, in units of 2⁻¹⁹²."""

    real: int
    imag: int

    def times(self, other: "_Fixed") -> "_Fixed":
        real = self.real * other.real - self.imag * other.imag
        imag = self.real * other.imag + self.imag * other.real
        return _Fixed(real >> _BITS, imag >> _BITS)

    def rounded(self) -> complex:
        return complex(*(((part + (1 << _NOISE - 1)) >> _NOISE) / (_ONE >> _NOISE) for part in self))


def _turn(angle: int) -> _Fixed:
    """exp(−i · angle), by Taylor's series."""
    sums = [0, 0, 0, 0]
    term = _ONE
    power = 0
    while term:
        sums[power % 4] += term
        power += 1
        term = (term * angle >> _BITS) // power
    return _Fixed(sums[0] - sums[2], sums[3] - sums[1])


@cache
def _pi() -> int:
    """Adding its sine to an estimate of π triples the correct digits."""
    estimate = int(math.pi * _ONE)
    for _ in range(2):
        estimate -= _turn(estimate).imag
    return estimate


class _Powers:
    """The first powers of a root: as integers, and as rows of real and imaginary parts that are each a head plus a
    tail."""

    def __init__(self, root: _Fixed, count: int) -> None:
        self.fixed = list(accumulate(repeat(root, count), _Fixed.times, initial=_Fixed(_ONE, 0)))
        parts = np.array(self.fixed, object).T
        shift = _BITS - _HEAD_BITS
        heads = (parts + (1 << shift - 1)) >> shift << shift
        self.heads = (heads / _ONE).astype(np.float64)
        self.tails = ((parts - heads) / _ONE).astype(np.float64)


def _product(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """NumPy's own complex product is fused on some processors."""
    return np.array([x[0] * y[0] - x[1] * y[1], x[0] * y[1] + x[1] * y[0]])


def roots_of_unity(powers: np.ndarray, order: int) -> np.ndarray:
    """exp(−2πi · power / order) for each of a vector of whole powers."""
    count = math.isqrt(order) + 1
    fine = _Powers(_turn(2 * _pi() // order), count)
    coarse = _Powers(fine.fixed[count], count)
    out = np.empty(len(powers), np.complex128)
    for start in range(0, len(out), _AT_ONCE):
        high, low = np.divmod(powers[start : start + _AT_ONCE] % order, count)
        head, tail = coarse.heads.take(high, 1), coarse.tails.take(high, 1)
        other_head, other_tail = fine.heads.take(low, 1), fine.tails.take(low, 1)
        exact = _product(head, other_head)
        rest = _product(head, other_tail) + _product(tail, other_head + other_tail)
        below = exact + (rest - _DOUBT)
        above = exact + (rest + _DOUBT)
        part = out[start : start + _AT_ONCE]
        part.real, part.imag = below
        for index in np.flatnonzero((below != above).any(0)):
            part[index] = coarse.fixed[high[index]].times(fine.fixed[low[index]]).rounded()
    return out
