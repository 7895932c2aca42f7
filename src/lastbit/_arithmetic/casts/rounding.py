"""Rounding from any format to any other, in integer operations.

`decode` takes codes apart. `place` finds each value's lower neighbour on the target's grid, and the fraction of a
step that is left. One of the `rounds_up*` functions decides, and `encode` writes the code. The target and the rounding
mode are a row of integers, which may be constants or run-time values, so one compiled kernel can serve them all.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from ..formats import Format, Integer
from ..ops import Mask, Word, WordOps
from .random import DIGIT_BITS

# Added to every exponent, so that exponents fit in unsigned words.
EXPONENT_OFFSET = 1 << 13

Rounding = Literal["nearest_even", "nearest_away", "toward_zero", "up", "down", "to_odd"]

# The magnitude rounds up when the fraction exceeds a threshold, which depends on the sign and on whether the lower
# neighbour is even or odd. Each row: positive even, positive odd, negative even, negative odd.
MODES = {
    "nearest_even": ("half", "under half", "half", "under half"),
    "nearest_away": ("under half",) * 4,
    "toward_zero": ("never",) * 4,
    "up": ("zero", "zero", "never", "never"),
    "down": ("never", "never", "zero", "zero"),
    "to_odd": ("zero", "never", "zero", "never"),
}


class Parts(NamedTuple):
    """The value `significand * 2**(exponent - EXPONENT_OFFSET - (width - 1))`, with its sign and class."""

    negative: Mask
    significand: Word
    exponent: Word
    infinite: Mask
    nan: Mask
    width: int
    tail: Word = None  # the significand's next word, which only the stochastic rules read


class FormatConstants(NamedTuple):
    """A format and a rounding mode. Pairs hold the entry for positive values, then the one for negative values."""

    mantissa_bits: Any
    min_exponent: Any
    max_exponent: Any
    gap_bits: Any  # without subnormals, one step from zero skips 2**gap_bits codes
    first_code: Any  # without a zero, codes start this much further up the grid
    limit: Any  # the largest magnitude's code
    negative_limit: Any
    overflow: Any
    negative_overflow: Any
    infinity: Any
    negative_infinity: Any
    nan: Any
    sign_flip: Any  # a negative code is (magnitude ^ sign_flip) + sign_carry
    sign_carry: Any
    negative_zero: Any
    even: Any  # thresholds
    odd: Any
    negative_even: Any
    negative_odd: Any


class Place(NamedTuple):
    """A value between two codes. The low `shift` bits of its significand are the fraction of a step."""

    lower: Word
    step_bits: Word
    shift: Word


def format_constants(
    format: Format | Integer, mode: str, saturate: bool, width: int, limit: int | None = None
) -> FormatConstants:
    """The row for a format and mode, in words of `width` bits. `limit` lowers a float format's largest code."""
    half = 1 << (width - 1)
    levels = {"zero": 0, "under half": half - 1, "half": half, "never": 2 * half - 1}
    names = MODES[mode]
    thresholds = [levels[name] for name in names]
    if isinstance(format, Integer):
        # An integer format is a float format in which every value is subnormal.
        top, mask = format.bits - 1, (1 << format.bits) - 1
        ends = (format.max, format.min & mask)
        grid = (top, top + EXPONENT_OFFSET, top + EXPONENT_OFFSET, 0, 0)
        return FormatConstants._make((*grid, format.max, -format.min, *ends, *ends, 0, mask, 1, 0, *thresholds))

    limit = format._max_code if limit is None else limit
    sign = format.signed << (format.bits - 1)
    nan = format._nan_code
    largest = [limit, sign | limit if format.signed else 0]
    if saturate or format.specials == "none":
        infinity = largest
    elif format.specials == "ieee":
        infinity = [format._max_code + 1, sign | format._max_code + 1 if format.signed else nan]
    else:
        infinity = [nan, nan]
    overflow = [
        largest[0] if "never" in names[:2] else infinity[0],
        largest[1] if "never" in names[2:] and format.signed else infinity[1],
    ]
    negative_zero = infinity[1] if not (format.zero or format.signed) else 0 if format.specials == "fnuz" else sign
    grid = (
        format.mantissa_bits,
        format._min_exponent + EXPONENT_OFFSET,
        max(format._max_exponent, format._min_exponent) + EXPONENT_OFFSET,
        0 if format.subnormals else format.mantissa_bits,
        0 if format.zero else 1 << format.mantissa_bits,
    )
    limits = (limit, limit if format.signed else 0)
    return FormatConstants._make((*grid, *limits, *overflow, *infinity, nan, sign, 0, negative_zero, *thresholds))


