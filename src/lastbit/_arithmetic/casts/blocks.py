"""Block formats: the scale of a tensor, the scale of each of its blocks, and the rounding of each element.

Codes come and go in words of the spec's `width`. A scale is held as the code that its own format gives it.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..formats import FLOAT32, FLOATS, FORMATS, Block, Format, Integer
from ..ops import Mask, Word, WordOps
from . import division, rounding
from .conversion import takes_upper
from .random import DIGIT_BITS, Stream
from .rounding import EXPONENT_OFFSET, FormatConstants, Parts


class BlockSpec(NamedTuple):
    """All that shapes the code of a quantization. The deterministic modes differ only in `element_constants`."""

    source: Format
    format: Block
    up: bool = False  # round scales up, so that no element is clipped
    saturate: bool = True  # clamp a scale or a product that overflows
    alg: str | None = None
    random_bits: int | None = None
    parts: bool = False  # give the elements in float32, not their products with the scales in the source's format

    @property
    def width(self) -> int:
        return max(32, self.source.bits)

    @property
    def result(self) -> Format:
        return FLOAT32 if self.parts else self.source

    @property
    def element(self) -> Format | Integer:
        return FORMATS[self.format.element]

    @property
    def scale(self) -> Format:
        return FLOATS[self.format.scale]

    @property
    def largest_element(self) -> float:
        return self.element.max * 2.0**self.format.element_shift

    @property
    def for_scales(self) -> "BlockSpec":
        """Without the options that no scale depends on."""
        return self._replace(alg=None, random_bits=None, parts=False)


def element_constants(spec: BlockSpec, mode: str) -> FormatConstants:
    return rounding.format_constants(spec.element, "nearest_even" if mode == "stochastic" else mode, True, spec.width)


def magnitude(source: Format, code: Word) -> Word:
    """These order as the magnitudes do, with infinity and then NaN on top."""
    return code & ((1 << (source.bits - 1)) - 1)


def finite_magnitude(ops: WordOps, source: Format, code: Word) -> Word:
    code = magnitude(source, code)
    return ops.select(code > source._max_code, 0, code)


def tensor_scale(ops: WordOps, spec: BlockSpec, largest: Word) -> Word:
    """The code of the positive float32 that gives the largest finite magnitude the largest scale and element.

    With `up` it is the next power of two, so that no product needs more bits than a 16-bit float has.
    """
    parts = rounding.decode(ops, largest, spec.source, spec.width)
    reach = _constant(spec.scale.max * spec.largest_element, spec.width)
    if spec.up:
        exponent = _at_most(ops, _power_of_two(ops, parts, reach, True), FLOAT32._max_exponent + EXPONENT_OFFSET)
        parts = parts._replace(significand=(largest & 0) + (1 << (spec.width - 1)), exponent=exponent)
    else:
        parts = division.quotient_to_odd(ops, division.ratio(ops, parts, reach), FLOAT32.mantissa_bits + 2)
    nearest = rounding.format_constants(FLOAT32, "nearest_even", True, spec.width)
    return ops.maximum(rounding.round_parts(ops, parts, nearest), 1)


def block_scale(ops: WordOps, spec: BlockSpec, largest: Word, outer: Word) -> Word:
    """The scale of a block, from its largest magnitude. `outer` is the tensor's scale, if the format has one."""
    parts, scale = rounding.decode(ops, largest, spec.source, spec.width), spec.scale
    element = _constant(spec.largest_element, spec.width)
    faulty = parts.nan | parts.infinite
    if not spec.format.two_levels:
        lowest = scale._min_exponent + EXPONENT_OFFSET
        code = ops.maximum(_power_of_two(ops, parts, element, spec.up), lowest) - lowest
        code = _at_most(ops, code, scale._max_code if spec.saturate else scale._nan_code)
    else:
        reach = division.multiply(ops, element, _digits(spec.element), rounding.decode(ops, outer, FLOAT32, spec.width))
        wanted = division.quotient_to_odd(ops, division.ratio(ops, parts, reach), _digits(scale) + 1)
        target = rounding.format_constants(scale, "up" if spec.up else "nearest_even", spec.saturate, spec.width)
        code = ops.maximum(rounding.round_parts(ops, wanted, target), 1 << scale.mantissa_bits)
        faulty = faulty | (outer == 0) | (outer > FLOAT32._max_code)
    return ops.select(faulty, scale._nan_code, code)


