"""8-bit state: a code for each element, and a power-of-two scale for each block of 32. This format is stored.

A parameter's row is all that shares its first index, in C order. Each row is cut into blocks from its start, so no
block spans two of FSDP2's shards. A block's scale is the least that clips no finite element.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..casts.from_float32 import Noise, stochastic_magnitude
from ..ops import KernelOps, Real, Word
from .rule import Named, Numbers, Operand, Ops, Options, Rule, Settings
from .scalars import Scalar

BLOCK = 32
SHORTEST_ROW = 8
# Scales are e8m0 codes. From this one up, every value is normal in float32, and stays so when a step scales it.
_LOWEST_SCALE = 40
_MANTISSA_BITS = 3
_SHIFT = 23 - _MANTISSA_BITS
_INFINITY = 0x7F800000


class Elements(NamedTuple):
    """An 8-bit float with three mantissa bits. Its last code stands for whatever is not finite."""

    signed: bool
    min_exponent: int
    max_exponent: int

    @property
    def last(self) -> int:
        return 0x7F if self.signed else 0xFF


# A square needs twice the range and no sign. So both formats run out for the same elements of a block.
ELEMENTS = {"e4m3": Elements(True, -6, 8), "ue5m3": Elements(False, -14, 16)}


def format_for(name: str) -> str:
    """The elements of the state tensor of this name."""
    return "ue5m3" if name.endswith("_sq") else "e4m3"


def has_blocks(shape: Sequence[int]) -> bool:
    return math.prod(shape[1:]) >= SHORTEST_ROW


def block_axis(shape: Sequence[int]) -> int:
    """The last axis such that no block spans two indices of an earlier one. The scales keep those earlier axes."""
    return next((axis for axis in range(len(shape) - 1, 1, -1) if math.prod(shape[axis:]) % BLOCK == 0), 1)


def scales_shape(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    return *shape[:axis], -(-math.prod(shape[axis:]) // BLOCK)


def decode(ops: KernelOps, elements: Elements, code: Word, scale: Word) -> Real:
    """The float32 value. The last code is NaN if signed, and else infinity, as after a square has overflowed."""
    smallest_normal = (ops.maximum(scale, _LOWEST_SCALE) + elements.min_exponent) << 23
    magnitude = code & elements.last
    normal = (magnitude << _SHIFT) + (smallest_normal - (1 << 23))
    subnormal = ops.bits_of(ops.from_bits(normal + (1 << 23)) - ops.from_bits(smallest_normal))
    bits = ops.select(magnitude < 1 << _MANTISSA_BITS, subnormal, normal)
    bits = ops.select(magnitude == elements.last, 0x7FC00000 if elements.signed else _INFINITY, bits)
    return ops.from_bits(bits | (code >> 7 << 31) if elements.signed else bits)


def encode(
    ops: KernelOps, elements: Elements, x: Real, largest: Callable[[Word], Word], noise: Noise
) -> tuple[Word, Word]:
    """Each element's code, and its block's scale. `largest` gives the largest word of each block."""
    bits = ops.bits_of(x)
    finite, magnitude = (bits & 0x7FFFFFFF) < _INFINITY, bits & 0x7FFFFFFF
    if noise.later:
        magnitude = ops.select(finite, magnitude, 0)
    top = largest(magnitude)
    # The largest code has the significand 1.75, and anything above that carries into the next exponent.
    field = (top + ((2 << _SHIFT) - 1)) >> 23
    scale = ops.maximum(field, _LOWEST_SCALE + elements.max_exponent) - elements.max_exponent
    code = stochastic_magnitude(ops, magnitude, scale + elements.min_exponent, _MANTISSA_BITS, noise)
    # A step divides by the root of an unsigned value, so only zero may be stored as zero.
    code = code | (bits >> 31 << 7) if elements.signed else ops.select(magnitude == 0, 0, ops.maximum(code, 1))
    if noise.later:
        return ops.select(finite, code, elements.last), scale
    noise.doubts.append(top >= _INFINITY)
    return code, scale


def to_store(ops: KernelOps, name: str, state: Mapping[str, Real]) -> Real:
    """The values to encode. A weight whose second moment has overflowed never moves again, so its first moment is
    dropped. That would otherwise coarsen its block's first moments, and leave their second moments fine."""
    if name != "exp_avg":
        return state[name]
    return ops.from_bits(ops.select(ops.bits_of(state["exp_avg_sq"]) == _INFINITY, 0, ops.bits_of(state[name])))


class Swap(Rule):
    """Exchanges the parameter with the tensor `state`, and so converts state to and from 8 bits."""

    flushes = False

    def _coefficients(self, T: type[Scalar], h: Settings, lr: float, t: int, carried: Numbers) -> Numbers:
        return {}

    def _update(self, ops: Ops, o: Options, p: Operand, g: Operand, s: Named, c: Named) -> Operand:
        p, s.state = s.state, p
        return p


SWAP = Swap()
