"""Cuts terms into the limbs of an exact sum, in word operations."""

from typing import Any, NamedTuple

from ..casts import rounding
from ..casts.rounding import EXPONENT_OFFSET
from ..formats import FLOAT64, Format
from ..ops import KernelOps, Mask, Real, Word
from .statistics import UNIT


def limb_range(source: Format, squared: bool) -> range:
    """The limbs that a sum of up to 2**63 terms can touch, and one more for its sign."""
    power = 1 + squared
    lowest = UNIT + power * (source._min_exponent - 2 * source.mantissa_bits)
    return range(lowest // 32, (UNIT + power * (source._max_exponent + 1) + 63) // 32 + 2)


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
        high, low = word >> 27, word & ((1 << 27) - 1)
        pieces = [(word * word, at)] if bits <= 32 else [(low * low, at), (low * high, at + 28), (high * high, at + 54)]
        return cls(word != word, pieces, at, 2 * bits)

    @classmethod
    def of_product(cls, ops: KernelOps, x: Real, y: Real, source: Format) -> "Addend":
        """The product of two elements."""
        first, second = cls.of(ops, x, source, False), cls.of(ops, y, source, False)
        a, b, at = first.pieces[0][0], second.pieces[0][0], first.lowest + second.lowest - UNIT
        pieces = [(a * b, at)]
        if first.bits > 32:
            (a_high, a_low), (b_high, b_low) = ((word >> 27, word & ((1 << 27) - 1)) for word in (a, b))
            pieces = [(a_low * b_low, at), (a_low * b_high + a_high * b_low, at + 27), (a_high * b_high, at + 54)]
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
