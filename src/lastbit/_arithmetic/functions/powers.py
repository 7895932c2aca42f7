"""Roots and powers."""

from math import inf, nan

from ..ops import KernelOps, Mask, Real, Word
from ..summation.error_bounds import two_product
from .estimates import Estimate, estimate
from .exponentials import LIMITS, exp_in_range
from .logarithms import log_of, take_apart
from .multiword import ROUNDER, SIGN, Multiword, Number, whole_word

# The error of y log x is up to 110 * 10u in one word, and 900 * 2**10 u**2 in two, and is the power's relative error.
_POWER_ERRORS = {1: 2.0**-42, 2: 2.0**-85}
_EXACT_BITS = 6


def sqrt(wide: Multiword, x: Real) -> Estimate:
    """Rounding twice does no harm to a root if the first format has over twice the bits of the second (Figueroa)."""
    return Estimate((wide.ops.sqrt(x),), 0.0)


def rsqrt(wide: Multiword, x: Real) -> Estimate:
    """Newton's method. Halving and negating the code gives a start within 3.6%, and each step squares the error and
    multiplies it by 1.5. Four steps leave only the last one's 2u of rounding, and a fifth, in two words, 16 u**2."""
    ops, argument, exponent = wide.ops, x, None
    if wide.words > 1:
        argument, twice = take_apart(ops, x, True)
        argument, exponent = ops.select(twice & 1 != 0, argument * 2, argument), 2048 - ((twice + 4096) >> 1)
    root, half = ops.from_bits(0x5FE6EB5000000000 - (ops.bits_of(argument) >> 1)), argument * -0.5
    for _ in range(4):
        root = ops.fma(root, ops.fma(half * root, root, 0.5), root)
    low = (
        () if wide.words == 1 else (root * wide.tidy(wide.multiply(two_product(ops, half, root), (root,), (0.5,)))[0],)
    )
    zero = ops.bits_of(x) & 0
    special = ops.select(x < 0, nan, ops.from_bits(ops.select(x == x, ops.bits_of(x) ^ (0x7FF << 52), zero - 1)))
    return estimate(wide, wide.select((x > 0) & (x < inf), (root, *low), (special,)), exponent)


def _towards_one(ops: KernelOps, size: Real, shift: int) -> tuple[Real, Word]:
    """A factor that moves a size beyond 2**±300 by `shift` binades, and the sign of the exponent that undoes it."""
    huge, tiny = size > 2.0**300, size < 2.0**-300
    factor = ops.select(huge, 2.0**-shift, ops.select(tiny, 2.0**shift, ops.from_bits(ops.bits_of(size) & 0) + 1))
    return factor, ops.resize(huge, 64) - ops.resize(tiny, 64)


def cbrt(wide: Multiword, x: Real) -> Estimate:
    """A third of the negated code is within 3.5% of r = 1 / cbrt(x). With e = 1 - x r**3, each step leaves r within
    e**4 / 6, so two leave only the last one's 2u of rounding. The root is x r**2, which is within 6u, and a step of
    Newton's method in two words takes that to 2**8 u**2."""
    ops, size, exponent = wide.ops, wide.ops.abs(x), None
    if wide.words > 1:
        factor, direction = _towards_one(ops, size, 3 * 230)
        size, exponent = size * factor, direction * 230
    third = ((ops.bits_of(size) >> 32) * 0x55555556) & (0xFFFFFFFF << 32)
    r = ops.from_bits((0x553EF0FF << 32) - third)
    for _ in range(2):
        e = ops.fma(-(size * r), r * r, 1.0)
        r = ops.fma(r * e, ops.fma(ops.fma(e, 14 / 81, 2 / 9), e, 1 / 3), r)
    root: Number = (size * r * r,)
    if wide.words > 1:
        rest = wide.tidy(wide.multiply(wide.multiply(root, root), (-root[0],), (size,)))
        root = root[0], rest[0] * (r * r / 3)
    return estimate(wide, wide.select((size > 0) & (size < inf), wide.times_sign(root, x), (x,)), exponent)


