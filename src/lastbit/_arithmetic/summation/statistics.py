"""How each reduction comes from its sums: approximately on balls, and exactly on integers."""

from collections.abc import Sequence
from fractions import Fraction
from math import isqrt
from typing import NamedTuple

from ..casts.rounding import EXPONENT_OFFSET
from ..ops import Mask, Real, RealOps, Word
from . import error_bounds
from .error_bounds import Ball

# Exact sums count in units of 2**-UNIT, which is fine enough for the product of any two float64 values.
UNIT = 2304

# What an exact sum has met. The first bit is set by every term but −0.
NOT_NEGATIVE_ZERO, NAN, INFINITY, NEGATIVE_INFINITY = 1, 2, 4, 8
NOT_FINITE = NAN | INFINITY | NEGATIVE_INFINITY


def read_flags(flags: Word) -> tuple[Mask, Mask, Mask]:
    """Whether a sum of one term or more is −0 or −∞, whether it is infinite, and whether it is NaN."""
    special = flags & NOT_FINITE
    infinite = (special == INFINITY) | (special == NEGATIVE_INFINITY)
    return (special == NEGATIVE_INFINITY) | (flags == 0), infinite, (special != 0) ^ infinite


class Statistic(NamedTuple):
    term: str  # a key of compensated_sum.SUMS
    averaged: bool = False
    rooted: bool = False

    @property
    def exact_terms(self) -> tuple[str, ...]:
        return ("sum", "square") if self.term == "moments" else (self.term,)


STATISTICS = {
    "sum": Statistic("sum"),
    "mean": Statistic("sum", averaged=True),
    "var": Statistic("moments", averaged=True),
    "std": Statistic("moments", averaged=True, rooted=True),
    "norm": Statistic("square", rooted=True),
    "vecdot": Statistic("product"),
}


def enclose(ops: RealOps, statistic: Statistic, sums: Sequence[Ball], count: Ball, freedom: Real) -> Ball:
    """A ball around the statistic. `count` is exact, and `freedom` is the count less the correction."""
    result = sums[0]
    if statistic.term == "moments":
        square_of_sum = error_bounds.multiply(ops, sums[0], sums[0])
        spread = error_bounds.merge(
            ops, error_bounds.multiply(ops, sums[1], count), error_bounds.negative(square_of_sum)
        )
        result = error_bounds.divide(ops, spread, freedom)
    if statistic.averaged:
        result = error_bounds.divide(ops, result, count.high)
    return error_bounds.root(ops, result) if statistic.rooted else result


class Total(NamedTuple):
    """An exact sum."""

    units: int = 0
    flags: int = 0

    def merge(self, other: "Total") -> "Total":
        return Total(self.units + other.units, self.flags | other.flags)


def to_units(x: float) -> int:
    numerator, denominator = x.as_integer_ratio()
    return numerator << (UNIT + 1 - denominator.bit_length())


class Exact(NamedTuple):
    """A real number rounded to odd at 64 bits, which rounds again to any float format as the number itself would.

    The fields are those of `rounding.Parts`.
    """

    negative: int
    significand: int = 0
    exponent: int = 0
    infinite: int = 0
    nan: int = 0


_NAN = Exact(0, nan=1)


def ratio(numerator: int, denominator: int, rooted: bool = False) -> Exact:
    """A non-zero quotient, or its square root."""
    size = abs(numerator)
    lift = (130 if rooted else 65) - size.bit_length() + denominator.bit_length()
    lift += lift & rooted
    whole, rest = divmod(size << lift, denominator) if lift >= 0 else divmod(size, denominator << -lift)
    if rooted:
        square = whole
        whole = isqrt(whole)
        lift = lift // 2
        rest = rest or square - whole * whole
    extra = whole.bit_length() - 64
    significand = whole >> extra | bool(rest or whole & ((1 << extra) - 1))
    return Exact(numerator < 0, significand, EXPONENT_OFFSET + 63 + extra - lift)


def finish(statistic: Statistic, totals: Sequence[Total], count: int, correction: float = 0) -> Exact:
    """The statistic of `count` elements, from the totals of its `exact_terms`."""
    numerator, flags = totals[0]
    denominator = 1 << UNIT
    minus, infinite, nan = read_flags(flags)
    if statistic.averaged and count == 0:
        return _NAN
    if statistic.term == "moments":
        if infinite or nan or count <= correction:
            return _NAN
        freedom = count - Fraction(correction)
        numerator = ((totals[1].units * count << UNIT) - numerator * numerator) * freedom.denominator
        denominator = freedom.numerator << 2 * UNIT
        minus = False
    if infinite or nan or numerator == 0:
        return Exact(minus and count > 0, infinite=infinite, nan=nan)
    return ratio(numerator, denominator * count if statistic.averaged else denominator, statistic.rooted)
