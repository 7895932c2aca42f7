"""Eigenvalues of Hermitian matrices, and singular values, with their vectors.

A matrix is scaled by a power of two, reduced to a band (reflections.py), and made diagonal (rotations.py). Its values
are then refined (bisection.py), and are the same with or without the vectors. For singular values, a wide matrix is
transposed, and a tall one is first replaced by the R of its QR.

An eigenvector, or a left singular vector, is turned so that its largest element is real and positive. That is the
first of those whose moduli are largest as float32s. Each vector v then becomes v − ½⟦vᴴv − 1⟧·v, which has length 1.
A matrix with an infinity or NaN has NaN for its values and their vectors.
"""

import math
from typing import NamedTuple

import numpy as np

from .bisection import refined_eigenvalues, refined_singular_values
from .reflections import Band, bidiagonalize, product_of, qr, reflect, tridiagonalize
from .rotations import SCALE, diagonalize_bidiagonal, diagonalize_symmetric
from .routines import Lines, Number, Pointer, Routine, in_shares, line, step
from .scalars import exponent_of, hypotenuse, larger_part, power_of_two, scaled, shrunk, zero_like
from .stacks import identities, require_square
from .sums import dot
from .vectors import LANES, subtract_multiple

_CACHED_FLOATS = 1 << 20
_NARROWEST_STRIP = 256


class Spectrum(NamedTuple):
    """Matrices as left·diag(values)·rightᴴ. The vectors are lines, of length 0 if they were not asked for."""

    left: np.ndarray
    values: np.ndarray
    right: np.ndarray


@Routine
def _normalize(lines: Lines, factor: Pointer) -> None:
    """A matrix that is not finite becomes zeros, with a factor of NaN."""
    largest = 0.0
    is_finite = True
    for j in range(lines.number):
        for i in range(lines.length):
            x = line(lines, j)[i]
            largest = max(largest, larger_part(x))
            is_finite &= x - x == 0
    factor[0] = power_of_two(SCALE - exponent_of(largest)) if is_finite else math.nan
    for j in range(lines.number):
        for i in range(lines.length):
            line(lines, j)[i] = scaled(line(lines, j)[i], factor[0]) if is_finite else 0


@step
def _turn_to_unit(vector: Pointer, length: int, turn: Number) -> None:
    for i in range(length):
        vector[i] *= turn
    # The square of the norm is 1 + excess, which is so near 1 that its root is 1 + excess / 2.
    excess = dot(zero_like(turn) - 1, vector, vector, length, True).real
    subtract_multiple(zero_like(turn) + excess / 2, vector, vector, length)


@Routine
def _finish(left: Lines, right: Lines, values: Pointer, count: int, factor: Pointer) -> None:
    """Undo `_normalize`, and turn the vectors."""
    for j in range(count):
        values[j] /= factor[0]
        if left.length == 0:
            continue
        vector = line(left, j)
        best, largest = 0, 0.0
        for i in range(left.length):
            modulus = hypotenuse(vector[i].real, vector[i].imag)
            if np.float32(modulus) > np.float32(largest):
                best, largest = i, modulus
        turn = shrunk(vector[best].conjugate(), math.nan if math.isnan(factor[0]) else largest)
        _turn_to_unit(vector, left.length, turn)
        vector[best] = vector[best].real
        _turn_to_unit(line(right, j), right.length, turn)


def _strip_width(lines: int) -> int:
    """How many floats of each line to rotate at once, so that they stay in the cache. No result depends on it."""
    return max(_CACHED_FLOATS // (lines + 1) // LANES * LANES, _NARROWEST_STRIP)


def _diagonalize(routine: Routine, band: Band, *vectors: np.ndarray) -> np.ndarray:
    """The values. Each strip of the vectors finds the rotations anew, which costs little beside applying them."""
    floats = [x.view(np.float64) for x in vectors]
    _, number, length = floats[0].shape
    width = _strip_width(number * len(floats))
    results = []

    def task(share: slice) -> None:
        for start in range(share.start, max(share.stop, 1), width):
            own = Band(band.diagonal.copy(), band.beside.copy())
            routine(*own, *(x[:, :, start : min(start + width, share.stop)] for x in floats))
        results.append(own)

    in_shares(task, floats[0], length)
    if results[0].beside.any():
        raise RuntimeError("the rotations failed to converge, which is a fault of lastbit's; please report the matrix")
    return results[0].diagonal


@Routine
def _mirror(columns: Lines) -> None:
    for j in range(columns.number):
        line(columns, j)[j] = line(columns, j)[j].real
        for i in range(j):
            line(columns, j)[i] = line(columns, i)[j].conjugate()


def _no_vectors(stack: np.ndarray, number: int) -> np.ndarray:
    return np.empty((len(stack), number, 0), stack.dtype)


def eigh(columns: np.ndarray, with_vectors: bool) -> Spectrum:
    """Of matrices of which only the lower triangles count. It overwrites them."""
    require_square(columns)
    count, n, _ = columns.shape
    factors = np.empty(count)
    _mirror(columns)
    _normalize(columns, factors)
    reflections, band = tridiagonalize(columns)
    vectors = product_of(reflections, n, border=1) if with_vectors and n else _no_vectors(columns, n)
    values = refined_eigenvalues(band, _diagonalize(diagonalize_symmetric, band, vectors))
    _finish(vectors, _no_vectors(columns, n), values, n, factors)
    return Spectrum(vectors, values, vectors)


def _square_svd(columns: np.ndarray, with_vectors: bool) -> Spectrum:
    n = columns.shape[1]
    from_left, band, from_right = bidiagonalize(columns)
    left = right = _no_vectors(columns, n)
    if with_vectors and n:
        left, right = product_of(from_left, n), product_of(from_right, n, border=1)
    values = _diagonalize(diagonalize_bidiagonal, band, left, right)
    return Spectrum(left, refined_singular_values(band, values), right)


def _tall_svd(columns: np.ndarray, with_vectors: bool, full: bool) -> Spectrum:
    count, width, height = columns.shape
    if height == width:
        return _square_svd(columns, with_vectors)
    reflections = qr(columns)
    of_triangle = _square_svd(np.tril(columns[:, :, :width]), with_vectors)
    if not with_vectors:
        return of_triangle
    left = identities((count, height if full else width, height), columns.dtype)
    left[:, :width, :width] = of_triangle.left
    reflect(left, reflections)
    return of_triangle._replace(left=left)


def svd(lines: np.ndarray, are_rows: bool, with_vectors: bool, full: bool = False) -> Spectrum:
    """Of tall or square matrices by their columns, or of wide ones by their rows. It overwrites them. With `full`,
    the longer vectors are completed to a basis."""
    factors = np.empty(len(lines))
    _normalize(lines, factors)
    left, values, right = _tall_svd(lines, with_vectors, full)
    if are_rows:
        left, right = right.conj(), left.conj()
    _finish(left, right, values, lines.shape[1], factors)
    return Spectrum(left, values, right)
