"""Products and quotients of normalized `Parts`, for scales that are no powers of two."""

from collections.abc import Callable
from typing import NamedTuple

from ..ops import KernelOps, Mask, Word, WordOps
from .random import DIGIT_BITS
from .rounding import EXPONENT_OFFSET, Parts, Place

FLOAT64_BITS = 53


class Ratio(NamedTuple):
    """A quotient not yet worked out. Its significand is `remainder / divisor`, from a half to under 1, or else 0.

    `parts` has all the rest. Both words leave their top bit free, so that the remainder can be doubled.
    """

    remainder: Word
    divisor: Word
    parts: Parts


def multiply(ops: WordOps, short: Parts, bits: int, other: Parts) -> Parts:
    """The exact product, with the sign and class of `short`. That has `bits` bits, and `other` as many to spare."""
    product = (short.significand >> (short.width - bits)) * (other.significand >> bits)
    carried = product >> (short.width - 1)
    exponent = short.exponent + other.exponent + carried - EXPONENT_OFFSET
    return short._replace(significand=ops.select(carried == 0, product << 1, product), exponent=exponent)


def ratio(ops: WordOps, x: Parts, by: Parts) -> Ratio:
    """`x / by`, with the sign and class of `x`. Each has two bits to spare."""
    remainder, divisor = x.significand >> 2, by.significand >> 2
    less = remainder < divisor
    exponent = x.exponent + EXPONENT_OFFSET - by.exponent - ops.resize(less, x.width)
    return Ratio(ops.select(less, remainder << 1, remainder), divisor << 1, x._replace(exponent=exponent))


def _long_division(
    ops: WordOps, remainder: Word, divisor: Word, bits: int, begun: Callable[[int], Mask] | None = None
) -> tuple[Word, Word]:
    """The next bits of `remainder / divisor`, and the remainder after them. Bit `i` is a leading 0 until `begun(i)`."""
    quotient = remainder & 0
    for i in range(bits):
        remainder = remainder << 1 if begun is None else ops.select(begun(i), remainder << 1, remainder)
        fits = remainder >= divisor
        quotient = ops.select(fits, (quotient << 1) | 1, quotient << 1)
        remainder = ops.select(fits, remainder - divisor, remainder)
    return quotient, remainder


def quotient_to_odd(ops: WordOps, of: Ratio, bits: int) -> Parts:
    """The quotient's first bits, and then a 1 if any more follow. Rounding that to fewer bits is exact."""
    width = of.parts.width
    count = min(bits, width)
    leading, remainder = _long_division(ops, of.remainder, of.divisor, count)
    if bits < width:
        return of.parts._replace(significand=(leading << (width - bits)) | ops.resize(remainder != 0, width))
    rest = quotient_to_odd(ops, of._replace(remainder=remainder), bits - width)
    return of.parts._replace(significand=leading, tail=rest.significand)


def float64_quotient(ops: WordOps, of: Ratio) -> Parts:
    """The quotient as float64 rounds it. It is never a tie, and with words of 32 bits no carry leaves the tail:
    a run of ones in a quotient is shorter than its divisor."""
    parts = quotient_to_odd(ops, of, FLOAT64_BITS + 1)
    step = 1 << (64 - FLOAT64_BITS)
    if parts.tail is None:
        return parts._replace(significand=(parts.significand + step // 2) & -step)
    return parts._replace(tail=(parts.tail + step // 2) & -step)


def float64_quotient_in_floats(ops: KernelOps, of: Ratio) -> Parts:
    """The short cut for `float64_quotient`. From 1 to 2, the last bit of a float's exponent is 1, and for 0 it is 0."""
    bits = ops.bits_of(ops.to_float64(of.remainder) / ops.to_float64(of.divisor >> 1)) << (64 - FLOAT64_BITS)
    if of.parts.width == 64:
        return of.parts._replace(significand=bits)
    return of.parts._replace(significand=ops.resize(bits >> 32, 32), tail=ops.resize(bits, 32))


def rounds_up_exactly(
    ops: WordOps, of: Ratio, parts: Parts, where: Place, first: Word, digit: Callable[[Word], Word]
) -> Mask:
    """Whether `U < f` for the true quotient, whose digits need never end. `parts` has it as far as f's first digit."""
    width = parts.width
    dropped = where.shift - DIGIT_BITS
    reached = dropped < width
    leading = ops.select(reached, parts.significand >> dropped, 0)
    remainder = ops.select(reached, (of.remainder << (width - dropped)) - leading * of.divisor, of.remainder)

    def compare(drawn: Word, wanted: Word, remainder: Word) -> tuple[Mask, Mask]:
        drawn = ops.resize(drawn, width)
        return (drawn == wanted) & (remainder != 0), drawn < wanted

    def draw_again(k: Word, tied: Mask, up: Mask, remainder: Word) -> tuple[Mask, Mask, Word]:
        passed = ops.resize(k, width) * DIGIT_BITS + width
        wanted, remainder = _long_division(ops, remainder, of.divisor, DIGIT_BITS, lambda i: where.shift <= passed + i)
        tied_again, less = compare(digit(k), wanted, remainder)
        return tied & tied_again, up | (tied & less), remainder

    return ops.repeat(draw_again, 1, *compare(first, leading & 0xFFFF, remainder), remainder)[1]
