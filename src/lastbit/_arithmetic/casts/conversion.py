"""One element-wise conversion, a cast or a quantization, described as data and written as one rule."""

from fractions import Fraction
from functools import cache
from typing import NamedTuple

from ..formats import BFLOAT16, FLOAT32, Format, Integer, storage_bits
from ..ops import Mask, Word, WordOps
from . import rounding
from .random import DIGIT_BITS, Stream
from .rounding import FormatConstants, Parts, Place


class CastSpec(NamedTuple):
    """What to do to each element."""

    source: Format | Integer
    target: Format | Integer
    mode: str = "nearest_even"  # a key of rounding.MODES, or "stochastic"
    saturate: bool = False
    alg: str | None = None  # the generator; None if the mode needs none or the caller supplies the noise
    random_bits: int | None = None
    back: bool = False  # store the result in the source's format


class KernelVariant(NamedTuple):
    """The part of a conversion that shapes its code. The rest is in its `FormatConstants`."""

    source: Format | Integer
    width: int
    stored_bits: int
    normalize: bool
    alg: str | None
    random_bits: int | None
    one_digit: bool
    carry: bool  # take the float32 to bfloat16 short cut
    back_from: Format | Integer | None


@cache
def prepare(spec: CastSpec) -> tuple[KernelVariant, FormatConstants]:
    """Split a conversion into code and data."""
    source, target = spec.source, spec.target
    width = max(32, storage_bits(source), storage_bits(target))
    exact_noise = spec.alg is not None and spec.random_bits is None
    variant = KernelVariant(
        source,
        width,
        stored_bits=storage_bits(source if spec.back else target),
        normalize=rounding.needs_normalizing(source, target),
        alg=spec.alg,
        random_bits=spec.random_bits,
        one_digit=exact_noise and _fraction_bits(source, target) <= DIGIT_BITS,
        carry=exact_noise and (source, target) == (FLOAT32, BFLOAT16) and not (spec.saturate or spec.back),
        back_from=target if spec.back else None,
    )
    limit = None
    if spec.back and isinstance(source, Format) and isinstance(target, Format):
        limit = _largest_shared_code(source, target)
    mode = "nearest_even" if spec.mode == "stochastic" else spec.mode
    return variant, rounding.format_constants(target, mode, spec.saturate, width, limit)


def _fraction_bits(source: Format | Integer, target: Format | Integer) -> int:
    """An upper bound on the length of f."""
    if isinstance(source, Integer):
        return source.bits if isinstance(target, Integer) or target._min_exponent <= 0 else 1 << 16
    if isinstance(target, Integer):
        return source.mantissa_bits - source._min_exponent
    dropped = source.mantissa_bits - (target.mantissa_bits if target.subnormals else 0)
    return dropped + max(0, target._min_exponent - source._min_exponent)


def _largest_shared_code(source: Format, target: Format) -> int:
    """The target's code for the largest value that both formats hold."""

    def code_below(format: Format, value: Fraction) -> int:
        code = 0
        for bit in reversed(range(format.bits - format.signed)):
            trial = code | 1 << bit
            if trial <= format._max_code and format._value(trial) <= value:
                code = trial
        return code

    largest = source._value(code_below(source, target._value(target._max_code)))
    return code_below(target, largest)


def convert(
    ops: WordOps,
    variant: KernelVariant,
    target: FormatConstants,
    code: Word,
    stream: Stream | None = None,
    noise: Word = None,
) -> Word:
    """Convert codes, which come and go in words of `variant.width` bits.

    `noise` is the caller's own if there is no stream. With a stream it is optional: the first digits, from an engine
    that draws them faster in bulk.
    """
    if stream is not None and noise is None:
        noise = stream.digit(ops, 0)
    if variant.carry:
        return rounding.stochastic_bfloat16(ops, code, noise)

    parts = rounding.decode(ops, code, variant.source, variant.width, variant.normalize)
    where = rounding.place(ops, parts, target)
    up = takes_upper(ops, parts, where, target, stream, noise, variant.random_bits, variant.one_digit)
    result = rounding.encode(ops, parts, where, up, target)
    if variant.back_from is None:
        return result
    exactly = rounding.format_constants(variant.source, "toward_zero", False, variant.width)
    return rounding.round_parts(ops, rounding.decode(ops, result, variant.back_from, variant.width), exactly)


def takes_upper(
    ops: WordOps,
    parts: Parts,
    where: Place,
    target: FormatConstants,
    stream: Stream | None,
    noise: Word,
    random_bits: int | None,
    one_digit: bool = False,
) -> Mask:
    """Whether the magnitude rounds up, in any mode. With a stream, `noise` is its first digits."""
    if random_bits is not None:
        if stream is not None:
            leading = noise << DIGIT_BITS
            if random_bits > DIGIT_BITS:
                leading = leading | stream.digit(ops, 1)
            noise = (leading ^ 0xFFFFFFFF) >> (32 - random_bits)
        return rounding.rounds_up_few_bits(ops, parts, where, noise, random_bits)
    if stream is None:
        return rounding.rounds_up(ops, parts, where, target)
    return rounding.rounds_up_stochastic(
        ops, parts, where, noise, None if one_digit else lambda k: stream.digit(ops, k)
    )
