"""Relative L2 error and cosine, for `compare` and `lastbit diff` alike.

Both sides are widened to float64, so what a narrower dtype lost is part of the error. Elements are summed in blocks of
a fixed size, by NumPy's own loop and not by BLAS, and the blocks' sums by `fsum`. So the figures do not depend
on the thread count, nor on the order in which the pieces come.
"""

import math
from collections import defaultdict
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
_Sums = defaultdict[int, list[float]]
"""The blocks' sums, by the power of two that they are to be multiplied by."""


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
        self._actual, self._expected, self._product, self._error = (_Sums(list) for _ in range(4))
        self._scratch = np.empty((3, _BLOCK))  # Fresh memory for each block would cost more than the arithmetic.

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
                a = _widen(x, is_complex, self._scratch[0])
                e = a if actual is expected else _widen(y, is_complex, self._scratch[1])
                if long_integers:  # float64 may not tell them apart
                    steps = steps_between(x, y)
                    self._add_block(a, e, np.where(steps == FAR, a - e, steps))
                else:
                    self._add_block(a, e)

    def _add_block(self, a: np.ndarray, e: np.ndarray, difference: np.ndarray | None = None) -> None:
        largest = 0.0
        if a is not e:
            if difference is None:
                difference = np.subtract(a, e, out=self._scratch[2, : a.size])
            largest = max(float(difference.max(initial=0)), -float(difference.min(initial=0)))
        second = _scaled(e)
        first = _scaled(a) if largest else second
        if not math.isfinite(first.squares + second.squares):
            finite = np.isfinite(a) & np.isfinite(e)
            self._unmatched |= bool(np.any(~finite & (a != e) & ((a == a) | (e == e))))
            self._add_block(a[finite], e[finite])
            return
        self._actual[2 * first.exponent].append(first.squares)
        self._expected[2 * second.exponent].append(second.squares)
        product = _dot(first.values, second.values) if largest else first.squares
        self._product[first.exponent + second.exponent].append(product)
        if largest and difference is not None:
            self.max_abs, halved = max(self.max_abs, largest), largest == math.inf
            error = _scaled(a / 2 - e / 2 if halved else difference)
            self._error[2 * (error.exponent + halved)].append(error.squares)

    @property
    def differ(self) -> bool:
        """Whether any values were unequal. Until then, pieces that are equal need not be added."""
        return self._unmatched or bool(self._error)

    @property
    def relative_l2(self) -> float:
        """‖actual − expected‖ / ‖expected‖. It is 0 only for equal values, and infinite if `expected` alone is zero."""
        if not self.differ:
            return 0.0
        expected = _total(self._expected)
        return math.inf if self._unmatched or not expected else _root(_total(self._error) / expected)

    @property
    def cosine(self) -> float | None:
        """It is 1 for equal values, and None if a side is all zeros or has a NaN or an infinity of its own."""
        if not self.differ:
            return 1.0
        product, squares = _total(self._product), _total(self._actual) * _total(self._expected)
        if self._unmatched or not squares:
            return None
        size = min(_root(product**2 / squares), 1.0) if product else 0.0
        return -size if product < 0 else size


def relative_l2(actual: np.ndarray, expected: np.ndarray) -> float:
    """The figure for two small arrays of one size."""
    norms = Norms()
    norms.add(*(x.astype(x.dtype.newbyteorder("=")).reshape(-1) for x in (actual, expected)))
    return norms.relative_l2


def figures(relative_l2: float, cosine: float | None) -> tuple[str, str]:
    """The two as a report prints them."""
    return f"{relative_l2:.2e}" if relative_l2 else "0", "n/a" if cosine is None else f"{cosine:.6f}"


def _widen(x: np.ndarray, is_complex: bool, scratch: np.ndarray) -> np.ndarray:
    if x.itemsize == 1 and x.dtype.kind not in "iub":
        x = _values_of(x.dtype)[words(x)]  # twice as fast as converting each
    wide = scratch[: x.size * (1 + is_complex)]
    np.copyto(wide.view(np.complex128) if is_complex else wide, x, casting="unsafe")
    return wide


@cache
def _values_of(dtype: np.dtype) -> np.ndarray:
    return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)


def _dot(x: np.ndarray, y: np.ndarray) -> float:
    return float(np.einsum("i,i->", x, y))


def _scaled(x: np.ndarray) -> _Scaled:
    """Scales only a vector whose squares might overflow or underflow."""
    squares = _dot(x, x)
    if 1 / _SAFE < squares < _SAFE or not (exponent := math.frexp(np.abs(x).max(initial=0))[1]):
        return _Scaled(x, 0, squares)
    x = np.ldexp(x, -exponent)
    return _Scaled(x, exponent, _dot(x, x))


def _total(sums: _Sums) -> Fraction:
    with ieee_mode():
        return sum((Fraction(math.fsum(terms)) * Fraction(2) ** power for power, terms in sums.items()), Fraction(0))


def _root(x: Fraction) -> float:
    """The square root of a positive number of any size. It never underflows to zero."""
    half = (x.numerator.bit_length() - x.denominator.bit_length()) // 2
    with ieee_mode(), np.errstate(all="ignore"):
        return max(float(np.ldexp(math.sqrt(x / Fraction(4) ** half), half)), math.ulp(0.0))
