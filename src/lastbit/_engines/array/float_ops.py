"""Runs update rules on NumPy arrays, with IEEE arithmetic that is the same on every CPU.

Callers keep the host in its default floating-point mode, and silence NumPy's warnings.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from ..._arithmetic.optimizers.dialects import Ops

Array = Any


class Elements:
    """An array whose operators are those of a `Floats`."""

    __slots__ = ("array", "ops")

    def __init__(self, ops: "Floats", array: Array) -> None:
        self.ops, self.array = ops, array

    def __add__(self, other: "Elements") -> "Elements":
        return self.ops.result(self.array + other.array)

    def __sub__(self, other: "Elements") -> "Elements":
        return self.ops.result(self.array - other.array)

    def __mul__(self, other: "Elements") -> "Elements":
        return self.ops.scaled(np.multiply, self.array, other.array)

    def __truediv__(self, other: "Elements") -> "Elements":
        return self.ops.divide(self, other)

    def __neg__(self) -> "Elements":
        return Elements(self.ops, -self.array)


class Floats(Ops):
    """The arithmetic of one dtype. 16-bit values are held in float32.

    Args:
        dtype: float16, bfloat16, float32 or float64.
        flushes: Take subnormal operands and results to zero, as x86 does in its flush-to-zero mode.
        widens: Round to 16 bits only at `narrow`.
        native: An object whose `sqrt`, `rsqrt` or `fma`, on NumPy arrays, replaces ours.
    """

    def __init__(self, dtype: np.dtype, *, flushes: bool, widens: bool, native: Any = None) -> None:
        self.dtype = dtype
        self.working: np.dtype = np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)
        self._narrow = dtype != self.working
        self._rounds = self._narrow and not widens
        self._tiny: Any = np.finfo(self.working).tiny if flushes else None
        self._sqrt = getattr(native, "sqrt", np.sqrt)
        self._rsqrt = getattr(native, "rsqrt", lambda x: 1 / np.sqrt(x))
        self._fma = getattr(native, "fma", fma)

    def load(self, array: Array) -> Elements:
        """An array of the dtype as an operand."""
        return Elements(self, self._flushed(array.astype(self.working, copy=False)))

    def constant(self, value: float) -> Elements:
        return Elements(self, self.working.type(value))

    def store(self, x: Elements) -> Array:
        return x.array.astype(self.dtype, copy=False)

    def result(self, array: Array) -> Elements:
        return Elements(self, self._rounded(self._flushed(array)))

    def scaled(self, operation: Callable[[Array, Array], Array], a: Array, b: Array) -> Elements:
        """A product or quotient. x86 flushes it if it would be subnormal when rounded to full precision."""
        array = operation(a, b)
        if self._near_zero(array):
            small = (np.abs(array) <= self._tiny) & (np.abs(operation(a + a, b)) < 2 * self._tiny)
            array = np.where(small | (np.abs(array) < self._tiny), array * 0, array)
        return Elements(self, self._rounded(array))

    def divide(self, a: Elements, b: Elements) -> Elements:
        return self.scaled(np.divide, a.array, b.array)

    def sqrt(self, x: Elements) -> Elements:
        return Elements(self, self._rounded(self._sqrt(x.array)))

    def rsqrt(self, x: Elements) -> Elements:
        return Elements(self, self._rounded(self._rsqrt(x.array)))

    def fma(self, a: Elements, b: Elements, c: Elements) -> Elements:
        return self.result(self._fma(a.array, b.array, c.array))

    def maximum(self, a: Elements, b: Elements) -> Elements:
        return Elements(self, np.maximum(a.array, b.array))

    def abs(self, x: Elements) -> Elements:
        return Elements(self, np.abs(x.array))

    def select_positive(self, test: Elements, a: Elements, b: Elements) -> Elements:
        return Elements(self, np.where(test.array > 0, a.array, b.array))

    def narrow(self, x: Elements) -> Elements:
        return Elements(self, self.store(x).astype(self.working)) if self._narrow else x

    def _rounded(self, array: Array) -> Array:
        return array.astype(self.dtype).astype(self.working) if self._rounds else array

    def _near_zero(self, array: Array) -> bool:
        return self._tiny is not None and bool(np.count_nonzero(np.abs(array) <= self._tiny))

    def _flushed(self, array: Array) -> Array:
        return np.where(np.abs(array) < self._tiny, array * 0, array) if self._near_zero(array) else array


def fma(a: Array, b: Array, c: Array) -> Array:
    """a·b + c with one rounding, in float32 or float64."""
    if c.dtype == np.float32:
        return _sum_to_odd(np.multiply(a, b, dtype=np.float64), c.astype(np.float64)).astype(np.float32)
    # Boldo and Melquiond, "Emulation of a FMA and correctly rounded sums", 2008.
    a, b, c = np.broadcast_arrays(a, b, c)
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    product_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, total_error = _two_sum(c, product)
    rest = _sum_to_odd(total_error, product_error)
    plain = (a == 0) | (b == 0) | ~(np.isfinite(a) & np.isfinite(b))
    result = np.where(plain | (rest == 0), total, total + rest)
    # The errors above are exact only away from overflow and underflow.
    for index in map(tuple, np.argwhere(~plain & ((np.abs(product) < 2.0**-960) | ~np.isfinite(result)))):
        result[index] = _exact_fma(float(a[index]), float(b[index]), float(c[index]))
    return result


def _exact_fma(a: float, b: float, c: float) -> float:
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _halves(x: Array) -> tuple[Array, Array]:
    spread = x * (2.0**27 + 1)
    high = spread - (spread - x)
    return high, x - high


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _sum_to_odd(a: Array, b: Array) -> Array:
    """a + b in float64, truncated, with the last bit set if anything was lost."""
    total, error = _two_sum(a, b)
    inexact = np.abs(error) > 0
    overshot = inexact & (np.signbit(error) != np.signbit(total))
    return ((total.view(np.int64) - overshot) | inexact).view(np.float64)


def rounded(array: Array, dtype: np.dtype) -> Array:
    """Real numbers in a dtype, rounded once."""
    if dtype.name == "bfloat16" and array.dtype != dtype:  # ml_dtypes would round by way of float32
        wide = array.astype(np.float64)
        quantum = np.maximum(np.frexp(wide)[1] - 8, -133)
        array = np.ldexp(np.rint(np.ldexp(wide, -quantum)), quantum)
    return np.array(array, dtype=dtype)
