"""The short cut for `blocks.quantize` from float32 or narrower, in about half the time.

Such values, scales and products are all exact in float64, and no quotient is rounded onto a grid point or a tie.
"""

from ..formats import Integer
from ..ops import KernelOps, Mask, Real, Word
from .blocks import BlockSpec, magnitude
from .rounding import FormatConstants, Parts, Place, rounds_up
from .sixteen_bits import round_float64, widen_code

# Adding this many steps, and taking them away again, rounds to a whole number of steps.
_ROUNDER = 1.5 * 2**52


def applies(spec: BlockSpec) -> bool:
    return spec.width == 32 and spec.random_bits is None


def quantize(
    ops: KernelOps, spec: BlockSpec, target: FormatConstants | None, code: Word, scale: Word, outer: Word, first: Word
) -> tuple[Word, Mask]:
    """The results, and where they are in doubt. `first` is the first random digit, if the mode is stochastic. That mode
    and nearest even need no `target`.

    That digit puts U within 2**-17 of a middle. The result is the whole number of steps nearest to `steps + 1/2 - U`,
    which the middle decides unless it leaves the sum within 2**-16 of a tie.
    """
    element, unit = spec.element, 2.0**spec.format.element_shift
    factor = ops.from_bits(
        (ops.resize(scale, 64) << (52 - spec.scale.mantissa_bits)) + ((1023 - spec.scale.bias) << 52)
    )
    if spec.format.two_levels:
        factor = factor * ops.to_float64(ops.from_bits(outer))
    size = ops.to_float64(ops.from_bits(widen_code(ops, spec.source.name, magnitude(spec.source, code))))
    quotient = size / factor if spec.format.two_levels else size * ops.from_bits((2046 << 52) - ops.bits_of(factor))
    sign, faulty = code >> (spec.source.bits - 1), scale == spec.scale._nan_code

    step: Real = unit
    if not isinstance(element, Integer):
        binade, lowest = ops.from_bits(ops.bits_of(quotient) & (0x7FF << 52)), 2.0**element._min_exponent
        step = ops.select(binade > lowest, binade, lowest) * 2.0**-element.mantissa_bits
    if first is not None:
        quotient = quotient + step * ((32767.5 - ops.to_float64(first)) * 2.0**-16)
    rounded = (quotient + step * _ROUNDER) - step * _ROUNDER
    doubt = None if first is None else ops.abs(quotient - rounded) > step * (0.5 - 2.0**-16)
    if target is not None:
        rounded = _in_mode(ops, target, sign != 0, quotient, step, rounded)

    if isinstance(element, Integer):  # it has one more negative value than positive ones, and no −0
        rounded = _at_most(ops, rounded, spec.largest_element + ops.to_float64(sign) * unit)
        sign = ops.select(rounded == 0, 0, sign)
    else:
        rounded = _at_most(ops, rounded, spec.largest_element)
    if not spec.parts:
        rounded = _at_most(ops, rounded * factor, spec.source.max) if spec.saturate else rounded * factor
    result = spec.result
    code = ops.bits_of(ops.to_float32(rounded)) if result.bits == 32 else round_float64(ops, result.name, rounded)
    return ops.select(faulty, 0 if spec.parts else result._nan_code, code | (sign << (result.bits - 1))), doubt


def _in_mode(ops: KernelOps, target: FormatConstants, negative: Mask, x: Real, step: Real, nearest: Real) -> Real:
    """The neighbour that a deterministic mode takes. All that it asks of the fraction is how it compares with 0 and
    with one half."""
    lower = ops.select(nearest > x, nearest - step, nearest)
    steps, twice = ops.resize(ops.bits_of(lower + step * _ROUNDER), 32), (x - lower) * 2.0
    fraction = (ops.resize(twice >= step, 32) << 31) | ops.resize((twice != 0) & (twice != step), 32)
    parts, where = Parts(negative, fraction, None, None, None, 32), Place(steps, None, (steps & 0) + 32)
    return ops.select(rounds_up(ops, parts, where, target), lower + step, lower)


def _at_most(ops: KernelOps, x: Real, limit: Real) -> Real:
    return ops.select(x < limit, x, limit)
