"""A determinant is the product of U's diagonal, from the first, with its exponent kept apart so that nothing overflows
or underflows on the way."""

from typing import NamedTuple

import numpy as np

from .routines import Lines, Number, Pointer, Routine, for_complex, line
from .scalars import exponent_of, hypotenuse, larger_part, power_of_two, scaled, shrunk, zero_like
from .stacks import require_square

_ROOT_OF_TWO = 1.4142135623730951


class Determinants(NamedTuple):
    """Each value is also sign·modulus·2**exponent. The modulus is near 1, unless it is zero or not finite."""

    values: np.ndarray
    signs: np.ndarray
    moduli: np.ndarray
    exponents: np.ndarray


@for_complex(lambda x, modulus: shrunk(x, modulus) if modulus else x)
def _sign(x: Number, modulus: float) -> Number:
    return 1.0 if x > 0 else -1.0 if x < 0 else 0.0


@Routine
def _multiply_diagonal(
    rows: Lines, pivots: Pointer, value: Pointer, sign: Pointer, modulus: Pointer, exponent: Pointer
) -> None:
    fraction, power = zero_like(value[0]) + 1, 0
    for i in range(rows.number):
        pivot = line(rows, i)[i] if pivots[i] == i + 1 else -line(rows, i)[i]
        scale = power_of_two(-exponent_of(larger_part(pivot)))
        product = fraction * scaled(pivot, scale)
        rescale = power_of_two(-exponent_of(larger_part(product) * _ROOT_OF_TWO))
        fraction = scaled(product, rescale)
        power -= exponent_of(scale) + exponent_of(rescale)
    value[0] = scaled(scaled(fraction, power_of_two(power // 2)), power_of_two(power - power // 2))
    modulus[0] = hypotenuse(fraction.real, fraction.imag)
    sign[0] = _sign(fraction, modulus[0])
    exponent[0] = power


def multiply_diagonals(factors: np.ndarray, pivots: np.ndarray) -> Determinants:
    """From the results of `lu`."""
    require_square(factors)
    found = Determinants(*np.empty((2, len(factors)), factors.dtype), *np.empty((2, len(factors))))
    _multiply_diagonal(factors, pivots, *found)
    return found
