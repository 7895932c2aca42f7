"""Takes out of a band's values the errors that hundreds of rotations have left in them.

For a symmetric tridiagonal matrix, let qᵢ = (dᵢ − x) − eᵢ₋₁·(eᵢ₋₁ / qᵢ₋₁). As many of its eigenvalues are under x as
there are negative qᵢ (Sturm), and as many equal x as there are zero qᵢ with eᵢ = 0. A zero is passed on as the least
normal float.

In a matrix larger than 4 × 4, each value moves by 2²⁰ floats towards the eigenvalue of its rank, then by 2¹⁹, and so on
down to one, unless it equals it. One that ends within a float of its start goes back there. None may then be under the
one before.

A bidiagonal matrix's singular values are the upper half of the eigenvalues for d = 0 and e = (d₀, e₀, d₁, ...).
"""

import numpy as np

from .reflections import Band
from .routines import Lines, Pointer, Routine, line, step
from .scalars import bits_of, from_bits

_FIRST_STRIDE = 20
_LEAST_NORMAL = 2.0**-1022
_FEW_ROTATIONS = 4  # up to this size there is nothing to gain


@step
def _count(band: Lines, x: Pointer, q: Pointer, under: Pointer, up_to: Pointer, number: int) -> None:
    for k in range(number):
        q[k] = 1.0
        under[k] = up_to[k] = 0.0
    joint = 0.0
    for i in range(band.length):
        diagonal, following = line(band, 0)[i], line(band, 1)[i]
        for k in range(number):
            pivot = (diagonal - x[k]) - joint * (joint / q[k])
            under[k] += pivot < 0
            up_to[k] += (pivot < 0) | ((pivot == 0) & (following == 0))
            q[k] = _LEAST_NORMAL if pivot == 0 else pivot
        joint = following


@Routine
def _refine(band: Lines, values: Pointer, work: Lines) -> None:
    """The values ascend, and are the band's last."""
    number = work.length
    x, under, up_to = line(work, 0), line(work, 1), line(work, 2)
    for k in range(number):
        x[k] = values[k]
    for power in range(_FIRST_STRIDE, -1, -1):
        _count(band, x, line(work, 3), under, up_to, number)
        for k in range(number):
            rank = band.length - number + k
            direction = -1 if under[k] > rank else 1 if up_to[k] <= rank else 0
            if abs(values[k]) >= _LEAST_NORMAL:
                x[k] = from_bits(bits_of(x[k]) + ((direction if x[k] > 0 else -direction) << power))
    for k in range(number):
        if abs(bits_of(x[k]) - bits_of(values[k])) > 1:
            values[k] = x[k]
        if k:
            values[k] = max(values[k], values[k - 1])


def refined_eigenvalues(band: Band, values: np.ndarray) -> np.ndarray:
    count, number = values.shape
    if number > _FEW_ROTATIONS:
        values = values.copy()
        _refine(np.stack(band, 1), values, np.empty((count, 4, number)))
    return values


def refined_singular_values(band: Band, values: np.ndarray) -> np.ndarray:
    count, number = values.shape
    if number <= _FEW_ROTATIONS:
        return values
    beside = np.stack(band, 2).reshape(count, 2 * number)
    return refined_eigenvalues(Band(np.zeros_like(beside), beside), values[:, ::-1])[:, ::-1].copy()
