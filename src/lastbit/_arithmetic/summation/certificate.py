"""Rounds a ball to a float format, and says whether the result is certain."""

from ..casts import rounding
from ..casts.rounding import Parts
from ..formats import FLOAT32, FLOAT64, Format, storage_bits
from ..ops import KernelOps, Mask, Real, Word
from . import error_bounds
from .error_bounds import Ball, U, round_to_odd


def certify(ops: KernelOps, ball: Ball, target: Format, exponent: Word = None) -> tuple[Word, Mask]:
    """The code nearest the ball's number times 2**exponent, and whether both ends of the ball round to it."""
    high, below, above, finite = error_bounds.ends(ops, ball)
    code = nearest_code(ops, high, below, target, exponent)

    def both_ends() -> list[Mask]:
        return [
            finite & _same(ops, code, nearest_code(ops, high, above, target, exponent), high, above - below, target)
        ]

    return code, ops.branch(ops.any(ball.radius != 0), both_ends, lambda: [finite])[0]


def certify_on_one_side(
    ops: KernelOps, ball: Ball, lost: Real, target: Format, exponent: Word = None
) -> tuple[Word, Mask]:
    """As `certify`, given the signed sum of the errors whose sizes went into the radius.

    If that is most of the radius, the number lies strictly on its side of the centre. This settles a tie that only a
    tiny term breaks. The near end is `low` rounded to odd, since a boundary is at zero or at a power of two.
    """
    high, below, above, finite = error_bounds.ends(ops, ball)
    low = error_bounds.tidy(ops, ball).low
    far = ops.select(lost > 0, above, below)
    near = ops.select(low == 0, lost * 0.25, round_to_odd(ops, low, lost))
    code, other = (nearest_code(ops, high, end, target, exponent) for end in (far, near))
    one_sided = (ops.abs(lost) > (ball.radius - ops.abs(lost)) * 4) & ((low == 0) | (ops.abs(low) > 2.0**-1000))
    return code, finite & one_sided & _same(ops, code, other, high, above - below, target)


def _same(ops: KernelOps, code: Word, other: Word, high: Real, width: Real, target: Format) -> Mask:
    """Whether all that lies between two ends rounds as they do. A format with no infinity has NaN at both extremes."""
    if target.specials not in ("fn", "fnuz"):
        return code == other
    return (code == other) & ((code != target._nan_code) | (ops.abs(high) >= width + width))


def certify_float32(ops: KernelOps, ball: Ball) -> tuple[Word, Mask]:
    """As `certify`, in a third of the time, but in doubt within a few float64 steps of a tie.

    The radius must be under one such step, so the number is within three of the rounded centre. In float32's normal
    range, a tie is a pattern of the last 29 bits.
    """
    centre = ball.high - (0 - ball.low)  # which keeps a −0
    size = ops.abs(centre)
    off_ties = (ops.bits_of(centre) + (4 - (1 << 28))) & ((1 << 29) - 1) > 8
    clear = off_ties & (size > ops.fma(ball.radius, 1 / U, 2.0**-126))
    return ops.bits_of(ops.to_float32(centre)), clear | ((ball.low == 0) & (ball.radius == 0))


def with_special_values(ops: KernelOps, code: Word, witness: Real, target: Format) -> tuple[Word, Mask]:
    """The code of `witness` where that is an infinity or NaN, and `code` elsewhere; and where it is."""
    row = rounding.format_constants(target, "nearest_even", False, 64)
    zero = code & 0
    infinity = ops.select(witness < 0, zero + row.negative_infinity, row.infinity)
    finite = ops.abs(witness) < float("inf")
    return ops.select(finite, code, ops.select(witness != witness, row.nan, infinity)), ~finite


def scaled_parts(ops: KernelOps, total: Real, error: Real, exponent: Word) -> Parts:
    """A stand-in for (total + error) * 2**exponent that rounds to nearest as it does, and errs the same way.

    `total` is the float64 nearest that sum, and is no subnormal unless the exponent is zero.
    """
    bits = ops.bits_of(total)
    parts = rounding.decode(ops, bits, FLOAT64, 64, normalize=False)
    inward = (bits ^ ops.bits_of(error)) >> 63
    significand = parts.significand + ops.select(error != 0, 1 - (inward << 1), 0)
    return parts._replace(significand=significand, exponent=parts.exponent + ops.select(total == 0, 0, exponent))


def nearest_code(ops: KernelOps, high: Real, low: Real, target: Format, exponent: Word = None) -> Word:
    """The code nearest (high + low) * 2**exponent."""
    total, error = error_bounds.two_sum(high, low)
    total = ops.select(low == 0, high, total)
    if exponent is None and target == FLOAT64:
        return ops.bits_of(total)
    if exponent is None and target == FLOAT32:
        return ops.bits_of(ops.to_float32(round_to_odd(ops, total, error)))
    parts = scaled_parts(ops, total, error, ops.bits_of(total) & 0 if exponent is None else exponent)
    code = rounding.round_parts(ops, parts, rounding.format_constants(target, "nearest_even", False, 64))
    return ops.resize(code, storage_bits(target))
