"""Cuts terms into the limbs of an exact sum, in word operations."""

from typing import Any, NamedTuple

from ..casts import rounding
from ..casts.rounding import EXPONENT_OFFSET
from ..formats import FLOAT64, Format
from ..ops import KernelOps, Mask, Real, Word
from .statistics import UNIT

# A float64's significand is cut here, so that the products of its parts fit in a word.
_HALF = 27


def limb_range(source: Format, squared: bool) -> range:
    """The limbs that a sum of up to 2**63 terms can touch, and one more for its sign."""
    power = 1 + squared
    lowest = UNIT + power * (source._min_exponent - 2 * source.mantissa_bits)
    return range(lowest // 32, (UNIT + power * (source._max_exponent + 1) + 63) // 32 + 2)


def _halves(significand: Word) -> tuple[Word, Word]:
    return significand >> _HALF, significand & ((1 << _HALF) - 1)


class Addend(NamedTuple):
    """A finite term: a sign, and words that stand at positions, which are 32-bit words."""

    negative: Mask
    pieces: list[tuple[Word, Word]]
    lowest: Word  # the position of its last bit
    bits: int

    @classmethod
    def of(cls, ops: KernelOps, x: Real, source: Format, squared: bool) -> "Addend":
        """An element, given as a float64, or its square."""
        parts = rounding.decode(ops, ops.bits_of(x), FLOAT64, 64, normalize=False)
        bits = source.mantissa_bits + 1
        word = parts.significand >> (64 - bits)
        place = ops.resize(parts.exponent, 32) - (EXPONENT_OFFSET + bits - 1)
        if not squared:
            return cls(parts.negative, [(word, place + UNIT)], place + UNIT, bits)
        at = place + place + UNIT
        high, low = _halves(word)
        if bits <= 32:
            pieces = [(word * word, at)]
        else:  # the middle piece counts twice, so it stands one place higher
            pieces = [(low * low, at), (low * high, at + _HALF + 1), (high * high, at + 2 * _HALF)]
        return cls(word != word, pieces, at, 2 * bits)

    @classmethod
    def of_product(cls, ops: KernelOps, x: Real, y: Real, source: Format) -> "Addend":
        """The product of two elements."""
        first = cls.of(ops, x, source, False)
        second = cls.of(ops, y, source, False)
        a = first.pieces[0][0]
        b = second.pieces[0][0]
        at = first.lowest + second.lowest - UNIT
        pieces = [(a * b, at)]
        if first.bits > 32:
            a_high, a_low = _halves(a)
            b_high, b_low = _halves(b)
            middle = a_low * b_high + a_high * b_low
            pieces = [(a_low * b_low, at), (middle, at + _HALF), (a_high * b_high, at + 2 * _HALF)]
        return cls(first.negative ^ second.negative, pieces, at, 2 * first.bits)

    def limb(self, ops: KernelOps, number: Word) -> Word:
        """What it adds to one limb."""
        total: Any = 0
        for word, position in self.pieces:
            down = ops.resize(number, 32) * 32 - position
            raised = ops.select(0 - down < 32, ops.resize(word, 32) << (0 - down), 0)
            digit = ops.select(down < 64, ops.resize(word >> ops.resize(down, 64), 32), raised)
            total = ops.resize(digit, 64) + total
        return ops.select(self.negative, 0 - total, total)