def needs_normalizing(source: Format | Integer, target: Format | Integer) -> bool:
    """Whether the position of the leading bit matters for values that the source stores without a hidden bit."""
    if isinstance(source, Integer):
        return True
    if isinstance(target, Integer):
        return target.bits - 1 < source._min_exponent
    return target._min_exponent < source._min_exponent + (not target.subnormals)


def decode(ops: WordOps, code: Word, source: Format | Integer, width: int, normalize: bool = True) -> Parts:
    """Take apart codes held in the low bits of words of `width` bits."""
    never = code != code
    code = code & ((1 << source.bits) - 1)
    negative = code >= 1 << (source.bits - 1) if source.signed else never
    if isinstance(source, Integer):
        magnitude = ops.select(negative, (0 - code) & ((1 << source.bits) - 1), code)
        parts = Parts(negative, magnitude, EXPONENT_OFFSET + width - 1, never, never, width)
        return normalize_parts(ops, parts)

    magnitude = code & ((1 << (source.bits - source.signed)) - 1)
    field = magnitude >> source.mantissa_bits
    if source.zero:
        field = ops.maximum(field, 1)
    significand = magnitude - ((field - 1) << source.mantissa_bits)
    infinite = magnitude == source._max_code + 1 if source.specials == "ieee" else never
    if source.specials == "fnuz":
        nan = code == source._nan_code
    else:
        nan = magnitude > source._max_code + (source.specials == "ieee")
    significand = significand << (width - 1 - source.mantissa_bits)
    parts = Parts(negative, significand, field + (EXPONENT_OFFSET - source.bias), infinite, nan, width)
    return normalize_parts(ops, parts) if normalize else parts


