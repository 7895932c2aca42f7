"""The matrix exponential, by scaling and squaring.

X = A / 2ˢ, for the least s ≥ 0 that brings under 1 each column's ⟦sum⟧ of |real parts| and |imaginary parts|.
Taylor's polynomial of degree 19 is taken by Horner's rule in X⁴: R ← ⟦R·X⁴ + B⟧, where B = c₃X³ + c₂X² + c₁X + c₀I is
added from the left. Each power is ⟦the one before times X⟧. R is then squared s times. A matrix with an infinity or NaN
gives NaN throughout.

If every part of A is under 2⁻²²⁴, its fifth power counts as zero. Its powers are then those of A times 2ᵏ, for the k
that brings its largest part just under 1, each scaled back. That is far quicker than sums that underflow.
"""

import math

import numpy as np

from .products import inner_products
from .stacks import identities, require_square, transposed

_COEFFICIENTS = np.array([1 / math.factorial(degree) for degree in range(20)]).reshape(-1, 4)
_HEADROOM = 32  # bits, so that no column's sum overflows
_TINY = 2.0**-224


def _times(x: np.ndarray, y: np.ndarray, plus: np.ndarray | None = None) -> np.ndarray:
    return inner_products(x, y.transpose(0, 2, 1), plus=plus)


def _norms(rows: np.ndarray) -> np.ndarray:
    """Divided by 2**_HEADROOM."""
    sizes = np.abs(transposed(rows).view(np.float64))
    return inner_products(sizes, np.full((len(rows), 1, sizes.shape[2]), 1 / (1 << _HEADROOM))).max((1, 2), initial=0)


def _up_to_the_fourth(x: np.ndarray) -> list[np.ndarray]:
    powers = [identities(x.shape, x.dtype), x]
    for _ in range(3):
        powers.append(_times(powers[-1], x))
    return powers


def _taylor(x: np.ndarray) -> np.ndarray:
    powers = _up_to_the_fourth(x)
    ones, first, second, third = (power.view(np.float64) for power in powers[:4])
    total = None
    for c in _COEFFICIENTS[::-1]:
        block = (c[3] * third + c[2] * second + c[1] * first + c[0] * ones).view(x.dtype)
        total = block if total is None else _times(total, powers[4], plus=block)
    assert total is not None
    return total


def _of_tiny(rows: np.ndarray, largest: np.ndarray) -> np.ndarray:
    exponents = np.frexp(largest)[1][:, None, None]
    powers = _up_to_the_fourth(np.ldexp(rows.view(np.float64), -exponents).view(rows.dtype))
    total = np.zeros_like(rows.view(np.float64))
    with np.errstate(under="ignore"):
        for degree in reversed(range(len(powers))):
            total += np.ldexp(_COEFFICIENTS.flat[degree] * powers[degree].view(np.float64), degree * exponents)
    return total.view(rows.dtype)


def matrix_exp(rows: np.ndarray) -> np.ndarray:
    require_square(rows)
    largest = np.abs(rows.view(np.float64)).max((1, 2), initial=0)
    tiny = (largest > 0) & (largest < _TINY)
    if not tiny.any():
        return _by_squaring(rows)
    rows[tiny] = _of_tiny(rows[tiny], largest[tiny])
    rows[~tiny] = _by_squaring(rows[~tiny])
    return rows


def _by_squaring(rows: np.ndarray) -> np.ndarray:
    norms = _norms(rows)
    finite = np.isfinite(norms)
    squarings = np.where(finite & (norms > 0), np.maximum(np.frexp(norms)[1] + _HEADROOM, 0), 0)
    rows[~finite] = 0
    with np.errstate(under="ignore"):
        floats = rows.view(np.float64)
        floats *= np.ldexp(1.0, -squarings)[:, None, None]
        result = _taylor(rows)
    for done in range(squarings.max(initial=0)):
        unfinished = result[squarings > done]
        result[squarings > done] = _times(unfinished, unfinished)
    result.view(np.float64)[~finite] = math.nan
    return result
