"""Solves triangular systems, and others from their factors.

xᵢ = (bᵢ − ⟦Σ tᵢₖxₖ⟧) / tᵢᵢ, over the xₖ that are known. A sum of zero is +0. With `narrow`, which is for real numbers,
the sum, the difference and the quotient are each rounded to float32 instead.
"""

import math

import numpy as np

from .routines import Lines, Number, Pointer, Routine, after, for_complex, in_shares, line, step
from .scalars import bits_of, from_bits, quotient, size, zero_like
from .stacks import identities, require_square
from .sums import dot
from .vectors import exchange

_COLUMNS_AT_ONCE = 16  # for the cache: no result depends on it
_BELOW_A_TIE = (1 << 28) - 1  # these bits of a float64 are zero if it lies halfway between two float32s


@for_complex(lambda side, row, known, count, diagonal: side)
def _narrow_step(side: Number, row: Pointer, known: Pointer, count: int, diagonal: Number) -> Number:
    total = dot(0.0, row, known, count, False)
    if bits_of(total) & _BELOW_A_TIE == 0 and total != np.float32(total):  # then what was rounded away decides
        lost = dot(-total, row, known, count, False)
        if lost != 0:
            total = from_bits(bits_of(total) + (1 if (lost > 0) == (total > 0) else -1))
    return np.float64((np.float32(side) - (np.float32(total) + np.float32(0))) / np.float32(diagonal))


@step
def _keeps_zeros(rows: Lines, unit: int) -> bool:
    """Whether the lower triangle makes no NaN of zeros."""
    keeps = True
    for i in range(rows.number):
        keeps &= unit != 0 or size(line(rows, i)[i]) > 0
        for k in range(i + 1):
            keeps &= size(line(rows, i)[k]) < math.inf
    return keeps


@step
def _leading_zeros(columns: Lines, first: int, last: int) -> int:
    for i in range(columns.length):
        for j in range(first, last):
            if line(columns, j)[i] != 0:
                return i
    return columns.length


@Routine
def _substitute(columns: Lines, rows: Lines, upper: int, unit: int, narrow: int) -> None:
    n = rows.number
    # An inverse has many zeros at the top of its columns, which stay zeros, and may be left out of the sums.
    skipping = not upper and columns.number > _COLUMNS_AT_ONCE and _keeps_zeros(rows, unit)
    for first in range(0, columns.number, _COLUMNS_AT_ONCE):
        last = min(first + _COLUMNS_AT_ONCE, columns.number)
        skipped = _leading_zeros(columns, first, last) if skipping else 0
        for done in range(n):
            i = n - 1 - done if upper else done
            start = i + 1 if upper else min(skipped, i)
            count = n - start if upper else i - start
            row = after(line(rows, i), start)
            zero = zero_like(line(rows, i)[i])
            diagonal = zero + 1 if unit else line(rows, i)[i]
            for j in range(first, last):
                x = line(columns, j)
                if narrow:
                    x[i] = _narrow_step(x[i], row, after(x, start), count, diagonal)
                else:
                    x[i] = quotient(x[i] - (dot(zero, row, after(x, start), count, False) + zero), diagonal)


def substitute(columns: np.ndarray, rows: np.ndarray, upper: bool, unit: bool = False, narrow: bool = False) -> None:
    """Overwrite right-hand sides with the solutions for one triangle of each matrix, which has ones on its diagonal
    if `unit`."""
    require_square(rows)
    if columns.shape[2] != rows.shape[2]:
        raise ValueError(f"a matrix of size {rows.shape[2]} does not fit right-hand sides of {columns.shape[2]}")
    in_shares(lambda share: _substitute(columns[:, share], rows, upper, unit, narrow), columns, columns.shape[1])


@Routine
def _swap(columns: Lines, pivots: Pointer, backwards: int) -> None:
    for j in range(columns.number):
        x = line(columns, j)
        for done in range(columns.length):
            i = columns.length - 1 - done if backwards else done
            x[i], x[pivots[i] - 1] = x[pivots[i] - 1], x[i]


def solve_from_lu(columns: np.ndarray, factors: np.ndarray, pivots: np.ndarray, transposed: bool = False) -> None:
    """Overwrite right-hand sides with the solutions for PLU, or for its transpose. The factors are rows, or for the
    transpose columns. The pivots must be within the matrix."""
    if pivots.shape[1] != columns.shape[2]:
        raise ValueError(f"{pivots.shape[1]} pivots do not fit right-hand sides of {columns.shape[2]}")
    if not transposed:
        _swap(columns, pivots, False)
    substitute(columns, factors, upper=False, unit=not transposed)
    substitute(columns, factors, upper=True, unit=transposed)
    if transposed:
        _swap(columns, pivots, True)


@Routine
def _swap_lines(columns: Lines, pivots: Pointer) -> None:
    for i in range(columns.number - 1, -1, -1):
        exchange(line(columns, i), line(columns, pivots[i] - 1), columns.length)


def invert_from_lu(factors: np.ndarray, pivots: np.ndarray) -> np.ndarray:
    """The columns that `solve_from_lu` gives for the identity. They are found in the order that keeps zeros on top."""
    columns = identities(factors.shape, factors.dtype)
    substitute(columns, factors, upper=False, unit=True)
    substitute(columns, factors, upper=True)
    _swap_lines(columns, pivots)
    return columns
