"""The stochastic rule from float32 to a narrow float, as a carry. It gives the bits of `convert`, in a third of the
operations, where the target is known when the kernel is compiled."""

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import NamedTuple

from ..formats import FLOATS
from ..ops import KernelOps, Mask, Word
from .random import DIGIT_BITS
from .rounding import Parts, Place, rounds_up_stochastic

Digits = Callable[[Word], Word]
"""Gives digit `k` of each element's uniform number."""


class Noise(NamedTuple):
    """Each element's uniform number. Without `later`, a rounding may take short cuts, and adds to `doubts` where
    they might be wrong, as where the first digit ties."""

    first: Word
    later: Digits | None
    doubts: list[Mask]


def with_noise(ops: KernelOps, first: Word, later: Digits, rounded: Callable[[Noise], list[Word]]) -> list[Word]:
    """The results of some roundings. About one element in 65,536 ties, and only after a doubt are they done in full."""
    results = rounded(noise := Noise(first, None, []))
    if not noise.doubts:
        return results
    return ops.branch(ops.any(reduce(or_, noise.doubts)), lambda: rounded(Noise(first, later, [])), lambda: results)


def stochastic_magnitude(ops: KernelOps, magnitude: Word, lowest: Word, mantissa_bits: int, noise: Noise) -> Word:
    """The target's code, without its sign, for the code of a float32 magnitude that is in its range.

    `lowest` is float32's exponent field for the target's smallest normal value. It is 20 or more, so the first digit of
    f is 0 for all of float32's subnormals.
    """
    field = ops.minimum(magnitude >> 23 if noise.later is None else ops.maximum(magnitude >> 23, 1), lowest)
    spare = 23 - mantissa_bits - DIGIT_BITS
    value, shift = (magnitude - ((field - 1) << 23)) << max(-spare, 0), (lowest + max(spare, 0)) - field
    # The lower neighbour's code, followed by the first digit of f.
    fixed = ops.select(shift < 32, value >> shift, 0)
    if noise.later is None:
        noise.doubts.append((fixed & 0xFFFF) == noise.first)
        return (fixed + (noise.first ^ 0xFFFF)) >> DIGIT_BITS
    parts, where = Parts(None, value, None, None, None, 32), Place(None, None, shift + DIGIT_BITS)
    return (fixed >> DIGIT_BITS) + ops.resize(rounds_up_stochastic(ops, parts, where, noise.first, noise.later), 32)


def stochastic_float16(ops: KernelOps, code: Word, noise: Noise) -> Word:
    magnitude = code & 0x7FFFFFFF
    rounded = stochastic_magnitude(ops, ops.minimum(magnitude, 143 << 23), 113, 10, noise)
    return ops.select(magnitude > 0x7F800000, FLOATS["float16"]._nan_code, rounded | ((code >> 16) & 0x8000))
