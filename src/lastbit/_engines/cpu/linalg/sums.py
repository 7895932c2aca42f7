"""⟦start + Σ x·y⟧ for two lines: the exact sum, rounded once to float64. Each part of a complex sum is one such sum.

A pass in two floats settles nearly all. One in three floats takes ties, zeros, sums that cancel, infinities and NaN,
and long_sums.py the rest. A pass gives a result only if both ends of its error bound round to it. Below, u is 2**-53.
"""

from ...._arithmetic.summation.error_bounds import two_sum
from ...._arithmetic.symbolic import Value
from ..llvm_ops import F64, U64, LlvmOps, lanes_of, traced
from .long_sums import ALTERNATING, CROSSED, PLAIN, long_sum
from .routines import Number, Pointer, for_complex, place, step
from .scalars import bits_of, fma, from_bits
from .vectors import LANES, SIGN, Read, Write, along, as_floats, crossed

_U = 2.0**-53
# The rounding error of a product under this size may not be a float.
_SAFE_PRODUCT = 2.0**-965
_IN_DOUBT = 0x7FF0_0000_0000_0001  # a signalling NaN, which no arithmetic gives
_MERGING_STEPS = 8


def _paired(ops: LlvmOps, y: Value, pairing: Value) -> Value:
    signs = ops.constant([0, SIGN] * (LANES // 2), U64)
    chosen = ops.select(pairing & CROSSED != 0, crossed(ops, y), y)
    return ops.from_bits(ops.bits_of(chosen) ^ ops.select(pairing & ALTERNATING != 0, signs, 0))


def _in_first_lane(ops: LlvmOps, x: Value) -> Value:
    return ops.select(ops.iota(U64, LANES) == 0, x, 0)


def _halves(ops: LlvmOps, x: Value) -> list[Value]:
    half = lanes_of(x) // 2
    return [ops.shuffle(x, range(start, start + half)) for start in (0, half)]


def _steps(ops: LlvmOps, count: Value) -> Value:
    """More than the number of steps that any term goes through."""
    return ops.to_float(count / LANES + _MERGING_STEPS, F64, signed=True)


def _certified(ops: LlvmOps, high: Value, low: Value, bound: Value) -> Value:
    under, over = high + (low - bound), high + (low + bound)
    return ops.select(under == over, ops.bits_of(over), _IN_DOUBT)


@traced
def _in_two_floats(ops: LlvmOps, start: Value, x: Value, y: Value, count: Value, pairing: Value) -> Value:
    """With S the sum of the terms' sizes, each of m steps hands under 5uS to `low`, having rounded that twice. So
    `low` errs by under (5m² + 15m)u²S, its last addition included. Underflow costs each term under 2**-1074."""

    def add(read: Read, write: Write, high: Value, low: Value, sizes: Value) -> list[Value]:
        a, b = read(x), _paired(ops, read(y), pairing)
        product = a * b
        total = high + product
        taken = total - high
        lost = (high - (total - taken)) + ops.fma(a, b, -taken)
        return [total, low + lost, sizes + ops.abs(product)]

    first = _in_first_lane(ops, ops.from_bits(start))
    high, low, sizes = along(ops, count, add, first, ops.constant(0, F64, LANES), ops.abs(first))
    while lanes_of(high) > 1:
        high, lost = two_sum(*_halves(ops, high))
        left, right = _halves(ops, low)
        low = left + right + lost
    steps = _steps(ops, count)
    bound = (ops.fold(sizes, Value.__add__) + _SAFE_PRODUCT) * (steps * steps * (16 * _U * _U))
    return _certified(ops, ops.lane(high, 0), ops.lane(low, 0), bound)


def _add_in_three(ops: LlvmOps, sums: list[Value], large: Value, small: Value) -> list[Value]:
    """The first two sums lose nothing. The third takes what they cannot hold, and the fourth its sizes."""
    high, carried = two_sum(sums[0], large)
    middle, first = two_sum(sums[1], carried)
    middle, second = two_sum(middle, small)
    return [high, middle, sums[2] + (first + second), sums[3] + (ops.abs(first) + ops.abs(second))]


@traced
def _in_three_floats(ops: LlvmOps, start: Value, x: Value, y: Value, count: Value, pairing: Value) -> Value:
    """After m steps, the third sum errs by under 2mu times the fourth. If that is zero, the first two are exact."""

    def add(read: Read, write: Write, special: Value, *sums: Value) -> list[Value]:
        a, b = read(x), _paired(ops, read(y), pairing)
        product = a * b
        *added, sizes = _add_in_three(ops, list(sums), product, ops.fma(a, b, -product))
        unsafe = (ops.abs(product) < _SAFE_PRODUCT) & (a != 0) & (b != 0)
        finite = a - a == b - b
        return [special + ops.select(finite, 0, product), *added, ops.select(unsafe, sizes + _SAFE_PRODUCT, sizes)]

    first, zeros = _in_first_lane(ops, ops.from_bits(start)), ops.constant(0, F64, LANES)
    special, *sums = along(ops, count, add, ops.select(first - first == 0, 0, first), first, zeros, zeros, zeros)
    while lanes_of(sums[0]) > 1:
        left, right = zip(*(_halves(ops, part) for part in sums), strict=True)
        sums = _add_in_three(ops, [left[0], left[1], left[2] + right[2], left[3] + right[3]], right[0], right[1])
    high, middle, low, sizes = (ops.lane(part, 0) for part in sums)
    high, middle = two_sum(high, middle)
    bound = (sizes * _steps(ops, count) + ops.abs(middle)) * (4 * _U) + _SAFE_PRODUCT * _U * _U
    finite = ops.select(
        (sizes == 0) & (middle == middle), ops.bits_of(high), _certified(ops, high, middle + low, bound)
    )
    special = ops.fold(special, Value.__add__)
    return ops.select(special == 0, finite, ops.bits_of(special))


@traced
def _has_terms(ops: LlvmOps, x: Value, y: Value, count: Value, pairing: Value) -> Value:
    """Whether any exact product is not zero. Sparse matrices have many sums with none."""

    def look(read: Read, write: Write, found: Value) -> list[Value]:
        a, b = read(x), _paired(ops, read(y), pairing)
        return [ops.select(((a != 0) & (b != 0)) | (a * b != 0), 1, found)]

    return ops.any(along(ops, count, look, ops.constant(0, U64, LANES))[0] != 0)


@step
def _settled(start: float, x: Pointer, y: Pointer, count: int, pairing: int) -> float:
    if start == 0 and not _has_terms(place(x), place(y), count, pairing):
        return start
    word = _in_three_floats(bits_of(start), place(x), place(y), count, pairing)
    return long_sum(start, x, y, count, pairing) if word == _IN_DOUBT else from_bits(word)


@step
def _part(start: float, x: Pointer, y: Pointer, count: int, pairing: int) -> float:
    word = _in_two_floats(bits_of(start), place(x), place(y), count, pairing)
    return _settled(start, x, y, count, pairing) if word == _IN_DOUBT else from_bits(word)


def _complex_dot(start: complex, x: Pointer, y: Pointer, count: int, conjugate: bool) -> complex:
    if count == 0:
        return start
    real = _part(start.real, as_floats(x), as_floats(y), 2 * count, PLAIN if conjugate else ALTERNATING)
    imaginary = _part(start.imag, as_floats(x), as_floats(y), 2 * count, CROSSED | (ALTERNATING if conjugate else 0))
    return complex(real, imaginary)


@for_complex(_complex_dot)
def dot(start: Number, x: Pointer, y: Pointer, count: int, conjugate: bool) -> Number:
    """⟦start + Σ x·y⟧, or with `conjugate` ⟦start + Σ x̄·y⟧. A zero may have either sign."""
    if count < 2:
        return fma(x[0], y[0], start) if count else start
    word = _in_two_floats(bits_of(start), place(x), place(y), count, PLAIN)
    return _settled(start, x, y, count, PLAIN) if word == _IN_DOUBT else from_bits(word)
