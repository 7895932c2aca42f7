"""Relative L2 error and cosine, for `compare` and `lastbit diff` alike.

Both sides are widened to float64, so what a narrower dtype lost is part of the error. Elements are summed in blocks of
a fixed size, by NumPy's own loop and not by BLAS, and the blocks' sums are added exactly. So the figures do not depend
on the thread count, nor on the order in which the pieces come.
"""

import math
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np

from ..._engines.cpu.float_mode import ieee_mode
from ..._engines.cpu.memory import words
from .ulps import FAR, steps_between

# It divides the pieces of both callers, which therefore get the same bits.
_BLOCK = 1 << 15
_SAFE = 2.0**600


class _Scaled(NamedTuple):
    """A vector as `values * 2**exponent`, with the sum of the squares of `values`."""

    values: np.ndarray
    exponent: int
    squares: float


class Norms:
    """The sums behind the two figures, gathered piece by piece. A complex number counts as its two parts.

    A NaN or an infinity is left out if the other side has the same, and otherwise makes the error infinite.

    Attributes:
        max_abs: The largest absolute difference between finite elements.
    """

    def __init__(self) -> None:
        self.max_abs, self._unmatched = 0.0, False
        self._actual = self._expected = self._product = self._error = Fraction(0)

    def add(self, actual: np.ndarray, expected: np.ndarray) -> None:
        """Count two vectors of one length, in native byte order. Passing one array twice is quicker."""
        step = _BLOCK // (2 if (is_complex := "c" in (actual.dtype.kind, expected.dtype.kind)) else 1)
        long_integers = {actual.dtype.kind, expected.dtype.kind} <= {*"iub"} and 8 in (
            actual.itemsize,
            expected.itemsize,
        )
        with ieee_mode(), np.errstate(all="ignore"):
            for start in range(0, actual.size, step):
                x, y = actual[start : start + step], expected[start : start + step]
                a = _widen(x, is_complex)
                e = a if actual is expected else _widen(y, is_complex)
                if long_integers:  # float64 may not tell them apart
                    steps = steps_between(x, y)
                    self._add_block(a, e, np.where(steps == FAR, a - e, steps))
                else:
                    self._add_block(a, e)

    def _add_block(self, a: np.ndarray, e: np.ndarray, difference: np.ndarray | None = None) -> None:
        first = _scaled(a)
        second = first if a is e else _scaled(e)
        if not math.isfinite(first.squares + second.squares):
            finite = np.isfinite(a) & np.isfinite(e)
            self._unmatched |= bool(np.any(~finite & (a != e) & ((a == a) | (e == e))))
            return self._add_block(a[finite], e[finite])
        self._actual += _exact(first.squares, 2 * first.exponent)
        self._expected += _exact(second.squares, 2 * second.exponent)
        product = first.squares if a is e else _dot(first.values, second.values)
        self._product += _exact(product, first.exponent + second.exponent)
        if a is not e:
            difference = a - e if difference is None else difference
            largest = max(float(difference.max(initial=0)), -float(difference.min(initial=0)))
            self.max_abs = max(self.max_abs, largest)
            if largest:
                halved = largest == math.inf
                error = _scaled(a / 2 - e / 2 if halved else difference)
                self._error += _exact(error.squares, 2 * (error.exponent + halved))
        return None

    @property
    def relative_l2(self) -> float:
        """‖actual − expected‖ / ‖expected‖. It is 0 only for equal values, and infinite if `expected` alone is zero."""
        if self._unmatched or (self._error and not self._expected):
            return math.inf
        return _root(self._error / self._expected) if self._error else 0.0

    @property
    def cosine(self) -> float | None:
        """It is 1 for equal values, and None if a side is all zeros or has a NaN or an infinity of its own."""
        if not (self._unmatched or self._error):
            return 1.0
        if self._unmatched or not (self._actual and self._expected):
            return None
        size = min(_root(self._product**2 / (self._actual * self._expected)), 1.0) if self._product else 0.0
        return -size if self._product < 0 else size


def relative_l2(actual: np.ndarray, expected: np.ndarray) -> float:
    """The figure for two small arrays of one size."""
    norms = Norms()
    norms.add(*(x.astype(x.dtype.newbyteorder("=")).reshape(-1) for x in (actual, expected)))
    return norms.relative_l2


def figures(relative_l2: float, cosine: float | None) -> tuple[str, str]:
    """The two as a report prints them."""
    return f"{relative_l2:.2e}" if relative_l2 else "0", "n/a" if cosine is None else f"{cosine:.6f}"


def _widen(x: np.ndarray, is_complex: bool) -> np.ndarray:
    if is_complex:
        return x.astype(np.complex128).view(np.float64)
    if x.itemsize <= 2 and x.dtype.kind not in "iub":
        return _values_of(x.dtype).take(words(x), mode="clip")  # several times faster than converting each
    return np.ascontiguousarray(x, np.float64)


@cache
def _values_of(dtype: np.dtype) -> np.ndarray:
    return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype).astype(np.float64)


def _dot(x: np.ndarray, y: np.ndarray) -> float:
    return float(np.einsum("i,i->", x, y))


def _scaled(x: np.ndarray) -> _Scaled:
    """Scales only a vector whose squares might overflow or underflow."""
    squares = _dot(x, x)
    if 1 / _SAFE < squares < _SAFE or not (exponent := math.frexp(np.abs(x).max(initial=0))[1]):
        return _Scaled(x, 0, squares)
    x = np.ldexp(x, -exponent)
    return _Scaled(x, exponent, _dot(x, x))


def _exact(x: float, exponent: int) -> Fraction:
    return Fraction(x) * Fraction(2) ** exponent if exponent else Fraction(x)


def _root(x: Fraction) -> float:
    """The square root of a positive number of any size. It never underflows to zero."""
    half = (x.numerator.bit_length() - x.denominator.bit_length()) // 2
    with ieee_mode(), np.errstate(all="ignore"):
        return max(float(np.ldexp(math.sqrt(x / Fraction(4) ** half), half)), math.ulp(0.0))
