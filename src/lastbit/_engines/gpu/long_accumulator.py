"""Exact sums in words, for rows that the fast pass leaves in doubt: what `statistics.finish` does with integers.

A sum counts in units of 2**-UNIT, in limbs of 32 bits. Each limb has a two's-complement 64-bit word to itself, so
carries can wait. Limbs come one at a time, lowest first, and only the leading 128 bits of the sum are kept.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..._arithmetic.casts import rounding
from ..._arithmetic.casts.rounding import EXPONENT_OFFSET, Parts
from ..._arithmetic.formats import FLOAT64, Format
from ..._arithmetic.summation.statistics import UNIT, Statistic
from ..._arithmetic.symbolic import Value
from .triton_ops import U64, TritonOps

LOW_HALF = 0xFFFFFFFF


def limb_range(source: Format, squared: bool) -> range:
    """The limbs that a sum of up to 2**63 terms can touch, and one more for its sign."""
    power = 1 + squared
    lowest = UNIT + power * (source._min_exponent - 2 * source.mantissa_bits)
    return range(lowest // 32, (UNIT + power * (source._max_exponent + 1) + 63) // 32 + 2)


class Addend(NamedTuple):
    """A finite term: a sign, and words that stand at positions, which are 32-bit words."""

    negative: Value
    pieces: list[tuple[Value, Value]]
    lowest: Value  # the position of its last bit
    bits: int

    @classmethod
    def of(cls, ops: TritonOps, x: Value, source: Format, squared: bool) -> "Addend":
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

    def limb(self, ops: TritonOps, number: Value) -> Value:
        """What it adds to one limb."""
        total: Any = 0
        for word, position in self.pieces:
            down = ops.resize(number, 32) * 32 - position
            raised = ops.select(0 - down < 32, ops.resize(word, 32) << (0 - down), 0)
            digit = ops.select(down < 64, ops.resize(word >> ops.resize(down, 64), 32), raised)
            total = ops.resize(digit, 64) + total
        return ops.select(self.negative, 0 - total, total)


def carry_of(limb: Value) -> Value:
    """The upper half, with its sign."""
    return ((limb ^ (1 << 63)) >> 32) - (1 << 31)


class _Digits(NamedTuple):
    """A number's five digits from that of limb `top` down, and whether any under those is not zero."""

    high: Value
    low: Value
    fifth: Value
    rest: Value
    top: Value


def rounded(
    ops: TritonOps,
    statistic: Statistic,
    target: Format,
    count: Value,
    rows: int,
    limbs: tuple[Any, Any],
    limb: Callable[[Value], Value],
) -> Value:
    """The code of each row's statistic. `limb(k)` gives a limb of each row's sum, for `k` in `range(*limbs)`."""

    def advance(number: Value, value: Value, carry: Value, *fields: Value) -> list[Value]:
        recent, leading = _Digits(*fields[:5]), fields[5:]
        total = value + carry
        high, low = (total << 32) | (recent.high >> 32), (recent.high << 32) | (recent.low >> 32)
        recent = _Digits(high, low, recent.low & LOW_HALF, recent.rest | recent.fifth, number)
        found = total & LOW_HALF != 0
        return [carry_of(total), *recent, *(ops.select(found, *pair) for pair in zip(recent, leading, strict=True))]

    def step(number: Value, *state: Value) -> list[Value]:
        # The sign is known only at the end, so follow both the sum and its negative.
        value = limb(number)
        return advance(number, value, *state[:11]) + advance(number, 0 - value, *state[11:])

    state = ops.loop(*limbs, step, *[ops.constant(0, U64, (rows, 1))] * 22)
    negative = state[0] != 0
    digits = _Digits(*(ops.select(negative, *pair) for pair in zip(state[17:], state[6:11], strict=True)))

    zeros = ops.leading_zeros(digits.high) & 31
    fifth = digits.fifth << zeros
    high = (digits.high << zeros) | (digits.low >> 1 >> (63 - zeros))
    low = (digits.low << zeros) | (fifth >> 32) | _sticky(ops, digits.rest | (fifth & LOW_HALF))
    exponent = digits.top * 32 - zeros + (31 - UNIT + EXPONENT_OFFSET)
    if statistic.averaged:
        significand, exponent = _quotient(ops, high, low, exponent, count)
    elif statistic.rooted:
        significand, exponent = _root(ops, high, low, exponent)
    else:
        significand = high | _sticky(ops, low)
    never = negative != negative
    parts = rounding.normalized(ops, Parts(negative, significand, exponent, never, never, 64))
    return rounding.round_parts(ops, parts, rounding.format_constants(target, "nearest_even", False, 64))


def _sticky(ops: TritonOps, x: Value) -> Value:
    return ops.resize(x != 0, 64)


def _quotient(ops: TritonOps, high: Value, low: Value, exponent: Value, count: Value) -> tuple[Value, Value]:
    """Long division of a 128-bit significand, to 61 or 62 bits rounded to odd."""
    lift = ops.leading_zeros(count) - 1
    divisor = count << lift

    def step(_: Value, quotient: Value, rest: Value, waiting: Value) -> list[Value]:
        rest = (rest << 1) | (waiting >> 63)
        fits = rest >= divisor
        return [(quotient << 1) | ops.resize(fits, 64), ops.select(fits, rest - divisor, rest), waiting << 1]

    quotient, rest, waiting = ops.loop(0, 62, step, high & 0, high >> 2, (high << 62) | (low >> 2))
    return quotient | _sticky(ops, rest | waiting | (low & 3)), exponent + lift - 60


def _root(ops: TritonOps, high: Value, low: Value, exponent: Value) -> tuple[Value, Value]:
    """The square root of a 128-bit significand, a bit at a time, to 58 bits rounded to odd."""
    odd = exponent & 1 != 0
    high, low = ops.select(odd, high, high >> 1), ops.select(odd, low, (high << 63) | (low >> 1) | (low & 1))

    def step(_: Value, root: Value, rest: Value, high: Value, low: Value) -> list[Value]:
        rest, trial = (rest << 2) | (high >> 62), (root << 2) | 1
        fits = rest >= trial
        return [
            (root << 1) | ops.resize(fits, 64),
            ops.select(fits, rest - trial, rest),
            high << 2 | low >> 62,
            low << 2,
        ]

    root, rest, high, low = ops.loop(0, 58, step, high & 0, high & 0, high, low)
    return (root << 6) | _sticky(ops, rest | high | low), (exponent >> 1) + EXPONENT_OFFSET // 2
