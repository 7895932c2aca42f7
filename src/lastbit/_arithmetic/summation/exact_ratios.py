"""Quotients of exact sums, in word operations: a variance, its root, and an element's share of a sum.

Long division would need room for whole sums. So a quotient is first estimated, as a whole number m of units that are
2**-55 of its size. Rounding boundaries are whole numbers of such units, so it only remains to learn on which side of m
the quotient lies. That is the sign of the numerator less m times the denominator, whose limbs can come one at a time.

Exponents here are signed, and wrap. So do the numbers of limbs, which may run below zero.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from ..casts import rounding
from ..casts.rounding import EXPONENT_OFFSET, Parts
from ..formats import FLOAT64
from ..ops import KernelOps, Real, Word
from . import error_bounds
from .addends import Addend
from .error_bounds import Ball
from .long_accumulator import LOW_HALF, carry_of, leading_bits
from .statistics import UNIT

# The limb whose last bit stands for 1.
UNIT_LIMB = UNIT // 32
_FRACTION = (1 << 52) - 1

Limb = Callable[[Word], Word]


class Limbs(NamedTuple):
    """A sum for each row. `at(k)` gives a limb of each, which is zero unless `k` is in `range(first, stop)`."""

    first: Word
    stop: Word
    at: Limb

    def digits(self, number: Word, count: int) -> list[Word]:
        """From this one down, digits of the same sum that are at most 2**31 + 1 in size, so that products fit in a
        word. They reach two limbs further up."""
        values = [self.at(number - below) for below in range(count + 2)]
        for _ in range(2):
            halves = [_balanced(value) for value in values]
            values = [low + high for (low, _), (_, high) in pairwise(halves)]
        return values

    def times(self, factor: Word, number: Word) -> Word:
        """A limb of the product with a word under 2**62, which reaches five limbs further up."""
        low, high = _balanced(factor)
        digits = self.digits(number, 3)
        return _limb_of_product(low, digits[:2]) + _limb_of_product(high, digits[1:])


def _balanced(word: Word) -> tuple[Word, Word]:
    """The lower half as a signed number, and what that leaves for the upper."""
    raised = word + (1 << 31)
    return (raised & LOW_HALF) - (1 << 31), carry_of(raised)


def _limb_of_product(factor: Word, digits: Sequence[Word]) -> Word:
    return ((factor * digits[0]) & LOW_HALF) + carry_of(factor * digits[1])


def _product(first: Word, *others: Word) -> list[Word]:
    """Of unsigned words, as words from the lowest up."""
    digits = [first & LOW_HALF, first >> 32]
    for word in others:
        sums: list[Any] = [0] * (len(digits) + 2)
        for shift, half in enumerate((word & LOW_HALF, word >> 32)):
            for place, digit in enumerate(digits, shift):
                total = digit * half + sums[place] + (sums[len(digits) + shift] if place > shift else 0)
                sums[place] = total & LOW_HALF
                sums[len(digits) + shift] = total >> 32
        digits = sums
    return [low | (high << 32) for low, high in zip(digits[::2], digits[1::2], strict=True)]


class Scaled(NamedTuple):
    """The number (high + low) * 2**exponent, to about 100 bits. No part is near overflow."""

    high: Real
    low: Real
    exponent: Word

    @classmethod
    def of_float(cls, ops: KernelOps, x: Real) -> "Scaled":
        parts = rounding.decode(ops, ops.bits_of(x), FLOAT64, 64)
        return cls._of_words(ops, parts.significand, parts.significand & 0, parts.exponent)

    @classmethod
    def of_sum(cls, ops: KernelOps, zero: Word, span: tuple[Word, Word], limb: Limb) -> "Scaled":
        """Of its magnitude. The span must take in the carries."""
        return cls._of_words(ops, *leading_bits(ops, zero, span, limb)[1:])

    @classmethod
    def _of_words(cls, ops: KernelOps, high: Word, low: Word, exponent: Word) -> "Scaled":
        rest = ops.to_float64(((high & 0x7FF) << 42) | (low >> 22))
        return cls(ops.to_float64(high >> 11) * 2.0**-52, rest * 2.0**-105, exponent - EXPONENT_OFFSET)

    @property
    def _ball(self) -> Ball:
        return Ball(self.high, self.low, self.high * 0)

    def over(self, ops: KernelOps, other: "Scaled") -> "Scaled":
        high, low, _ = error_bounds.divide(ops, self._ball, other.high)
        return Scaled(high, low - high * (other.low / other.high), self.exponent - other.exponent)

    def root(self, ops: KernelOps) -> "Scaled":
        factor = ops.to_float64((self.exponent & 1) + 1)
        high, low, _ = error_bounds.root(ops, Scaled(self.high * factor, self.low * factor, 0)._ball)
        return Scaled(high, low, ((self.exponent + 2 * EXPONENT_OFFSET) >> 1) - EXPONENT_OFFSET)

    def in_units(self, ops: KernelOps) -> tuple[Word, Word]:
        """The nearest whole number of units, about 2**55, and the unit's exponent."""
        high, low = error_bounds.two_sum(self.high, self.low)
        code = ops.bits_of(high)
        offset = 1.5 * 2.0**52
        steps = ops.bits_of(low * ops.from_bits((2 * 1023 + 55 - (code >> 52)) << 52) + offset) - (0x4338 << 48)
        return (((code & _FRACTION) | (1 << 52)) << 3) + steps, self.exponent + (code >> 52) - (1023 + 55)


