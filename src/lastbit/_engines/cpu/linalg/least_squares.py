"""Pseudo-inverses, and the shortest solutions of least squares.

A pseudo-inverse is ⟦Σ (v / σ)·uᴴ⟧, over the singular values σ that exceed a threshold.

Least squares takes the QR of A, or of Aᴴ if that is taller, which leaves a square triangle. The rank is how many of
the triangle's singular values exceed `cutoff` times the largest. With full rank it is solved by substitution, and
otherwise by ⟦V·(⟦Uᴴb⟧ / σ)⟧.
"""

from typing import NamedTuple

import numpy as np

from .products import inner_products
from .reflections import qr, reflect
from .spectra import Spectrum, svd
from .stacks import transposed
from .substitution import substitute


class Fit(NamedTuple):
    """`residuals` holds ⟦Σ|b − Ax|²⟧ for each right-hand side of a tall matrix with full rank."""

    solutions: np.ndarray
    residuals: np.ndarray
    ranks: np.ndarray
    singular_values: np.ndarray
    diagonal: np.ndarray  # of the triangle


def _exceeding(values: np.ndarray, absolute: np.ndarray | float, relative: np.ndarray | float) -> np.ndarray:
    sizes = np.abs(values)
    with np.errstate(all="ignore"):
        return sizes > np.maximum(absolute, relative * sizes.max(1, initial=0))[:, None]


def _divided(lines: np.ndarray, values: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """With each line's kth number divided by the kth value if that is kept, and else by infinity."""
    lines = np.array(lines, order="C")
    parts = lines.view(np.float64).reshape(*lines.shape, lines.itemsize // 8)
    with np.errstate(all="ignore"):
        parts /= np.where(kept, values, np.inf)[:, None, :, None]
    return lines


def pseudo_inverse(spectrum: Spectrum, absolute: np.ndarray, relative: np.ndarray) -> np.ndarray:
    """Its columns. The threshold is the greater of `absolute`, and `relative` times the largest value."""
    kept = _exceeding(spectrum.values, absolute, relative)
    right = _divided(spectrum.right.transpose(0, 2, 1), spectrum.values, kept)
    return inner_products(spectrum.left.transpose(0, 2, 1), right, conjugate=True)


def _shortest(sides: np.ndarray, columns: np.ndarray, kept: np.ndarray) -> np.ndarray:
    left, values, right = svd(columns, are_rows=False, with_vectors=True)
    weights = inner_products(left, sides, conjugate=True).transpose(0, 2, 1)
    return inner_products(_divided(weights, values, kept), right.transpose(0, 2, 1))


def fit(sides: np.ndarray, lines: np.ndarray, is_wide: bool, cutoff: float | None) -> Fit:
    """`lines` are the columns of A, or if it is wide, of Aᴴ. With no cutoff, the rank is taken to be full. It
    overwrites both stacks."""
    count, short, long = lines.shape
    reflections = qr(lines)
    triangle = np.tril(lines[:, :, :short])  # the columns of R
    if is_wide:
        rows = triangle.conj()
    else:
        rows = transposed(triangle)
        reflect(sides, reflections, adjoint=True)
    missed = sides[:, :, short:].reshape(count * sides.shape[1], 1, sides.shape[2] - short)
    residuals = inner_products(missed, missed, conjugate=True).real.reshape(sides.shape[:2])
    solutions = np.zeros((count, sides.shape[1], long if is_wide else short), sides.dtype)
    solutions[:, :, :short] = sides[:, :, :short]
    substitute(solutions[:, :, :short], rows, upper=not is_wide)
    values = np.empty((count, 0))
    kept = np.ones((count, short), bool)
    if cutoff is not None:
        values = svd(triangle.copy(), are_rows=False, with_vectors=False).values
        kept = _exceeding(values, 0.0, cutoff)
        if (lacking := ~kept.all(1)).any():
            columns = transposed(rows[lacking])
            solutions[lacking, :, :short] = _shortest(sides[lacking, :, :short], columns, kept[lacking])
    if is_wide:
        reflect(solutions, reflections)
    return Fit(solutions, residuals, kept.sum(1), values, triangle.diagonal(0, 1, 2))
