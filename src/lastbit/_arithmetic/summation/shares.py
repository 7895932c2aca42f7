"""The rules of `normalize`: each element's share of its row's sum, and how far the rounded shares are from 1."""

from typing import NamedTuple

from ..casts import rounding
from ..casts.rounding import Parts
from ..formats import Format
from ..ops import KernelOps, Mask, Real, Word
from . import error_bounds, scaling
from .certificate import scaled_parts
from .error_bounds import Ball

# An element's side says that its true quotient is its float (0), or above, or below; or that this is not known; or that
# its row has no result.
ABOVE, BELOW, UNCERTAIN, UNDEFINED = 1, 2, 4, 8


def code_and_side(ops: KernelOps, parts: Parts, target: Format) -> tuple[Word, Word]:
    """Of a quotient from 0 to 1."""
    nearest = rounding.format_constants(target, "nearest_even", False, 64)
    where = rounding.place(ops, parts, nearest)
    up = rounding.rounds_up(ops, parts, where, nearest)
    inexact = ops.select(where.shift < 64, parts.significand << (64 - where.shift), 1) != 0
    return where.lower + ops.resize(up, 64), ops.select(up, BELOW, ops.resize(inexact, 64))


class Divisor:
    """A row's sum, which is a ball times 2**exponent.

    With the element's significand m and the sum's S = high + low, both from 1 to 2, the quotient is g + (m - gS) / S
    for any g. If g is m / high rounded, m - g * high is exact. Five roundings and neglected terms then each change
    the correction by at most 2**-53 of its size, and the sum's own error changes it by at most four radii.
    """

    def __init__(self, ops: KernelOps, total: Ball, exponent: Word, target: Format) -> None:
        total = error_bounds.tidy(ops, total)
        shift = 1023 - (ops.bits_of(total.high) >> 52)
        # Only the sign of a `low` that is raised can matter, so a radius that leaves it certain stays smaller.
        high, low = (scaling.scale(ops, part, shift, -500) for part in total[:2])
        radius = scaling.scale(ops, total.radius, shift, -560)
        radius = ops.select(total.radius > ops.abs(total.low) * 2.0**-5, radius + 2.0**-490, radius)
        self._ops = ops
        self._target = target
        self._scaled = Ball(high, low, radius)
        self._defined = (total.high > 0) & (total.high < float("inf"))
        self._reciprocal = ops.select(self._defined & (radius < 2.0**-60), 1 / total.high, float("nan"))
        self._inverse = 1 / high
        self._lift = shift - exponent - (1023 + 64)

    def divide(self, value: Real, wide: bool) -> list[Word]:
        """The code nearest an element's quotient, and its side. Only float64 elements are `wide`."""
        return self._in_full(value) if wide or self._target.mantissa_bits == 52 else self._quickly(value)

    def _in_full(self, value: Real) -> list[Word]:
        ops = self._ops
        target = self._target
        high, low, radius = self._scaled
        code = scaling.normal_code(ops, value) + (64 << 52)
        significand = ops.from_bits((code & ((1 << 52) - 1)) | (1023 << 52))
        guess = significand / high
        correction = ops.fma(-guess, low, ops.fma(-guess, high, significand)) * self._inverse
        doubt = ops.abs(correction) * 2.0**-49 + radius * 8
        quotient = guess + correction
        error = correction - (quotient - guess)
        certain = (doubt == 0) | (ops.abs(error) > doubt)
        if target.mantissa_bits == 52:
            certain = certain & (quotient + (error + ops.select(error < 0, -doubt, doubt) * 2) == quotient)
        parts = scaled_parts(ops, quotient, error, (code >> 52) + self._lift)
        result, side = code_and_side(ops, parts._replace(negative=value != value), target)
        side = ops.select(value == 0, 0, ops.select(certain & (radius < 2.0**-60), side, UNCERTAIN))
        side = ops.select(self._defined & (value >= 0), side, UNDEFINED)
        return [ops.select(value == 0, ops.bits_of(value) >> 63 << (target.bits - 1), result), side]

    def _quickly(self, value: Real) -> list[Word]:
        """A float64 quotient is within four steps, which usually settles a narrower one in the normal range."""
        ops = self._ops
        target = self._target
        dropped = 52 - target.mantissa_bits
        smallest = 1023 + target._min_exponent
        bits = ops.bits_of(value * self._reciprocal)
        half = 1 << (dropped - 1)
        ordinary = bits - (smallest << 52) <= (1023 - smallest) << 52
        certain = ordinary & ((bits + 8) & (half - 1) > 16)
        result = ((bits + half) >> dropped) - ((1023 - target.bias) << target.mantissa_bits)
        usual = [ops.select(certain, x, 0) for x in (result, (bits >> (dropped - 1) & 1) + 1)]
        return ops.branch(ops.any(~certain & (bits != 0)), lambda: self._in_full(value), lambda: usual)


class Units(NamedTuple):
    """Rounded shares are added in units of 2**-fraction, modulo 2**64, which is plenty for a sum so near 1.

    A sum rounds to 1 if it is from `half_step // 2` units under that to `half_step` over.
    """

    target: Format

    @property
    def fraction(self) -> int:
        return self.target.mantissa_bits + min(61, -self.target._min_exponent)

    @property
    def one(self) -> int:
        return (1 << self.fraction) % (1 << 64)

    @property
    def half_step(self) -> int:
        return 1 << (self.fraction - self.target.mantissa_bits - 1)

    @property
    def lift(self) -> int:
        """From an exponent field to the place of the last bit. It is negative."""
        return self.fraction - self.target.bias - self.target.mantissa_bits

    def take_apart(self, ops: KernelOps, code: Word) -> tuple[Word, Word]:
        """A share's significand and exponent field."""
        code = code & ((1 << (self.target.bits - 1)) - 1)
        mantissa = self.target.mantissa_bits
        field = ops.maximum(code >> mantissa, 1)
        return code - ((field - 1) << mantissa), field

    def of_share(self, ops: KernelOps, code: Word) -> tuple[Word, Mask]:
        """The whole units in a share, and whether it has bits under them."""
        significand, field = self.take_apart(ops, code)
        lift = self.lift
        drop = ops.minimum(-lift - ops.minimum(field, -lift), 63)
        kept = significand >> drop
        return kept << (ops.maximum(field, -lift) + lift), kept << drop != significand

    def move(self, ops: KernelOps, code: Word, side: Word) -> Word:
        """How many whole units the other neighbour is away."""
        place = ops.maximum((code - (side >> 1)) >> self.target.mantissa_bits, 1) + self.lift
        return ops.select(place < 64, ((place & 0) + 1) << place, 0)