def _settle(ops: KernelOps, estimate: Scaled, whole: Word, unit: Word, span: tuple[Word, Word], gap: Limb) -> Parts:
    """A stand-in that rounds as the quotient does, and errs the same way, from the limbs of what the estimate left."""

    def step(index: Word, carry: Word, seen: Word) -> list[Word]:
        total = gap(span[0] + index) + carry
        return [carry_of(total), seen | (total & LOW_HALF)]

    carry, seen = ops.count(0, span[1] - span[0], step, whole & 0, whole & 0)
    sign = carry | ops.resize(seen != 0, 64)
    never = whole != whole
    significand = ops.select(estimate.high > 0, whole + whole + sign, 0)
    return rounding.normalize_parts(ops, Parts(never, significand, unit + (EXPONENT_OFFSET + 62), never, never, 64))


def spread(
    ops: KernelOps,
    sums: Limbs,
    squares: Limbs,
    count: Word,
    correction: Real,
    rooted: bool,
    add_up: Callable[[Word, Word, Limb], Word],
) -> Parts:
    """The variance, or its root, of under 2**53 finite elements, whose count has a word for each row and exceeds the
    correction. `add_up(first, stop, term)` is each row's sum of `term(k)` over that range, and perhaps beyond it."""

    def numerator(number: Word) -> Word:
        def term(k: Word) -> Word:
            return _limb_of_product(sums.digits(k, 1)[0], sums.digits(number + UNIT_LIMB - k, 2))

        reached = number + UNIT_LIMB - sums.first * 2 < (sums.stop + 2 - sums.first) * 2
        return squares.times(count, number) - add_up(sums.first, ops.select(reached, sums.stop + 2, sums.first), term)

    first = ops.minimum(squares.first, sums.first * 2 - UNIT_LIMB)
    stop = ops.maximum(squares.stop + 5, sums.stop * 2 + (5 - UNIT_LIMB))
    length = ops.to_float64(count)
    freedom = error_bounds.two_sum(length, -correction)
    divisor = Scaled.of_float(ops, freedom[0])
    divisor = divisor._replace(low=divisor.high * (freedom[1] / freedom[0]))
    estimate = Scaled.of_sum(ops, count & 0, (first, stop), numerator).over(ops, divisor)
    estimate = estimate.over(ops, Scaled.of_float(ops, length))
    estimate = estimate.root(ops) if rooted else estimate
    whole, unit = estimate.in_units(ops)
    power = 1 + rooted

    def trial(part: Real) -> Addend:
        """The estimate of the variance, times the count and one part of the freedom."""
        factor = Addend.of(ops, part, FLOAT64, False)
        words = _product(factor.pieces[0][0], count, *[whole] * power)
        at = factor.lowest + ops.resize(unit * power, 32)
        return factor._replace(pieces=[(word, at + 64 * index) for index, word in enumerate(words)])

    high, low = map(trial, freedom)
    # The first product has under 224 bits, and the second may lie up to 1,137 bits further down.
    lowest = ops.select(ops.any(freedom[1] != 0), first - 44, first - 8)
    return _settle(
        ops, estimate, whole, unit, (lowest, stop), lambda k: numerator(k) - high.limb(ops, k) - low.limb(ops, k)
    )


def share(ops: KernelOps, x: Real, total: Limbs, size: Scaled) -> Parts:
    """The quotient of a positive element by a positive sum, whose `size` is `Scaled.of_sum`."""
    estimate = Scaled.of_float(ops, x).over(ops, size)
    whole, unit = estimate.in_units(ops)
    element = Addend.of(ops, x, FLOAT64, False)
    element = element._replace(pieces=[(element.pieces[0][0], element.lowest - ops.resize(unit, 32))])
    span = total.first - 1, total.stop + 5
    return _settle(ops, estimate, whole, unit, span, lambda k: element.limb(ops, k) - total.times(whole, k))
