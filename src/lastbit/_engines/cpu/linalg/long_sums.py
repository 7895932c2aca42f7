"""The last resort of sums.py: a sum of finite products in integer limbs, whose unit is 2**-2150."""

from typing import Any

from ..llvm_ops import U64
from ..long_accumulator import add_word, carry
from ..numba_compat import cgutils, intrinsic, types
from .routines import Pointer, step
from .scalars import MANTISSA_BITS, bits_of, from_bits

_LIMBS = 136
_MASK = 0xFFFFFFFF
_SMALLEST_FLOAT = 1076  # its place
_INFINITE = 0x7FF  # the exponent field
_BETWEEN_CARRIES = 1 << 26
# Which products a sum takes, where x and y each hold pairs. They make the parts of complex sums.
PLAIN = 0  # x₀y₀ + x₁y₁
CROSSED = 1  # x₀y₁ + x₁y₀
ALTERNATING = 2  # with the second product negated


@intrinsic
def _room_for_limbs(typing_context: Any) -> Any:
    return types.CPointer(types.int64)(), lambda context, builder, *_: cgutils.alloca_once(builder, U64, _LIMBS)


@step
def _taken_apart(x: float) -> tuple[int, int]:
    """Its significand, and the place of that's last bit in units of 2**-1075."""
    field = (bits_of(x) >> MANTISSA_BITS) & _INFINITE
    return (bits_of(x) & ((1 << MANTISSA_BITS) - 1)) | (min(field, 1) << MANTISSA_BITS), max(field, 1)


@step
def _add_product(limbs: Pointer, x: float, y: float) -> None:
    a, a_place = _taken_apart(x)
    b, b_place = _taken_apart(y)
    negative = 1 if (x < 0) != (y < 0) else 0
    add_word(limbs, (a & _MASK) * (b & _MASK), a_place + b_place, negative)
    add_word(limbs, (a & _MASK) * (b >> 32) + (a >> 32) * (b & _MASK), a_place + b_place + 32, negative)
    add_word(limbs, (a >> 32) * (b >> 32), a_place + b_place + 64, negative)


@step
def _bit(limbs: Pointer, place: int) -> int:
    return (limbs[place >> 5] >> (place & 31)) & 1


@step
def _rounded(limbs: Pointer) -> float:
    """The nearest float to carried limbs that are not negative."""
    top = 32 * _LIMBS - 1
    while top > _SMALLEST_FLOAT and not _bit(limbs, top):
        top -= 1 if limbs[top >> 5] else 32
    last = max(top - MANTISSA_BITS, _SMALLEST_FLOAT)
    significand = 0
    for place in range(last + MANTISSA_BITS, last - 1, -1):
        significand = 2 * significand + _bit(limbs, place)
    half = last - 1
    below = limbs[half >> 5] & ((1 << (half & 31)) - 1)
    for index in range(half >> 5):
        below |= limbs[index]
    if _bit(limbs, half) and (below or significand & 1):
        significand += 1
    field = min(last - _SMALLEST_FLOAT, _INFINITE - 1)
    return from_bits(min(significand, (_INFINITE - field) << MANTISSA_BITS) + (field << MANTISSA_BITS))


@step
def long_sum(start: float, x: Pointer, y: Pointer, count: int, pairing: int) -> float:
    limbs = _room_for_limbs()
    for index in range(_LIMBS):
        limbs[index] = 0
    _add_product(limbs, start, 1.0)
    for index in range(count):
        factor = y[index ^ (pairing & CROSSED)]
        if x[index] != 0 and factor != 0:
            _add_product(limbs, x[index], -factor if pairing & ALTERNATING and index & 1 else factor)
        if (index + 1) % _BETWEEN_CARRIES == 0:
            carry(limbs, 0, _LIMBS - 1)
    carry(limbs, 0, _LIMBS - 1)
    if limbs[_LIMBS - 1] >= 0:
        return _rounded(limbs)
    for index in range(_LIMBS):
        limbs[index] = -limbs[index]
    carry(limbs, 0, _LIMBS - 1)
    return -_rounded(limbs)
