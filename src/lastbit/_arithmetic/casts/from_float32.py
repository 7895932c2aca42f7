"""The stochastic rule from float32 to a narrow float, as a carry. It gives the bits of `convert`, in a third of the
operations, where the target is known when the kernel is compiled."""

from ..formats import FLOATS
from ..ops import KernelOps, Word
from .random import DIGIT_BITS, Stream
from .rounding import Parts, Place, rounds_up_stochastic


def stochastic_magnitude(
    ops: KernelOps, magnitude: Word, lowest: Word, mantissa_bits: int, stream: Stream, first: Word
) -> Word:
    """The target's code, without its sign, for the code of a float32 magnitude that is in its range.

    `lowest` is float32's exponent field for the target's smallest normal value, and `first` is U's first digit.
    """
    field = ops.minimum(ops.maximum(magnitude >> 23, 1), lowest)
    spare = 23 - mantissa_bits - DIGIT_BITS
    value, shift = (magnitude - ((field - 1) << 23)) << max(-spare, 0), (lowest + max(spare, 0)) - field
    # The lower neighbour's code, followed by the first digit of f.
    fixed = value >> ops.minimum(shift, 31)
    total = fixed + (first ^ 0xFFFF)

    def with_later_digits() -> list[Word]:
        parts, where = Parts(None, value, None, None, None, 32), Place(None, None, shift + DIGIT_BITS)
        up = rounds_up_stochastic(ops, parts, where, first, lambda k: stream.digit(ops, k))
        return [(fixed >> DIGIT_BITS) + ops.resize(up, 32)]

    return ops.branch(ops.any((total & 0xFFFF) == 0xFFFF), with_later_digits, lambda: [total >> DIGIT_BITS])[0]


def stochastic_float16(ops: KernelOps, code: Word, stream: Stream, first: Word) -> Word:
    magnitude = code & 0x7FFFFFFF
    rounded = stochastic_magnitude(ops, ops.minimum(magnitude, 143 << 23), 113, 10, stream, first)
    return ops.select(magnitude > 0x7F800000, FLOATS["float16"]._nan_code, rounded | ((code >> 16) & 0x8000))
