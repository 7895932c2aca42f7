"""Steps on single numbers, real or complex. None calls the C library, whose last bit varies.

A complex product is (ac − bd) + (ad + bc)i, with each of the six operations rounded.
"""

import math
from typing import Any

from ..llvm_ops import F64, U64, LlvmOps
from ..numba_compat import intrinsic, types
from .routines import Number, for_complex, step

BIAS = 1023
MANTISSA_BITS = 52
_LARGEST_SHIFT = 1000
# Between these, a square and a sum of two are normal.
_SMALL, _LARGE = 2.0**-500, 2.0**500


@intrinsic
def bits_of(typing_context: Any, x: Any) -> Any:
    return types.int64(types.float64), lambda context, builder, signature, values: builder.bitcast(values[0], U64)


@intrinsic
def from_bits(typing_context: Any, word: Any) -> Any:
    return types.float64(types.int64), lambda context, builder, signature, values: builder.bitcast(values[0], F64)


@intrinsic
def fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return LlvmOps(builder).call("llvm.fma.f64", F64, *values)

    return types.float64(types.float64, types.float64, types.float64), generate


@step
def exponent_of(x: float) -> int:
    """⌊log₂|x|⌋, but −1023 for zero and subnormals, and 1024 for infinity and NaN."""
    return ((bits_of(x) >> MANTISSA_BITS) & 0x7FF) - BIAS


@step
def power_of_two(exponent: int) -> float:
    """The exponent is first brought within ±1000."""
    return from_bits((min(max(exponent, -_LARGEST_SHIFT), _LARGEST_SHIFT) + BIAS) << MANTISSA_BITS)


@step
def size(x: Number) -> float:
    """|real part| + |imaginary part|, by which LAPACK too picks pivots."""
    return abs(x.real) + abs(x.imag)


@step
def larger_part(x: Number) -> float:
    return max(abs(x.real), abs(x.imag))


@for_complex(lambda x: 0j)
def zero_like(x: Number) -> Number:
    return 0.0


@for_complex(lambda x, factor: complex(x.real * factor, x.imag * factor))
def scaled(x: Number, factor: float) -> Number:
    return x * factor


@for_complex(lambda x, divisor: complex(x.real / divisor, x.imag / divisor))
def shrunk(x: Number, divisor: float) -> Number:
    return x / divisor


def _complex_quotient(x: complex, y: complex) -> complex:
    if y.imag == 0:
        return shrunk(x, y.real)
    factor = power_of_two(-exponent_of(larger_part(y)) - 2)
    near_one = scaled(y, factor)
    return scaled(shrunk(x * near_one.conjugate(), (near_one * near_one.conjugate()).real), factor)


@for_complex(_complex_quotient)
def quotient(x: Number, y: Number) -> Number:
    """If y is not real, this is x·ȳ / (y·ȳ), with y brought near 1 by a power of two."""
    return x / y


@step
def hypotenuse(a: float, b: float) -> float:
    """√fma(a, a, b·b), scaled by a power of two where a square would leave the range."""
    larger = max(abs(a), abs(b))
    if _SMALL < larger < _LARGE:
        return math.sqrt(fma(a, a, b * b))
    factor = power_of_two(-exponent_of(larger))
    a, b = a * factor, b * factor
    return math.sqrt(fma(a, a, b * b)) / factor