def hypot(wide: Multiword, x: Real, y: Real) -> Estimate:
    """An infinity gives infinity, even beside NaN."""
    ops, exponent = wide.ops, None
    infinite = (ops.abs(x) == inf) | (ops.abs(y) == inf)
    if wide.words > 1:
        factor, direction = _towards_one(ops, ops.abs(x) + ops.abs(y), 700)
        x, y, exponent = x * factor, y * factor, direction * 700
    root = wide.sqrt(wide.tidy(wide.multiply((x,), (x,), wide.multiply((y,), (y,)))))
    return estimate(wide, wide.select(infinite, (inf,), root), exponent)


def _is_whole(ops: KernelOps, size: Real) -> Mask:
    return (size >= 2.0**52) | ((size + 2.0**52) - 2.0**52 == size)


def _whole_power(ops: KernelOps, x: Real, y: Real) -> tuple[Number, Word, Mask]:
    """x**y by squaring, for a small whole y; and whether it is exact, which it is if it has 54 bits or fewer."""
    base, exponent = take_apart(ops, x, True)
    count = whole_word(ops, y + ROUNDER)
    exact = (y >= 2) & (y <= 1 << _EXACT_BITS) & _is_whole(ops, y)
    total, square, square_exact = ops.select((count - 1) & 1 != 0, base, 1.0), base, exact
    for bit in range(1, _EXACT_BITS):
        square, error = two_product(ops, square, square)
        square_exact = square_exact & (error == 0)
        product, error = two_product(ops, total, square)
        used = (count - 1) & (1 << bit) != 0
        total, exact = ops.select(used, product, total), exact & (~used | (square_exact & (error == 0)))
    return two_product(ops, total, base), exponent * count, exact


def pow(wide: Multiword, x: Real, y: Real) -> Estimate:
    """e**(y log |x|). Whole powers, such as squares, often tie, so the second pass works those out exactly."""
    ops, limit, error = wide.ops, LIMITS[wide.words], _POWER_ERRORS[wide.words]
    size = ops.abs(x)
    logarithm = wide.multiply(log_of(wide, size, True), (y,))
    value, exponent = exp_in_range(wide, wide.clamp(wide.select((y == 0) | (size == 1), (), logarithm), -limit, limit))
    if wide.words > 1:
        whole_value, whole_exponent, exact = _whole_power(ops, size, y)
        exact = exact & (ops.abs(logarithm[0]) < limit)
        value, exponent = wide.select(exact, whole_value, value), ops.select(exact, whole_exponent, exponent)
        error = ops.select(exact, 0.0, ops.from_bits(exponent & 0) + error)

    def signed() -> Number:
        whole = _is_whole(ops, ops.abs(y))
        odd = whole & ~_is_whole(ops, ops.abs(y) * 0.5)
        high, *low = wide.flip_sign(value, ops.select(odd, ops.bits_of(x) & SIGN, 0))
        return ops.select((x < 0) & (x > -inf) & ~whole, nan, high), *low

    return Estimate(wide.mend(value, lambda: ops.bits_of(x) >= SIGN, signed), error, exponent)


SIMPLE_EXPONENTS = -1, 0, 0.5, 1, 2


def simple_power(wide: Multiword, x: Real, y: Real, half_is_root: bool) -> Estimate:
    """For one of `SIMPLE_EXPONENTS`, the same in all elements. Each is one operation, which may be rounded twice as a
    root may. If `half_is_root`, −0 and −∞ give their roots, which differ from their powers."""
    ops = wide.ops

    def root() -> list[Real]:
        return [ops.sqrt(x if half_is_root else ops.select(x == -inf, inf, x + 0.0))]

    def whole() -> list[Real]:
        product = ops.select(y == 0, 1.0, x * ops.select(y == 2, x, 1.0))
        return ops.branch(ops.any(y == -1), lambda: [1 / x], lambda: [product])

    return Estimate(tuple(ops.branch(ops.any(y == 0.5), root, whole)), 0.0)