def normalize_parts(ops: WordOps, parts: Parts) -> Parts:
    """The same value with its leading bit at the top of the word. Zero gets an exponent below every format's."""
    zero = parts.significand == 0
    zeros = ops.select(zero, 0, ops.leading_zeros(parts.significand))
    exponent = ops.select(zero, EXPONENT_OFFSET // 4, parts.exponent - zeros)
    return parts._replace(significand=parts.significand << zeros, exponent=exponent)


def place(ops: WordOps, parts: Parts, target: FormatConstants) -> Place:
    """Locate each magnitude on the target's grid."""
    binade = ops.maximum(parts.exponent, target.min_exponent)
    below = binade - parts.exponent
    step_bits = ops.select(below != 0, target.gap_bits, below)
    shift = below + step_bits + (parts.width - 1 - target.mantissa_bits)
    kept = _shift_right(ops, parts.significand, shift, parts.width)
    return Place(((binade - target.min_exponent) << target.mantissa_bits) + kept, step_bits, shift)


def rounds_up(ops: WordOps, parts: Parts, where: Place, target: FormatConstants) -> Mask:
    """Whether a deterministic mode takes the neighbour of larger magnitude."""
    odd = ((where.lower ^ target.first_code) & 1) != 0
    threshold = ops.select(
        odd,
        _by_sign(ops, parts, target.odd, target.negative_odd),
        _by_sign(ops, parts, target.even, target.negative_even),
    )
    return _sticky_fraction(ops, parts, where.shift) > threshold


def rounds_up_stochastic(
    ops: WordOps, parts: Parts, where: Place, first: Word, digit: Callable[[Word], Word] | None
) -> Mask:
    """Whether `U < f`, comparing a digit at a time.

    `first` is U's first digit, and `digit(k)` gives the later ones. It is None if f never has more than one.
    """

    def compare(k: Word, drawn: Word) -> tuple[Mask, Mask]:
        used = k * DIGIT_BITS
        wanted = _fraction(ops, parts, where.shift - used) >> (parts.width - DIGIT_BITS)
        drawn, length = ops.resize(drawn, parts.width), where.shift if parts.tail is None else where.shift + parts.width
        return (drawn == wanted) & (length > used + DIGIT_BITS), drawn < wanted

    tied, up = compare(0, first)
    if digit is None:
        return up

    def draw_again(k: Word, tied: Mask, up: Mask) -> tuple[Mask, Mask]:
        tied_again, less = compare(ops.resize(k, parts.width), digit(k))
        return tied & tied_again, up | (tied & less)

    return ops.repeat(draw_again, 1, tied, up)[1]


def rounds_up_few_bits(ops: WordOps, parts: Parts, where: Place, noise: Word, bits: int) -> Mask:
    """Whether adding `bits` bits of noise carries, once f has been rounded to that many bits.

    Rounding f first, to nearest even, is what keeps the mean error zero (Fitzgibbon and Felix, arXiv 2504.20634).
    """
    leading = _fraction(ops, parts, where.shift) >> (parts.width - bits)
    raised = _sticky_fraction(ops, parts, where.shift - bits) > (1 << (parts.width - 1)) - (leading & 1)
    room = ((1 << bits) - 1) - ops.resize(noise, parts.width)
    return (leading > room) | ((leading == room) & raised)


def encode(ops: WordOps, parts: Parts, where: Place, up: Mask, target: FormatConstants) -> Word:
    """The code of the chosen neighbour, with overflow and special values settled."""
    magnitude = where.lower + (ops.resize(up, parts.width) << where.step_bits)
    magnitude = ops.maximum(magnitude, target.first_code) - target.first_code
    negated = ops.select(magnitude == 0, target.negative_zero, (magnitude ^ target.sign_flip) + target.sign_carry)
    code = ops.select(parts.negative, negated, magnitude)
    limit = _by_sign(ops, parts, target.limit, target.negative_limit)
    overflows = (parts.exponent > target.max_exponent) | (magnitude > limit)
    code = ops.select(overflows, _by_sign(ops, parts, target.overflow, target.negative_overflow), code)
    code = ops.select(parts.infinite, _by_sign(ops, parts, target.infinity, target.negative_infinity), code)
    return ops.select(parts.nan, target.nan, code)


def round_parts(ops: WordOps, parts: Parts, target: FormatConstants) -> Word:
    """The code that the target's deterministic mode gives."""
    where = place(ops, parts, target)
    return encode(ops, parts, where, rounds_up(ops, parts, where, target), target)


def stochastic_bfloat16(ops: WordOps, code: Word, first: Word) -> Word:
    """The stochastic rule from float32 to bfloat16, where f is the low half of the code and `U < f` is a carry."""
    return ops.select((code & 0x7FFFFFFF) > 0x7F800000, 0x7FC0, (code + (first ^ 0xFFFF)) >> 16)


def _by_sign(ops: WordOps, parts: Parts, positive: Word, negative: Word) -> Word:
    return ops.select(parts.negative, negative, (parts.significand & 0) + positive)


def _shift_right(ops: WordOps, x: Word, count: Word, width: int) -> Word:
    return ops.select(count < width, x >> count, 0)


def _tail(parts: Parts) -> Parts:
    return parts._replace(significand=parts.tail, tail=None)


def _fraction(ops: WordOps, parts: Parts, shift: Word) -> Word:
    """The first word of the fractional part of `significand / 2**shift`."""
    if parts.tail is not None:
        return _fraction(ops, parts._replace(tail=None), shift) | _fraction(ops, _tail(parts), shift + parts.width)
    lift = parts.width - shift
    lowered = _shift_right(ops, parts.significand, shift - parts.width, parts.width)
    return ops.select(lift < parts.width, parts.significand << lift, lowered)


def _sticky_fraction(ops: WordOps, parts: Parts, shift: Word) -> Word:
    """A word that compares with 0 and with one half as that fractional part does; given a tail, only with one half."""
    if parts.tail is not None:
        return _fraction(ops, parts, shift) | ops.resize(_fraction(ops, _tail(parts), shift) != 0, parts.width)
    lift = parts.width - shift
    tiny = ops.resize((shift > parts.width) & (parts.significand != 0), parts.width)
    return ops.select(lift < parts.width, parts.significand << lift, tiny)
