"""LU and Cholesky factors.

LU is Crout's, with partial pivoting. Column j takes cᵢ = ⟦aᵢⱼ − Σ lᵢₖuₖⱼ⟧, over k < min(i, j). Those above the diagonal
are U's. Of the others, the first with the largest `size` is the pivot, and lᵢⱼ = cᵢ / pivot unless that is zero.

Cholesky takes cᵢ = ⟦aᵢⱼ − Σ lᵢₖl̄ⱼₖ⟧ over k < j, and then lⱼⱼ = √cⱼ and lᵢⱼ = cᵢ / lⱼⱼ. It stops at the first cⱼ that is
not positive, and leaves that on the diagonal.

An exact sum keeps the rounding errors of its terms, so that two equal rows would leave a tiny pivot and no error.
So a candidate for the pivot counts as zero if its size is under `noise` times that of one of its terms. For Cholesky
that term is aⱼⱼ. The mode passes 2⁻⁵³ for float64 input, and 2⁻³⁶ for narrower.
"""

import math

import numpy as np

from .routines import Lines, Pointer, Routine, line, step
from .scalars import quotient, shrunk, size
from .stacks import require_square
from .sums import dot
from .vectors import exchange

_COLUMNS_AT_ONCE = 16  # for the cache: no result depends on it


@step
def _is_noise(candidate: float, row: Pointer, column: Pointer, count: int, noise: float) -> bool:
    for k in range(count):  # noqa: SIM110  (Numba has no generators)
        if candidate < noise * size(row[k]) * size(column[k]):
            return True
    return False


@step
def _choose_pivot(rows: Lines, column: Pointer, j: int, noise: float, pivoting: int) -> int:
    """It sets the candidates that are noise to zero."""
    largest = 0.0
    for k in range(j):
        largest = max(largest, size(column[k]))
    suspect = 4 * noise * largest if pivoting else math.inf  # as pivoting keeps L's elements small
    best = j
    for i in range(j, rows.number):
        if 0 < size(column[i]) < suspect and _is_noise(size(column[i]), line(rows, i), column, j, noise):
            column[i] = 0
        if pivoting and size(column[i]) > size(column[best]):
            best = i
    return best


@Routine
def _factor(rows: Lines, column: Pointer, pivots: Pointer, info: Pointer, noise: float, pivoting: int) -> None:
    for j in range(rows.length):
        for i in range(rows.number):
            column[i] = -dot(-line(rows, i)[j], line(rows, i), column, min(i, j), False)
        if j < rows.number:
            best = _choose_pivot(rows, column, j, noise, pivoting)
            pivots[j] = best + 1
            column[j], column[best] = column[best], column[j]
            exchange(line(rows, j), line(rows, best), rows.length)
            if column[j] == 0 and info[0] == 0:
                info[0] = j + 1
        for i in range(rows.number):
            line(rows, i)[j] = quotient(column[i], column[j]) if i > j and column[j] != 0 else column[i]


def lu(rows: np.ndarray, noise: float, pivoting: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """Overwrite matrices with their L and U. Returns LAPACK's pivots and `info`, which count from 1."""
    count, height, width = rows.shape
    pivots, info = np.empty((count, min(height, width)), np.int32), np.zeros(count, np.int32)
    _factor(rows, np.empty((count, height), rows.dtype), pivots, info, noise, pivoting)
    return pivots, info


@Routine
def _factor_positive(rows: Lines, info: Pointer, noise: float) -> None:
    for i in range(rows.number):
        for j in range(i + 1, rows.length):
            line(rows, i)[j] = 0
    for first in range(0, rows.number, _COLUMNS_AT_ONCE):
        last = first + _COLUMNS_AT_ONCE
        for i in range(first, rows.number):
            row = line(rows, i)
            for j in range(first, min(last, i + 1)):
                rest = -dot(-row[j], line(rows, j), row, j, True)
                if j < i:
                    row[j] = shrunk(rest, line(rows, j)[j].real)
                elif rest.real > 0 and rest.real >= noise * row[j].real:
                    row[j] = math.sqrt(rest.real)
                else:
                    row[j] = 0.0 if rest.real > 0 else rest.real
                    info[0] = j + 1
                    last = j
        if info[0]:
            return


def cholesky(rows: np.ndarray, noise: float) -> np.ndarray:
    """Overwrite matrices, of which only the lower triangles count, with their L. Returns LAPACK's `info`."""
    require_square(rows)
    info = np.zeros(len(rows), np.int32)
    _factor_positive(rows, info, noise)
    return info
