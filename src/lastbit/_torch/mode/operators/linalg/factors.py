"""LU and Cholesky factors.

The engine takes a pivot that is lost in rounding for zero, so that a singular matrix is found. If a matrix for which
that happens is provably not singular, it is factorised again with no such rule.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...table import exact
from . import engine
from .host import check, for_each, from_columns, on_host, rows_of
from .independence import are_independent

aten = torch.ops.aten


def _noise(x: Tensor) -> float:
    """For float64, the rounding error of one term. Narrower input leaves room for the errors of many."""
    return 2.0**-53 if x.dtype.to_real() is torch.float64 else 2.0**-36


class LU(NamedTuple):
    rows: np.ndarray
    pivots: np.ndarray
    info: np.ndarray

    def tensors(self, matrices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return for_each(self.rows, matrices), for_each(self.pivots, matrices), for_each(self.info, matrices)


def factor(x: Tensor, pivoting: bool = True) -> LU:
    rows = rows_of(x)
    lu = LU(rows, *engine.lu(rows, _noise(x), pivoting))
    failed = np.flatnonzero(lu.info)
    if len(failed):
        matrices = rows_of(x)[failed]
        rows = matrices.copy()
        again = LU(rows, *engine.lu(rows, 0.0, pivoting))
        mended = _regular(matrices[:, :, : min(x.shape[-2:])], again.info)
        for old, new in zip(lu, again, strict=True):
            old[failed[mended]] = new[mended]
    return lu


def _regular(matrices: np.ndarray, info: np.ndarray) -> np.ndarray:
    """The places of those that met no zero pivot, and rightly so."""
    places = np.flatnonzero((info == 0) & np.isfinite(matrices).all((1, 2)))
    return places[are_independent(matrices[places])]


@on_host("linalg_lu_factor_ex")
def _lu_factor(x: Tensor, pivot: bool = True, check_errors: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    factors, pivots, info = factor(x, pivot).tensors(x)
    if check_errors:
        check(info, "torch.linalg.lu_factor_ex")
    return factors, pivots, info


@on_host("linalg_lu")
def _lu(x: Tensor, pivot: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    factors, pivots, _ = factor(x, pivot).tensors(x)
    return aten.lu_unpack(factors, pivots, True, pivot)


exact("lu_unpack")


def _factor_positive(x: Tensor) -> tuple[np.ndarray, np.ndarray]:
    rows = rows_of(x)
    info = engine.cholesky(rows, _noise(x))
    failed = np.flatnonzero(info)
    failed = failed[rows[failed, info[failed] - 1, info[failed] - 1] == 0]  # a negative pivot would be the same again
    if len(failed):
        again = rows_of(x)[failed]
        matrices = _hermitian(again)
        mended = _regular(matrices, engine.cholesky(again, 0.0))
        rows[failed[mended]] = again[mended]
        info[failed[mended]] = 0
    return rows, info


def _hermitian(rows: np.ndarray) -> np.ndarray:
    """What the lower triangles stand for."""
    below = np.tril(rows, -1)
    return below + engine.transposed(below).conj() + np.triu(np.tril(rows)).real


@on_host("linalg_cholesky_ex")
def _cholesky_ex(x: Tensor, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    """The upper factor is the lower one of the transpose, transposed."""
    lines, codes = _factor_positive(x.mT if upper else x)
    info = for_each(codes, x)
    if check_errors:
        check(info, "linalg.cholesky_ex")
    return from_columns(lines, x) if upper else for_each(lines, x), info


@on_host("cholesky")
def _cholesky(x: Tensor, upper: bool = False) -> Tensor:
    triangle, info = _cholesky_ex(x, upper)
    check(info, "cholesky")
    return triangle
