"""Runs update rules on NumPy arrays, with IEEE arithmetic that is the same on every CPU.

Callers keep the host in its default floating-point mode, and silence NumPy's warnings.
"""

import math
from fractions import Fraction
from types import ModuleType

import numpy as np

from ..._arithmetic.formats import FLOATS
from ..._arithmetic.optimizers.float_arithmetic import FloatArithmetic
from ..._arithmetic.summation.error_bounds import round_to_odd, two_sum
from ..._arithmetic.symbolic import Value

Array = np.ndarray


class _NumPyOps:
    abs, sqrt = np.abs, np.sqrt

    def select(self, condition: Array, if_true: Array, if_false: Array) -> Array:
        """Without branches, since np.where is slow on a mask that the CPU cannot predict."""
        code = self.bits_of(if_false)
        return (code ^ (code ^ self.bits_of(if_true)) * condition).view(if_false.dtype)

    def fma(self, a: Array, b: Array, c: Array) -> Array:
        return fma(a, b, c)

    def bits_of(self, x: Array) -> Array:
        return x.view(f"u{x.itemsize}")

    def from_bits(self, code: Array) -> Array:
        return code.view(f"f{code.itemsize}")


class ArrayFloats(FloatArithmetic):
    """The arithmetic of one dtype. 16-bit values are held in float32.

    Args:
        dtype: float16, bfloat16, float32 or float64.
        flushes: Take subnormal operands and results to zero, as x86 does in its flush-to-zero mode.
        widens: Round to 16 bits only at `narrow`.
        native: A module whose `sqrt`, `rsqrt` or `fma`, on NumPy arrays, replaces ours.
    """

    def __init__(self, dtype: np.dtype, *, flushes: bool, widens: bool, native: ModuleType | None = None) -> None:
        working = "float64" if dtype.itemsize == 8 else "float32"
        self.dtype, self.working = dtype, np.dtype(working)
        super().__init__(_NumPyOps(), FLOATS[working], flushes)
        if native:
            vars(self.ops).update({name: getattr(native, name) for name in ("sqrt", "fma") if hasattr(native, name)})
        self._rsqrt = getattr(native, "rsqrt", lambda x: 1 / np.sqrt(x))
        self._rounds = dtype != self.working and not widens
        self._smallest_normal = np.finfo(self.working).tiny

    def load(self, array: Array) -> Value:
        """An array of the dtype as an operand."""
        return Value(self, self.flush(array.astype(self.working, copy=False)))

    def constant(self, value: float) -> Value:
        return Value(self, self.working.type(value))

    def store(self, x: Value) -> Array:
        return x.raw.astype(self.dtype, copy=False)

    def rsqrt(self, x: Value) -> Value:
        return self._result(self._rsqrt(x.raw))

    def maximum(self, a: Value, b: Value) -> Value:
        return Value(self, np.maximum(a.raw, b.raw))

    def narrow(self, x: Value) -> Value:
        return x if self.dtype == self.working else Value(self, self.store(x).astype(self.working))

    def _may_flush(self, x: Array) -> bool:
        return self.flushes and bool(np.count_nonzero(np.abs(x) <= self._smallest_normal))

    def _result(self, x: Array) -> Value:
        return Value(self, x.astype(self.dtype).astype(self.working) if self._rounds else x)


def fma(a: Array, b: Array, c: Array) -> Array:
    """a·b + c with one rounding, in float32 or float64."""
    if c.dtype == np.float32:
        product, addend = np.multiply(a, b, dtype=np.float64), c.astype(np.float64)
        total = product + addend
        # Rounding twice goes wrong only from halfway between two float32s, where the last 28 bits are 0.
        return (total if (total.view(np.uint64) << 36).all() else _sum_to_odd(product, addend)).astype(np.float32)
    # Boldo and Melquiond, "Emulation of a FMA and correctly round_to_dtype sums", 2008.
    a, b, c = np.broadcast_arrays(a, b, c)
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    product_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, total_error = two_sum(c, product)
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


def _sum_to_odd(a: Array, b: Array) -> Array:
    return round_to_odd(_NumPyOps(), *two_sum(a, b))


def round_to_dtype(array: Array, dtype: np.dtype) -> Array:
    """Real numbers in a dtype, round_to_dtype once."""
    if dtype.name == "bfloat16" and array.dtype != dtype:  # ml_dtypes would round by way of float32
        wide = array.astype(np.float64)
        quantum = np.maximum(np.frexp(wide)[1] - 8, -133)
        array = np.ldexp(np.rint(np.ldexp(wide, -quantum)), quantum)
    return np.array(array, dtype=dtype)
