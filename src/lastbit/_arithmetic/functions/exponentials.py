"""The exponential, and the functions that are quotients of it.

With n the whole number nearest x / ln 2 and r = x - n ln 2, e**x is 2**n (1 + r P(r)). In one word r errs by 0.35u and
P by 2u (coefficients.py), and r P is at most 0.42 of the result, so with the last rounding e**x is within 3u. In w
words it is within 2**9 u**w for two, and 2**14 u**w for three. e**x - 1 loses under a factor of 4 more by cancellation,
where n is 1, and each quotient adds three roundings, so that all are within 16u or 2**12 u**2.
"""

from ..ops import KernelOps, Real, Word
from .coefficients import EXP, EXP_QUOTIENT, INVERSE_LN2, LN2
from .estimates import Estimate, estimate
from .multiword import ROUNDER, Multiword, Number, power_of_two, scale, whole_word

LIMITS = {1: 110.0, 2: 900.0, 3: 900.0}
"""For each number of words: beyond this, e**x overflows or rounds to zero in all the formats of that pass."""

# Beyond this, e**-x is under half a step of float64 from 0, beside 1.
_NEGLIGIBLE = 60.0
_LARGEST_POWER = 300


def _parts(wide: Multiword, x: Number) -> tuple[Number, Number, Word]:
    """r, P(r) and n."""
    rounded = wide.ops.fma(x[0], INVERSE_LN2[0], ROUNDER)
    r = wide.remainder(x, rounded - ROUNDER, LN2)
    return r, wide.polynomial(EXP, r), whole_word(wide.ops, rounded)


def exp_in_range(wide: Multiword, x: Number) -> tuple[Number, Word]:
    """e**x as a number near 1 and a power of two, for |x| up to 1,000."""
    r, slope, exponent = _parts(wide, x)
    return wide.multiply(r, slope, (1.0,)), exponent


def _capped_power(wide: Multiword, exponent: Word) -> tuple[Real, Word]:
    """2**exponent as a float and a further exponent. Beside a float at the cap, 1 is too small to matter."""
    if wide.words == 1:
        return power_of_two(wide.ops, exponent), None
    excess = wide.ops.maximum(exponent + 2048, _LARGEST_POWER + 2048) - (_LARGEST_POWER + 2048)
    return power_of_two(wide.ops, exponent - excess), excess


def expm1_in_range(wide: Multiword, x: Number) -> tuple[Number, Word]:
    """e**x - 1 for x from -600 to 1,000, and an exponent that is zero or None for x under 200."""
    r, slope, exponent = _parts(wide, x)
    power, excess = _capped_power(wide, exponent)
    return wide.tidy(wide.multiply(scale(r, power), slope, wide.sum_levels([power, -1.0]))), excess


def exp(wide: Multiword, x: Real) -> Estimate:
    limit = LIMITS[wide.words]
    return estimate(wide, *exp_in_range(wide, wide.clamp((x,), -limit, limit)))


def exp2(wide: Multiword, x: Real) -> Estimate:
    limit = LIMITS[wide.words] * INVERSE_LN2[0]
    (near,) = wide.clamp((x,), -limit, limit)
    rounded = near + ROUNDER
    r = wide.tidy(wide.multiply((near - (rounded - ROUNDER),), LN2))
    return estimate(wide, wide.multiply(r, wide.polynomial(EXP, r), (1.0,)), whole_word(wide.ops, rounded))


def expm1(wide: Multiword, x: Real) -> Estimate:
    return estimate(wide, *expm1_in_range(wide, wide.clamp((x,), -_NEGLIGIBLE, LIMITS[wide.words])))


def _as_quotient(ops: KernelOps, x: Real) -> tuple[Real, Real, Real, Real]:
    """r, E, O and 2**n, where e**r is (E + r O) / (E - r O) to within 8u. That takes half the terms, and serves a rule
    in one word that must divide anyway. Leaving out the second word of ln 2 moves r by 0.21u times n."""
    rounded = ops.fma(x, INVERSE_LN2[0], ROUNDER)
    r = ops.fma(rounded - ROUNDER, -LN2[0], x)
    even, odd = (ops.fma(ops.fma(r * r, c, b), r * r, a) for a, b, c in (EXP_QUOTIENT[::2], EXP_QUOTIENT[1::2]))
    return r, even, odd, power_of_two(ops, whole_word(ops, rounded))


def _short_tanh(ops: KernelOps, twice: Real) -> Real:
    """In one word. The quotient's error falls faster than r does, and so costs at most 23u; the roundings cost 16u."""
    r, even, odd, power = _as_quotient(ops, twice)
    less, more, odd_terms = power - 1, power + 1, r * odd
    return ops.fma(more, odd_terms, less * even) / ops.fma(less, odd_terms, more * even)


def tanh(wide: Multiword, x: Real) -> Estimate:
    """For a positive x it is t / (t + 2), where t = e**2x - 1."""
    twice = wide.clamp((wide.ops.abs(x) * 2,), high=_NEGLIGIBLE)
    if wide.words == 1:
        return estimate(wide, wide.times_sign((_short_tanh(wide.ops, twice[0]),), x))
    t, _ = expm1_in_range(wide, twice)
    return estimate(wide, wide.times_sign(wide.divide(t, wide.add(t, (2.0,))), x))


def sinh(wide: Multiword, x: Real) -> Estimate:
    """For a positive x it is (t + t / (t + 1)) / 2, where t = e**x - 1."""
    t, excess = expm1_in_range(wide, wide.clamp((wide.ops.abs(x),), high=LIMITS[wide.words]))
    twice = wide.add(t, wide.divide(t, wide.add(t, (1.0,))))
    return estimate(wide, wide.times_sign(scale(twice, 0.5), x), excess)


def cosh(wide: Multiword, x: Real) -> Estimate:
    value, exponent = exp_in_range(wide, wide.clamp((wide.ops.abs(x),), high=LIMITS[wide.words]))
    power, excess = _capped_power(wide, exponent - 1)
    half = wide.tidy(scale(value, power))
    return estimate(wide, wide.add(half, wide.divide((0.25,), half)), excess)


def _short_sigmoid(ops: KernelOps, negated: Real) -> Real:
    """In one word. r errs by 34u, the quotient by 8u, and the roundings by under 10u."""
    r, even, odd, power = _as_quotient(ops, negated)
    below = ops.fma(-r, odd, even)
    return below / ops.fma(ops.fma(r, odd, even), power, below)


def sigmoid(wide: Multiword, x: Real) -> Estimate:
    negated = wide.clamp((-x,), -_NEGLIGIBLE, LIMITS[wide.words])
    if wide.words == 1:
        return estimate(wide, (_short_sigmoid(wide.ops, negated[0]),))
    value, exponent = exp_in_range(wide, negated)
    power, excess = _capped_power(wide, exponent)
    divisor = wide.tidy(wide.multiply(value, (power,), (1.0,)))
    return estimate(wide, wide.divide((1.0,), divisor), 0 - excess)
