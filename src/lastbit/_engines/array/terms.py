"""The terms of an exact sum, as whole arrays of words: elements, their squares, or their products."""

from typing import Any, NamedTuple

from ..._arithmetic.casts import rounding
from ..._arithmetic.casts.rounding import EXPONENT_OFFSET
from ..._arithmetic.formats import Format, Integer
from ..._arithmetic.symbolic import Value
from .reduction_ops import ReductionOps

# A term's `size` is one of these, or else the place just above its word. 0 is left for no term at all.
ZERO, INFINITE, NAN = 1, 0xFFFE, 0xFFFF


class Operand(NamedTuple):
    """An array, and which of its elements count."""

    array: Any
    format: Format | Integer
    chosen: Value | None = None

    @property
    def bits(self) -> int:
        """The length of a significand."""
        return self.format.bits if isinstance(self.format, Integer) else self.format.mantissa_bits + 1

    @property
    def span(self) -> int:
        """The most places that its elements' significands can cover together."""
        if isinstance(self.format, Integer):
            return 2 * self.bits
        return self.format._max_exponent + 1 - self.format._min_exponent + self.bits


class Terms(NamedTuple):
    """The values ±word * 2**(place - EXPONENT_OFFSET), where a word is under 2**bits."""

    negative: Value | None  # None if no term can be
    word: Value
    place: Value
    bits: int
    infinite: Value
    nan: Value
    chosen: Value | None

    @classmethod
    def of(cls, ops: ReductionOps, x: Operand, step: Value | None) -> "Terms":
        parts = rounding.decode(ops, ops.codes(x.array, step), x.format, 32, normalize=False)
        word = parts.significand >> (32 - x.bits)
        word = word if x.chosen is None else ops.select(x.chosen, word, 0)
        return cls(parts.negative, word, parts.exponent - (x.bits - 1), x.bits, parts.infinite, parts.nan, x.chosen)

    def times(self, ops: ReductionOps, other: "Terms") -> "Terms":
        bits = self.bits + other.bits
        a, b = (ops.resize(x.word, 32 if bits <= 32 else 64) for x in (self, other))
        word, place, infinite = a * b, self.place + other.place - EXPONENT_OFFSET, self.infinite | other.infinite
        if other is self:
            return Terms(None, word, place, bits, self.infinite, self.nan, self.chosen)
        assert self.negative is not None and other.negative is not None
        nan = self.nan | other.nan | (infinite & (word == 0))
        negative = ops.resize(self.negative, 32) != ops.resize(other.negative, 32)
        return Terms(negative, word, place, bits, infinite, nan, self.chosen)

    def size(self, ops: ReductionOps) -> Value:
        finite = ops.select(self.word == 0, ZERO, self.place + self.bits)
        size = ops.select(self.nan, NAN, ops.select(self.infinite, INFINITE, finite))
        return size if self.chosen is None else ops.select(self.chosen, size, 0)

    def digit(self, ops: ReductionOps, place: Value, width: int) -> Value:
        """The `width` bits from `place` up, with the term's sign, as two's-complement 64-bit words."""
        down, up, room = place - self.place, self.place - place, ops.bits(self.word)
        raised = ops.select(up < width, ops.resize(self.word, 32) << up, 0)
        digit = ops.select(down < room, ops.resize(self.word >> ops.resize(down, room), 32), raised)
        digit = ops.resize(digit & ((1 << width) - 1), 64)
        return digit if self.negative is None else ops.select(self.negative, 0 - digit, digit)
