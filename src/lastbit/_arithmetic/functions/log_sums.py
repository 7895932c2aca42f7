"""The logarithm of a sum of two powers, by a fixed formula: the larger exponent, plus log(1 + base**-gap).

The two terms can cancel, so the result has no relative bound, and is not certified. It is rounded as it stands.
"""

from math import inf

from ..ops import Real
from .coefficients import INVERSE_LN2, LN2
from .estimates import Estimate
from .exponentials import LIMITS, exp_in_range
from .logarithms import log1p_in_range
from .multiword import Multiword, Number, power_of_two, scale


def _softened(wide: Multiword, gap: Number) -> Number:
    """log(1 + e**gap), for a gap that is not positive."""
    ops, limit = wide.ops, LIMITS[wide.words]
    value, exponent = exp_in_range(wide, wide.clamp(gap, low=-limit))
    half = ((exponent + 2048) >> 1) - 1024  # the whole may lie below float64's range
    share = scale(scale(wide.tidy(value), power_of_two(ops, half)), power_of_two(ops, exponent - half))
    return wide.select(gap[0] > -limit, wide.select(share[0] < 2.0**-200, share, log1p_in_range(wide, share)), ())


def _log_of_sum(wide: Multiword, x: Real, y: Real, binary: bool) -> Estimate:
    ops = wide.ops
    top, bottom = ops.select(x > y, x, y), ops.select(x > y, y, x)
    gap = wide.add((bottom,), (-top,))
    if binary:
        term = wide.multiply(_softened(wide, wide.tidy(wide.multiply(gap, LN2))), INVERSE_LN2)
        term = wide.select(x == y, (1.0,), term)
    else:
        term = _softened(wide, gap)
    ordinary = (ops.abs(top) < inf) & (bottom == bottom)
    return Estimate(wide.select(ordinary, wide.add((top,), term), (ops.select(bottom == bottom, top, bottom),)), 0.0)


def logaddexp(wide: Multiword, x: Real, y: Real) -> Estimate:
    return _log_of_sum(wide, x, y, False)


def logaddexp2(wide: Multiword, x: Real, y: Real) -> Estimate:
    return _log_of_sum(wide, x, y, True)