def quantize(
    ops: WordOps,
    spec: BlockSpec,
    target: FormatConstants,
    code: Word,
    scale: Word,
    outer: Word,
    stream: Stream | None,
    noise: Word,
    divide: Callable[[Any, division.Ratio], Parts] | None = None,
) -> Word:
    """Round elements, given their blocks' scales and the tensor's. `stream` and `noise` are as for `convert`.

    `divide` is an engine's short cut for `float64_quotient`.
    """
    width, shift, faulty = spec.width, spec.format.element_shift, scale == spec.scale._nan_code
    if stream is not None and noise is None:
        noise = stream.digit(ops, 0)
    parts, factor = rounding.decode(ops, code, spec.source, width), _scale_parts(spec, scale)
    if spec.format.two_levels:
        factor = division.multiply(ops, factor, _digits(spec.scale), rounding.decode(ops, outer, FLOAT32, width))
        ratio = division.ratio(ops, parts, factor)
        parts = _quotient(ops, spec, ratio, divide)
    else:
        parts = parts._replace(exponent=parts.exponent + (EXPONENT_OFFSET - shift) - factor.exponent)

    where = rounding.place(ops, parts, target)
    if spec.format.two_levels and spec.up and stream is not None and spec.random_bits is None:
        up = division.rounds_up_exactly(ops, ratio, parts, where, noise, lambda k: stream.digit(ops, k))
    else:
        up = takes_upper(ops, parts, where, target, stream, noise, spec.random_bits)
    element = ops.select(faulty, 0, rounding.encode(ops, parts, where, up, target))

    parts = rounding.decode(ops, element, spec.element, width)
    parts = parts._replace(exponent=parts.exponent + shift)
    if not spec.parts:
        parts = _times_scale(ops, spec, parts, factor, faulty)
    return rounding.round_parts(ops, parts, _result_constants(spec))


def _quotient(
    ops: WordOps, spec: BlockSpec, ratio: division.Ratio, divide: Callable[[Any, division.Ratio], Parts] | None
) -> Parts:
    """As much of the quotient as decides the rounding.

    Without `up`, stochastic rounding is defined by the float64 quotient. That also serves a deterministic mode, since a
    boundary times the divisor is a float64; and it starts as the true one does, unless the source is float64 too.
    """
    stochastic = spec.alg is not None or spec.random_bits is not None
    if stochastic and not spec.up:
        return (divide or division.float64_quotient)(ops, ratio)
    if divide and spec.width == 32 and spec.random_bits is None:
        return divide(ops, ratio)._replace(tail=None)
    after = spec.random_bits + 1 if spec.random_bits else DIGIT_BITS if stochastic else 1
    return division.quotient_to_odd(ops, ratio, _digits(spec.element) + after)


def _times_scale(ops: WordOps, spec: BlockSpec, element: Parts, factor: Parts, faulty: Mask) -> Parts:
    if spec.format.two_levels:
        return division.multiply(ops, element, _digits(spec.element), factor)._replace(nan=faulty)
    return element._replace(exponent=element.exponent + factor.exponent - EXPONENT_OFFSET, nan=faulty)


def _result_constants(spec: BlockSpec) -> FormatConstants:
    """Only a product with the tensor's scale can need rounding, and rounding toward zero takes the least work."""
    exact = spec.parts or not spec.format.two_levels
    result = rounding.format_constants(
        spec.result, "toward_zero" if exact else "nearest_even", spec.saturate, spec.width
    )
    return result._replace(overflow=result.infinity, negative_overflow=result.negative_infinity)


def _scale_parts(spec: BlockSpec, code: Word) -> Parts:
    """A scale is never zero, negative or subnormal."""
    bits = spec.scale.mantissa_bits
    significand = (code << (spec.width - 1 - bits)) | (1 << (spec.width - 1))
    return Parts(None, significand, (code >> bits) + (EXPONENT_OFFSET - spec.scale.bias), None, None, spec.width)


def _constant(value: float, width: int) -> Parts:
    fraction, exponent = math.frexp(value)
    return Parts(None, int(fraction * 2**width), exponent - 1 + EXPONENT_OFFSET, None, None, width)


def _power_of_two(ops: WordOps, x: Parts, limit: Parts, up: bool) -> Word:
    """The exponent of the scale that gives `x` the exponent of `limit`; with `up`, the least that keeps it within."""
    exponent = x.exponent + (EXPONENT_OFFSET - limit.exponent)
    return exponent + ops.resize(x.significand > limit.significand, x.width) if up else exponent


def _digits(format: Format | Integer) -> int:
    return format.mantissa_bits + 1 if isinstance(format, Format) else format.bits


def _at_most(ops: WordOps, x: Word, limit: int) -> Word:
    return ops.select(x < limit, x, limit)
