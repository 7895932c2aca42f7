"""Rounds exact sums whose limbs come one at a time, lowest first.

This does the job of `summation/long_accumulator.py`, whose state of 176 bytes for each sum suits registers but not
arrays. Here a sum keeps only the leading digits that its result depends on: 28 bytes in all for a float32 sum.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..._arithmetic.casts.rounding import EXPONENT_OFFSET
from ..._arithmetic.summation.long_accumulator import carry_of
from ..._arithmetic.symbolic import Value
from .reduction_ops import ReductionOps


class Number(NamedTuple):
    """A value as in `rounding.Parts`, in 32 bits rounded to odd."""

    negative: Value
    significand: Value
    exponent: Value


class Leading(NamedTuple):
    """How to keep the leading `length` digits, of `width` bits, of a two's-complement number.

    The state is the carry, the numbers of the lowest digit that is not zero and of the highest that is more than a
    repeat of the sign, the digits from that one down, and the latest digits.
    """

    ops: ReductionOps
    width: int
    length: int

    def start(self, zero: Value) -> list[Value]:
        return [self.ops.resize(zero, 64), zero - 1, *[zero] * (2 * self.length)]

    def add(self, number: Value, limb: Value | int, state: Sequence[Value]) -> list[Value]:
        """The state after the next limb."""
        ops, ones = self.ops, (1 << self.width) - 1
        carry, lowest, *kept = state
        total = carry + limb
        digit = ops.resize(total, 32) & ones
        latest = [digit, *kept[self.length + 1 :]]
        matters = digit != (0 - (latest[1] >> (self.width - 1))) & ones
        leading = [ops.select(matters, new, old) for new, old in zip([number, *latest], kept, strict=False)]
        lowest = ops.select((digit != 0) & (number < lowest), number, lowest)
        return [carry_of(total, self.width), lowest, *leading, *latest[:-1]]

    def value(self, state: Sequence[Value], place: Value, divisors: Sequence[Value], rooted: bool) -> Number:
        """The number, whose first digit stood at `place`, over the divisors; or the square root of that.

        The carry must have run out. A divisor has at most `64 - width` bits.
        """
        ops, width = self.ops, self.width
        lowest, highest, *digits = state[1 : 3 + self.length]
        negative = digits[0] >> (width - 1) != 0
        inexact = (lowest < highest) & (highest - lowest >= self.length)
        digits = self._magnitude([ops.resize(digit, 64) for digit in digits], negative, inexact)
        for divisor in divisors:
            rest = digits[0] & 0
            for i, digit in enumerate(digits):
                dividend = (rest << width) | digit
                digits[i] = ops.quotient(dividend, divisor)
                rest = dividend - digits[i] * divisor
            inexact = inexact | (rest != 0)
        word, shift, lost = self._first_word(digits)
        exponent = place + (highest - (self.length - 1)) * width + ops.resize(shift, 32) + 63
        significand, exponent = _root(ops, word, exponent) if rooted else (_upper_half(ops, word), exponent)
        significand = significand | ops.resize(inexact | (lost != 0), 32)
        zero = word == 0
        return Number(negative, ops.select(zero, 0, significand), ops.select(zero, EXPONENT_OFFSET // 4, exponent))

    def _magnitude(self, digits: list[Value], negative: Value, inexact: Value) -> list[Value]:
        """Rounded down, so the negative of a number with more digits under these gets no 1 added."""
        ops, ones = self.ops, (1 << self.width) - 1
        carry, magnitude = ops.resize(negative & (ops.resize(inexact, 32) == 0), 64), []
        for digit in reversed(digits):
            total = ops.select(negative, digit ^ ones, digit) + carry
            magnitude.append(total & ones)
            carry = total >> self.width
        return magnitude[::-1]

    def _first_word(self, digits: list[Value]) -> tuple[Value, Value, Value]:
        """The 64 bits from the leading 1, how far right they were shifted, and a word that is 0 if no more are set."""
        ops, width = self.ops, self.width
        word, shift, lost = digits[0], digits[0] & 0, digits[0] & 0
        for digit in digits[1 : 64 // width]:
            word = (word << width) | digit
        for digit in digits[64 // width :]:
            room = ops.select(word >> (64 - width) == 0, width, ops.leading_zeros(word))
            taken = digit >> (width - room)
            word, lost = (word << room) | taken, lost | (digit ^ (taken << (width - room)))
            shift = shift + (width - room)
        zeros = ops.leading_zeros(word) & 63
        return word << zeros, shift - zeros, lost


def _upper_half(ops: ReductionOps, word: Value) -> Value:
    return ops.resize(word >> 32, 32) | ops.resize(ops.resize(word, 32) != 0, 32)


def _root(ops: ReductionOps, word: Value, exponent: Value) -> tuple[Value, Value]:
    """Newton's method on integers. The first guess is within 9%, so three steps leave it at most 1 too large."""
    square = ops.select(exponent & 1 != 0, word >> 2, word >> 3)
    root = (square >> 36) * 21 + (3 << 28)
    for _ in range(3):
        root = (root + ops.quotient(square, root)) >> 1
    root = root - ops.resize(root * root > square, 64)
    inexact = (root * root != square) | (word & 7 != 0)
    return (ops.resize(root, 32) << 1) | ops.resize(inexact, 32), (exponent >> 1) + EXPONENT_OFFSET // 2
