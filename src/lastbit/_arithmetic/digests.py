"""The hash that a log keeps of an array. Stored logs depend on every constant here.

It is a sum of one term for each element, so any device may add the terms in any order. The usual hashes read bytes in
sequence, and would need a contiguous copy on the host. A zero's terms are all zero, so padding changes nothing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .casts.sixteen_bits import widen_code
from .ops import KernelOps, Real, Word

FLOATS = "float16", "bfloat16", "float32", "float64"
# The multipliers of MurmurHash3's finalizer, and the golden ratio.
_FIRST, _SECOND, GOLDEN = 0x85EBCA6B, 0xC2B2AE35, 0x9E3779B1
_INFINITY = {32: 0xFF << 23, 64: 0x7FF << 52}
WEIGHT_SCALE = 2**31 / 3**0.5
"""The root mean square of the weights in `Digest.projection`."""


class Digest(NamedTuple):
    """The terms of some elements, or their sums. The first three are 32-bit words, which wrap.

    Attributes:
        low: With `high`, it depends on the values and not on their order.
        order: It depends on their positions too.
        projection: Each float times a weight that is random for each position. If two arrays differ, so do their
            projections, by about the length of the difference times `WEIGHT_SCALE`.
        squares: Each float's square. Unlike the words, these two sums are rounded, and only ever give a rough size.
    """

    low: Word
    high: Word
    order: Word
    projection: Real
    squares: Real


WORDS = 3
SIZE = 8 * len(Digest._fields)
"""The bytes in which an engine gives a `Digest`. Each field has 64 bits, but only the lower half of a word counts."""


class Axis(NamedTuple):
    """An axis of an array. Each step along it moves by `stride` elements in memory, and by `places` in C order."""

    length: int
    stride: int
    places: int


def axes_of(shape: Sequence[int], strides: Sequence[int]) -> list[Axis]:
    """As few axes as cover an array, and at least one. Those whose elements lie nearest come first."""
    axes: list[Axis] = []
    places = 1
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if axes and stride == axes[-1].stride * axes[-1].length:
            axes[-1] = axes[-1]._replace(length=axes[-1].length * length)
        elif length > 1:
            axes.append(Axis(length, stride, places))
        places *= length
    return sorted(axes, key=lambda axis: (axis.stride == 0, axis.stride)) or [Axis(1, 1, 1)]


def _half_mixed(x: Word) -> Word:
    x = (x ^ (x >> 16)) * _FIRST
    return x ^ (x >> 13)


def _mixed(half: Word) -> Word:
    x = half * _SECOND
    return x ^ (x >> 16)


def _float_code(ops: KernelOps, dtype: str, code: Word) -> Word:
    """A 16-bit float counts as its float32, and every NaN as one."""
    bits = 64 if dtype == "float64" else 32
    code = widen_code(ops, dtype, ops.resize(code, bits))
    magnitude = code & ((1 << (bits - 1)) - 1)
    return ops.select(magnitude > _INFINITY[bits], (1 << (bits - 1)) - 1, code)


def spread_of(position: Word) -> Word:
    """For a 32-bit position. It grows by `GOLDEN` from each to the next, so a loop can carry it."""
    return (position + 1) * GOLDEN


def with_terms(ops: KernelOps, dtype: str, code: Word, spread: Word, sums: Sequence[Any]) -> list[Any]:
    """The fields of a `Digest`, with some elements' terms added. For floats they may include the last two.

    `dtype` is one of `FLOATS`, or the unsigned integer that is as wide as any other.
    """
    if dtype in FLOATS:
        code = _float_code(ops, dtype, code)
    word = ops.resize(code, 32)
    if dtype.endswith("64"):
        word = word + _mixed(_half_mixed(ops.resize(code >> 32, 32)))
    low = _half_mixed(word)
    high = _mixed(low)
    weight = (spread ^ (spread >> 15)) * _FIRST
    words = [sums[0] + low, sums[1] + high, sums[2] + high * (weight | 1)]
    if len(sums) == WORDS:
        return words
    value = ops.to_float64(ops.from_bits(code))
    return [*words, ops.fma(value, ops.to_float64(weight) - 2.0**31, sums[3]), ops.fma(value, value, sums[4])]
