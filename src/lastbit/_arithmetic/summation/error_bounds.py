"""Numbers known to about 106 bits, each with a bound on its error: the certificate behind every fast reduction.

A ball stands for a real number within `radius` of `high + low`. Write u = 2**-53.

* Each operation adds to the radius the errors that it really made, so the radius stays zero while the arithmetic is
  exact. That settles ties, which are common in short rows and in integer-valued data.
* The radius is itself rounded, by a factor of at least 1 - u at each step. Fewer than 2**50 steps cannot halve it, so
  `ends` doubles it once.
* Addition never loses anything to underflow. Before any other operation, `_coarse` moves tiny parts into the radius.
* Overflow leaves an infinity or a NaN in some part, and such a ball certifies nothing.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..ops import CodeOps, Mask, Real, RealOps

U = 2.0**-53
_TINY = 2.0**-400


def two_sum(a: Real, b: Real) -> tuple[Real, Real]:
    """The rounded sum and its exact error (Knuth)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def hand_down(sums: Sequence[Real], term: Real) -> tuple[list[Real], Real]:
    """Add a term to the first sum, the exact error of that to the second, and so on. Returns the last error too."""
    new = []
    for old in sums:
        total, term = two_sum(old, term)
        new.append(total)
    return new, term


def round_to_odd(ops: CodeOps, total: Real, error: Real, width: int = 64) -> Real:
    """The float `total`, moved to an odd neighbour of total + error unless that is exact. After this, rounding to
    a narrower format gives what rounding the exact sum would."""
    bits = ops.bits_of(total)
    inward = (bits ^ ops.bits_of(error)) >> (width - 1)
    return ops.from_bits(ops.select((error > 0) | (error < 0), (bits - inward) | 1, bits))


def two_product(ops: RealOps, a: Real, b: Real) -> tuple[Real, Real]:
    """The rounded product and its error, which is exact unless the product is under 2**-969."""
    product = a * b
    return product, ops.fma(a, b, -product)


class Ball(NamedTuple):
    """A sum starts with `high` at −0, which survives just as long as every term is −0."""

    high: Real
    low: Real
    radius: Real


def add(ops: RealOps, ball: Ball, term: Real) -> Ball:
    return add_and_report(ops, ball, term)[0]


def add_and_report(ops: RealOps, ball: Ball, term: Real) -> tuple[Ball, Real]:
    """As `add`, and also the error that went into the radius."""
    high, error = two_sum(ball.high, term)
    low, lost = two_sum(ball.low, error)
    return Ball(high, low, ball.radius + ops.abs(lost)), lost


def add_roughly(ops: RealOps, ball: Ball, term: Real) -> Ball:
    """As `add`, in half the time, but the radius stays zero only while `low` does. No part may be near underflow."""
    high, error = two_sum(ball.high, term)
    low = ball.low + error
    return Ball(high, low, ball.radius + ops.abs(low) * U)


def add_small(ops: RealOps, ball: Ball, term: Real) -> Ball:
    """Add a term that is expected to be far below `high`."""
    low, error = two_sum(ball.low, term)
    return Ball(ball.high, low, ball.radius + ops.abs(error))


def merge(ops: RealOps, a: Ball, b: Ball) -> Ball:
    return add_small(ops, add(ops, a._replace(radius=a.radius + b.radius), b.high), b.low)


def negative(ball: Ball) -> Ball:
    return Ball(-ball.high, -ball.low, ball.radius)


def tidy(ops: RealOps, ball: Ball) -> Ball:
    """The same ball with `high` the float nearest its centre. A `high` that is −0 or not finite stays."""
    high, low = two_sum(ball.high, ball.low)
    return Ball(ops.select(ops.abs(ball.low) > 0, high, ball.high), low, ball.radius)


def _coarse(ops: RealOps, ball: Ball) -> Ball:
    """A tidy ball around the same number, with each part zero or so large that no product of two underflows."""
    ball = tidy(ops, ball)
    tiny_high, tiny_low, tiny_radius = ((ops.abs(part) < _TINY) & (part != 0) for part in ball)
    radius = ops.select(tiny_high | tiny_low | tiny_radius, ball.radius + 2 * _TINY, ball.radius)
    return Ball(ops.select(tiny_high, 0, ball.high), ops.select(tiny_low, 0, ball.low), radius)


def multiply(ops: RealOps, a: Ball, b: Ball) -> Ball:
    """The three cross products and their two additions err by under 4u times their magnitudes."""
    a = _coarse(ops, a)
    b = _coarse(ops, b)
    cross = a.high * b.low, a.low * b.high, a.low * b.low
    radius = a.radius * (ops.abs(b.high) + b.radius) + b.radius * ops.abs(a.high)
    radius = radius + (ops.abs(cross[0]) + ops.abs(cross[1]) + ops.abs(cross[2])) * (4 * U)
    return add_small(ops, Ball(*two_product(ops, a.high, b.high), radius), cross[0] + cross[1] + cross[2])


def divide(ops: RealOps, a: Ball, divisor: Real) -> Ball:
    """Divide by a float from 2**-100 to 2**100. The remainder of a rounded quotient is exact in one fma."""
    a = _coarse(ops, a)
    high = a.high / divisor
    rest, error = two_sum(ops.fma(-high, divisor, a.high), a.low)
    low = rest / divisor
    return Ball(high, low, (a.radius + ops.abs(error) + ops.abs(ops.fma(-low, divisor, rest))) / divisor)


def root(ops: RealOps, a: Ball) -> Ball:
    """With s the rounded root of `high`, t = centre - s*s and c = t / 2s, the root of the centre is within
    c*c / s of s + c, and c is computed to within 4u. Since |c| < 2us, 8u|c| covers both. A change of r in the
    argument moves the root by at most r / s."""
    a = _coarse(ops, a)
    high = ops.sqrt(a.high)
    low = (ops.fma(-high, high, a.high) + a.low) / (high + high)
    radius = a.radius / high + ops.abs(low) * (8 * U)
    zero = (a.high == 0) & (a.radius == 0)
    return Ball(high, ops.select(zero, 0, low), ops.select(zero, 0, radius))


def ends(ops: RealOps, ball: Ball) -> tuple[Real, Real, Real, Mask]:
    """`high`, `below` and `above` such that the number lies from `high + below` to `high + above`, and whether all
    three are finite."""
    high, low, radius = tidy(ops, ball)
    reach = ops.select(radius == 0, 0, radius + radius + ops.abs(low) * (4 * U))
    return high, low - reach, low + reach, ops.abs(high) + (ops.abs(low) + reach) < float("inf")
