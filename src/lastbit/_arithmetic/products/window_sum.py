"""Sums of a window's values times their weights. All are float32s, so each product is exact in float64.

One bound serves all the windows in a box of values, so that a term costs just one multiplication and addition.

Proof of the bound. If the values are at most X in size, and the weights' sizes add up to W, then the products' sizes
add up to at most XW. So plain_sum.py's proof holds with XW in place of the product of two norms. Its margin covers the
roundings in W, which is a float64 sum of under 2**40 sizes.

Proof of exactness. Each value is a multiple of the last place of the least one that is not zero. So that place serves
as plain_sum.py's unit.

An infinity or NaN among the values or weights leaves the radius infinite or NaN, and so every sum in doubt.
"""

from typing import NamedTuple

from ..formats import FLOAT32, FLOATS
from ..ops import KernelOps, Mask, Real, Word
from ..summation.certificate import certify
from ..summation.error_bounds import Ball
from .plain_sum import is_exact, relative_bound

_INFINITY = float("inf")


class Extent(NamedTuple):
    """What the bound needs to know of some float32s.

    Attributes:
        largest: The code of the largest size. It starts at zero.
        least: One less than the code of the least size that is not zero. It starts with all bits set.
        total: The sum of the sizes, in float64.
    """

    largest: Word
    least: Word
    total: Real

    def add(self, ops: KernelOps, x: Real) -> "Extent":
        size = ops.abs(x)
        code = ops.bits_of(size)
        return Extent(
            ops.maximum(self.largest, code), ops.minimum(self.least, code - 1), self.total + ops.to_float64(size)
        )

    def unit(self, ops: KernelOps, dtype: str) -> Real:
        """A power of two that divides them all, if they came from this dtype."""
        exponent = ops.resize(self.least >> 23, 64)
        return ops.from_bits((exponent + (1023 - 127 - FLOATS[dtype].mantissa_bits)) << 52)


class Factors(NamedTuple):
    """Of some weights: the sum of their sizes, and a power of two that divides them all."""

    total: Real
    unit: Real


def radius_of(ops: KernelOps, values: Extent, dtype: str, weights: Factors, additions: Real) -> Real:
    """Of a plain float64 sum that uses each weight once at most. It is zero if all such sums are exact."""
    size = ops.to_float64(ops.from_bits(values.largest)) * weights.total
    exact = is_exact(size, values.unit(ops, dtype) * weights.unit)
    return ops.select(exact, 0, size * relative_bound(additions))


def may_be_inexact(ops: KernelOps, terms: Extent, count: Word) -> Mask:
    """Whether a plain float64 sum of some float32s can err. `count` is a 32-bit word, and under 2**28.

    With exponent fields from e to E, each term is a multiple of 2**(e - 150) and under 2**(E - 126). So fewer than 2**b
    of them sum exactly if E - e + b is at most 29. Codes that differ by at most n * 2**23 have E - e at most n.
    """
    room = (ops.leading_zeros(count) - (32 - 29)) << 23
    return terms.largest - (terms.least + 1) > room


def round_within(ops: KernelOps, total: Real, radius: Real) -> tuple[Real, Mask]:
    """The float32 nearest a sum, and whether it is in doubt. A zero may have either sign."""
    below = ops.to_float32(total - radius)
    return below, below != ops.to_float32(total + radius)


def round_by_own_size(ops: KernelOps, total: Real, size: Real, additions: Real) -> tuple[Real, Mask]:
    """As `round_within`, given the sum of the products' sizes. This settles windows of zeros, and sums that are not
    finite, which are right as they are."""
    finite = size < _INFINITY
    value, doubt = round_within(ops, total, ops.select(finite, size * relative_bound(additions), 0))
    return value, doubt & finite


def round_ball(ops: KernelOps, ball: Ball) -> tuple[Real, Mask]:
    """As `round_within`, for a sum that has kept its errors. This settles ties."""
    code, certain = certify(ops, ball, FLOAT32)
    finite = ops.abs(ball.high) < _INFINITY
    return ops.select(finite, ops.from_bits(code), ops.to_float32(ball.high)), finite & ~certain
