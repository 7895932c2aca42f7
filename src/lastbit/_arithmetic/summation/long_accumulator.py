"""Rounds an exact fixed-point sum, in word operations.

A sum counts in units of 2**-UNIT, in limbs of 32 bits. Each limb has a two's-complement 64-bit word to itself, so
carries can wait. Limbs come one at a time, lowest first, and only the leading 128 bits of the sum are kept.
"""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, NamedTuple

from ..casts import rounding
from ..casts.rounding import EXPONENT_OFFSET, Parts
from ..formats import Format
from ..ops import KernelOps, Mask, Word
from .statistics import UNIT, Statistic, read_flags

LOW_HALF = 0xFFFFFFFF


def carry_of(limb: Word, width: int = 32) -> Word:
    """What lies above the lowest `width` bits, with its sign."""
    return ((limb ^ (1 << 63)) >> width) - (1 << (63 - width))


class _Digits(NamedTuple):
    """A number's five digits from that of limb `top` down, and whether any under those is not zero."""

    high: Word
    low: Word
    fifth: Word
    rest: Word
    top: Word


class _Scan(NamedTuple):
    """What is known of a number after its lowest limbs."""

    carry: Word
    recent: _Digits  # from the last limb down
    leading: _Digits  # from the last digit that was not zero

    def advance(self, ops: KernelOps, number: Word, limb: Word) -> "_Scan":
        total = limb + self.carry
        old = self.recent
        recent = _Digits(
            high=(total << 32) | (old.high >> 32),
            low=(old.high << 32) | (old.low >> 32),
            fifth=old.low & LOW_HALF,
            rest=old.rest | old.fifth,
            top=(total & 0) + number,
        )
        return _Scan(carry_of(total), recent, _select(ops, total & LOW_HALF != 0, recent, self.leading))


def _select(ops: KernelOps, mask: Mask, chosen: _Digits, other: _Digits) -> _Digits:
    return _Digits(*(ops.select(mask, a, b) for a, b in zip(chosen, other, strict=True)))


def _to_words(*scans: _Scan) -> list[Word]:
    """The flat list that a loop carries."""
    return [word for scan in scans for word in (scan.carry, *scan.recent, *scan.leading)]


def _to_scans(words: Iterable[Word]) -> list[_Scan]:
    remaining = iter(words)

    def digits() -> _Digits:
        return _Digits(*islice(remaining, len(_Digits._fields)))

    return [_Scan(carry, digits(), digits()) for carry in remaining]


def leading_bits(
    ops: KernelOps, zero: Word, limbs: tuple[Any, Any], limb: Callable[[Word], Word]
) -> tuple[Mask, Word, Word, Word]:
    """A sum's sign, two words of its magnitude rounded to odd, and the exponent of their first bit, as in `Parts`."""

    def step(number: Word, *state: Word) -> list[Word]:
        # The sign is known only at the end, so follow both the sum and its negative.
        plain, negated = _to_scans(state)
        value = limb(number)
        return _to_words(plain.advance(ops, number, value), negated.advance(ops, number, 0 - value))

    no_digits = _Digits(zero, zero, zero, zero, zero)
    start = _Scan(zero, no_digits, no_digits)
    plain, negated = _to_scans(ops.count(*limbs, step, *_to_words(start, start)))
    negative = plain.carry != 0
    digits = _select(ops, negative, negated.leading, plain.leading)

    zeros = ops.leading_zeros(digits.high) & 31
    fifth = digits.fifth << zeros
    high = (digits.high << zeros) | (digits.low >> 1 >> (63 - zeros))
    low = (digits.low << zeros) | (fifth >> 32) | _sticky(ops, digits.rest | (fifth & LOW_HALF))
    return negative, high, low, digits.top * 32 - zeros + (31 - UNIT + EXPONENT_OFFSET)


def round_limbs(
    ops: KernelOps,
    statistic: Statistic,
    target: Format,
    count: Word,
    flags: Word,
    limbs: tuple[Any, Any],
    limb: Callable[[Word], Word],
) -> Word:
    """The code of each row's sum, mean or norm, as `statistics.finish` would give it for a count of at least one.

    `limb(k)` gives a limb of each row's sum, for `k` in `range(*limbs)`, and `flags` are those of a `Total`.
    """
    negative, high, low, exponent = leading_bits(ops, flags & 0, limbs, limb)
    if statistic.averaged:
        significand, exponent = _quotient(ops, high, low, exponent, count)
    elif statistic.rooted:
        significand, exponent = _root(ops, high, low, exponent)
    else:
        significand = high | _sticky(ops, low)
    minus, infinite, nan = read_flags(flags)
    negative = minus | (negative & ~infinite)
    parts = rounding.normalize_parts(ops, Parts(negative, significand, exponent, infinite, nan, 64))
    return rounding.round_parts(ops, parts, rounding.format_constants(target, "nearest_even", False, 64))


def _sticky(ops: KernelOps, x: Word) -> Word:
    return ops.resize(x != 0, 64)


def _quotient(ops: KernelOps, high: Word, low: Word, exponent: Word, count: Word) -> tuple[Word, Word]:
    """Long division of a 128-bit significand, to 61 or 62 bits rounded to odd."""
    lift = ops.leading_zeros(count) - 1
    divisor = count << lift

    def step(_: Word, quotient: Word, rest: Word, waiting: Word) -> list[Word]:
        rest = (rest << 1) | (waiting >> 63)
        fits = rest >= divisor
        return [(quotient << 1) | ops.resize(fits, 64), ops.select(fits, rest - divisor, rest), waiting << 1]

    quotient, rest, waiting = ops.count(0, 62, step, high & 0, high >> 2, (high << 62) | (low >> 2))
    return quotient | _sticky(ops, rest | waiting | (low & 3)), exponent + lift - 60


def _root(ops: KernelOps, high: Word, low: Word, exponent: Word) -> tuple[Word, Word]:
    """The square root of a 128-bit significand, a bit at a time, to 58 bits rounded to odd."""
    odd = exponent & 1 != 0
    low = ops.select(odd, low, (high << 63) | (low >> 1) | (low & 1))
    high = ops.select(odd, high, high >> 1)

    def step(_: Word, root: Word, rest: Word, high: Word, low: Word) -> list[Word]:
        rest = (rest << 2) | (high >> 62)
        trial = (root << 2) | 1
        fits = rest >= trial
        return [
            (root << 1) | ops.resize(fits, 64),
            ops.select(fits, rest - trial, rest),
            high << 2 | low >> 62,
            low << 2,
        ]

    root, rest, high, low = ops.count(0, 58, step, high & 0, high & 0, high, low)
    return (root << 6) | _sticky(ops, rest | high | low), (exponent >> 1) + EXPONENT_OFFSET // 2
