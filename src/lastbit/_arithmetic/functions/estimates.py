"""What a pass knows of a result, and whether that is enough to round it."""

from typing import NamedTuple

from ..formats import BFLOAT16, FLOAT32, FLOAT64, FLOATS, Format
from ..ops import KernelOps, Mask, Real, Word
from ..summation.certificate import certify, with_special_values
from ..summation.error_bounds import Ball, ends
from .multiword import SIGN, Multiword, Number, power_of_two

FAST_FORMATS = FLOAT32, FLOATS["bfloat16"], FLOATS["float16"]
"""The formats of the pass in one word, whose inputs and results lie far inside float64's range."""

ERRORS = {1: 2.0**-47, 2: 2.0**-90}
"""For each number of words: a relative error that every function of one argument is within."""


class Estimate(NamedTuple):
    """A result is within `error` times its size, plus `slack`, of `value`; all times 2**exponent.

    It may instead be any number that rounds as the result does in every format of the pass, such as e**900 for e**1000.
    A first word that is infinite or NaN is the result.
    """

    value: Number
    error: Real
    exponent: Word = None
    slack: Real = None


def to_ball(ops: KernelOps, estimate: Estimate) -> tuple[Real, Real, Real, Word]:
    """The fields of a ball around an estimate of two words, and then its exponent."""
    (high, *low), error, exponent, slack = estimate
    zero = ops.bits_of(high) & 0
    radius = ops.abs(high) * error if slack is None else ops.fma(ops.abs(high), error, slack)
    return high, low[0] if low else ops.from_bits(zero), radius, zero if exponent is None else exponent


def round_ball(
    ops: KernelOps, target: Format, high: Real, low: Real, radius: Real, exponent: Word
) -> tuple[Word, Mask]:
    """The nearest code, and whether it is in doubt."""
    code, certain = certify(ops, Ball(high, low, radius), target, exponent)
    code, special = with_special_values(ops, code, high, target)
    return code, ~(certain | special)


def round_normal(ops: KernelOps, target: Format, estimate: Estimate) -> tuple[Word, Mask]:
    """A short cut for `round_estimate`. It holds for codes above the least normal number's and below infinity's, and
    gives no such code to a result that is outside that range, unless in doubt."""
    if target == FLOAT64:  # an addition rounds, and scaling is exact
        high, low, radius, exponent = to_ball(ops, estimate)
        centre, below, above, _ = ends(ops, Ball(high, low, radius))
        code, other = (ops.bits_of(centre + end) for end in (below, above))
        binade = (code >> 52) & 0x7FF
        normal = (binade - 1 < 0x7FE) & (binade + exponent - 1 < 0x7FE)
        return code + (exponent << 52), (code != other) | ~normal
    (value,), error, exponent, _ = estimate
    if target != FLOAT32 or not isinstance(error, float):
        return round_fast(ops, target, estimate)
    # A tie is a pattern of the last 29 bits.
    value = value if exponent is None else value * power_of_two(ops, exponent)
    margin = int(error * 2**54)
    from_tie = (ops.resize(ops.bits_of(value), 32) + (margin - (1 << 28))) & ((1 << 29) - 1)
    return ops.bits_of(ops.to_float32(value)), from_tie < 2 * margin


def round_estimate(ops: KernelOps, target: Format, estimate: Estimate) -> tuple[Word, Mask]:
    """From two words to float64, or from one to a narrower format."""
    return round_ball(ops, target, *to_ball(ops, estimate)) if target == FLOAT64 else round_fast(ops, target, estimate)


def round_fast(ops: KernelOps, target: Format, estimate: Estimate) -> tuple[Word, Mask]:
    """As `round_ball`, for an estimate of one word with no slack."""
    (value,), error, exponent, _ = estimate
    value = value if exponent is None else value * power_of_two(ops, exponent)
    return round_between(ops, target, value * (1 - error), value * (1 + error))


def round_between(ops: KernelOps, target: Format, inner: Real, outer: Real) -> tuple[Word, Mask]:
    """The code nearest a number between two ends of one sign, `inner` being nearer zero; and whether it is in doubt."""
    if target == FLOAT32:
        code = ops.bits_of(ops.to_float32(inner))
        return code, code != ops.bits_of(ops.to_float32(outer))
    if target != BFLOAT16:
        return _round_to_steps(ops, target, inner, outer)
    # Each tie of bfloat16 is a float32. So if both ends' float32s lie between the same two ties, so do the ends.
    near, far = (ops.bits_of(ops.to_float32(end)) for end in (inner, outer))
    code = (near + 0x7FFF) >> 16
    clear = (code == (far + 0x8000) >> 16) & (near <= far) & (near << 1 <= 0x7F800000 << 1)
    found = ops.branch(
        ops.any(~clear), lambda: _round_to_steps(ops, target, inner, outer), lambda: (ops.resize(code, 16), ~clear)
    )
    return found[0], found[1]


def _round_to_steps(ops: KernelOps, target: Format, inner: Real, outer: Real) -> tuple[Word, Mask]:
    """Adding a power of two whose last bit is one step of the inner end's binade rounds both ends to whole steps."""
    dropped, lowest = 52 - target.mantissa_bits, (target._min_exponent + 1023) << 52
    overflow = 2.0 ** (target._max_exponent + 1)
    near, far = (ops.select(size < overflow, size, overflow) for size in map(ops.abs, (inner, outer)))
    binade = ops.maximum(ops.bits_of(near) & (0x7FF << 52), lowest)
    rounder = binade + (dropped << 52)
    steps, far_steps = (ops.bits_of(end + ops.from_bits(rounder)) for end in (near, far))
    code = (steps + ((binade - lowest) >> dropped)) | ((ops.bits_of(inner) & SIGN) >> (64 - target.bits))
    return ops.resize(ops.select(inner != inner, target._nan_code, code), target.bits), steps != far_steps


def estimate(wide: Multiword, value: Number, exponent: Word = None) -> Estimate:
    return Estimate(value, ERRORS[wide.words], exponent)
