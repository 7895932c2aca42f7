"""Logarithms.

With x = 2**n (1 + f) and 1 + f within a factor of the root of 2 from 1, log x is n ln 2 + s P(s**2), where
s = f / (2 + f). In one word s errs by 3u and P by 1.1u (coefficients.py), and n ln 2 by 1.4u, which is at most twice
the result; so with the last rounding that is within 9u. In two words it is within 2**9 u**2. Another
base costs 3u more, or 2**6 u**2.

The inverse hyperbolic functions are log(1 + g), where g is made of positive terms, and so errs by under 6u or
2**8 u**2. The logarithm passes on no more than that.
"""

from math import inf, nan
from typing import NamedTuple

from ..ops import KernelOps, Mask, Real, Word
from .coefficients import INVERSE_LN2, INVERSE_LN10, LN2, LOG, LOG10_OF_TWO
from .estimates import Estimate, estimate
from .multiword import Multiword, Number, power_of_two, scale, whole_float

_ROOT_OF_HALF = 0x3FE6A09E667F3BCD
_LARGEST_FLOAT32 = 0x7F7FFFFF


class Base(NamedTuple):
    """Two logarithms to a base. None stands for 1."""

    log_of_two: Number | None
    log_of_e: Number | None


_NATURAL = Base(LN2, None)


def take_apart(ops: KernelOps, x: Real, subnormals: bool) -> tuple[Real, Word]:
    """A positive number as one within a factor of the root of 2 from 1, and a power of two."""
    tiny = x < 2.0**-1000
    bits = ops.bits_of(ops.select(tiny, x * 2.0**64, x) if subnormals else x)
    exponent = ((bits + ((1024 << 52) - _ROOT_OF_HALF)) >> 52) - 1024
    significand = ops.from_bits(bits - (exponent << 52))
    return significand, ops.select(tiny, exponent - 64, exponent) if subnormals else exponent


def _from_parts(wide: Multiword, f: Number, exponent: Word, base: Base = _NATURAL) -> Number:
    s = wide.divide(f, wide.add(f, (2.0,)))
    whole: Number = (whole_float(wide.ops, exponent),)
    whole = whole if base.log_of_two is None else wide.multiply(whole, base.log_of_two)
    scaled = s if base.log_of_e is None else wide.multiply(s, base.log_of_e)
    return wide.tidy(wide.multiply(scaled, wide.polynomial(LOG, wide.tidy(wide.multiply(s, s))), whole))


def _with_special_values(wide: Multiword, value: Number, x: Real) -> Number:
    ops, ordinary = wide.ops, (x > 0) & (x < inf)

    def mended() -> Number:
        special = ops.select(x == 0, -inf, ops.select(x < 0, nan, x))
        return ops.select(ordinary, value[0], special), *value[1:]

    def unusual() -> Mask:
        """In one word, x mostly began as a float32, whose code is quicker to test."""
        return ops.bits_of(ops.to_float32(x)) - 1 >= _LARGEST_FLOAT32 if wide.words == 1 else ~ordinary

    return wide.mend(value, unusual, mended)


def log_of(wide: Multiword, x: Real, subnormals: bool, base: Base = _NATURAL) -> Number:
    significand, exponent = take_apart(wide.ops, x, subnormals)
    return _with_special_values(wide, _from_parts(wide, (significand - 1,), exponent, base), x)


def log1p_in_range(wide: Multiword, x: Number, shift: Word = None) -> Number:
    """log(1 + x) + shift ln 2, for x above -1 and under 2**1000."""
    _, exponent = take_apart(wide.ops, x[0] + 1, False)
    power = power_of_two(wide.ops, 0 - exponent)
    f = wide.add(scale(x, power), wide.sum_levels([power, -1.0]))
    return _from_parts(wide, f, exponent if shift is None else exponent + shift)


def log(wide: Multiword, x: Real) -> Estimate:
    return estimate(wide, log_of(wide, x, wide.words > 1))


def log2(wide: Multiword, x: Real) -> Estimate:
    return estimate(wide, log_of(wide, x, wide.words > 1, Base(None, INVERSE_LN2)))


def log10(wide: Multiword, x: Real) -> Estimate:
    return estimate(wide, log_of(wide, x, wide.words > 1, Base(LOG10_OF_TWO, INVERSE_LN10)))


def _shrunk(wide: Multiword, x: Real) -> tuple[Real, Word]:
    """A number that is under 2**1000, and the shift that makes up for that. Beside one so large, 1 does not matter."""
    if wide.words == 1:
        return x, None
    huge = x > 2.0**900
    return wide.ops.select(huge, x * 2.0**-64, x), wide.ops.resize(huge, 64) * 64


def log1p(wide: Multiword, x: Real) -> Estimate:
    argument, shift = _shrunk(wide, x)
    return estimate(wide, _with_special_values(wide, log1p_in_range(wide, (argument,), shift), x + 1))


def _area(wide: Multiword, size: Real, growth: Number) -> Number:
    """log(1 + growth), for a growth that nears twice the size, and may have overflowed on the way there."""
    argument, shift = _shrunk(wide, size)
    if wide.words > 1:
        growth = wide.select(size > 2.0**200, (argument * 2,), growth)
    high, *low = log1p_in_range(wide, growth, shift)
    return wide.ops.select(size < inf, high, size), *low


def asinh(wide: Multiword, x: Real) -> Estimate:
    size = wide.ops.abs(x)
    square = wide.multiply((size,), (size,))
    root = wide.sqrt(wide.add(square, (1.0,)))
    growth = wide.add((size,), wide.divide(square, wide.add(root, (1.0,))))
    return estimate(wide, wide.times_sign(_area(wide, size, growth), x))


def acosh(wide: Multiword, x: Real) -> Estimate:
    excess = wide.add((x,), (-1.0,))
    root = wide.sqrt(wide.tidy(wide.multiply(excess, wide.add((x,), (1.0,)))))
    return estimate(wide, wide.select(x < 1, (nan,), _area(wide, x, wide.add(excess, root))))


def atanh(wide: Multiword, x: Real) -> Estimate:
    size = wide.ops.abs(x)
    rest = wide.add((-size,), (1.0,))
    twice = log1p_in_range(wide, wide.divide((size * 2,), rest))
    special = wide.ops.select(size == 1, inf, size * nan)
    return estimate(wide, wide.times_sign(wide.select(size < 1, scale(twice, 0.5), (special,)), x))
