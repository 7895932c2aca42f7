"""LU and Cholesky factors, and determinants."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....._operations.functions import Function
from ...table import exact, route
from . import engine
from .host import check, columns_of, for_each, from_columns, on_host, rows_of

aten = torch.ops.aten
_LOG = Function("float64", "log")
_LOG_OF_TWO = 0.6931471805599453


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
    return LU(rows, *engine.lu(rows, _noise(x), pivoting))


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


@on_host("linalg_cholesky_ex")
def _cholesky_ex(x: Tensor, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    """The upper factor is the lower one of the transpose, transposed."""
    lines = columns_of(x) if upper else rows_of(x)
    info = for_each(engine.cholesky(lines, _noise(x)), x)
    if check_errors:
        check(info, "linalg.cholesky_ex")
    return from_columns(lines, x) if upper else for_each(lines, x), info


@on_host("cholesky")
def _cholesky(x: Tensor, upper: bool = False) -> Tensor:
    triangle, info = _cholesky_ex(x, upper)
    check(info, "cholesky")
    return triangle


def _determinants(x: Tensor) -> tuple["engine.Determinants", Tensor, Tensor]:
    """With the factors and pivots that torch's derivatives expect: for a contiguous real matrix, its transpose's."""
    lu = factor(x)
    saved = factor(x.mT) if x.is_contiguous() and not x.is_complex() else lu
    return engine.multiply_diagonals(lu.rows, lu.pivots), for_each(saved.rows, x), for_each(saved.pivots, x)


@on_host("_linalg_det")
def _det(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    found, factors, pivots = _determinants(x)
    return for_each(found.values, x), factors, pivots


@on_host("_linalg_slogdet")
def _slogdet(x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    found, factors, pivots = _determinants(x)
    logarithms = _LOG(found.moduli) + found.exponents * _LOG_OF_TWO
    return for_each(found.signs, x), for_each(logarithms, x), factors, pivots


# So that a gradient does not depend on the layout, autograd sees every matrix laid out by columns.


@route("linalg_det.default")
def _det_by_columns(x: Tensor) -> Tensor:
    return aten._linalg_det(x.mT.contiguous().mT)[0] if x.ndim > 1 else NotImplemented


@route("linalg_slogdet.default")
def _slogdet_by_columns(x: Tensor) -> tuple[Tensor, Tensor]:
    return aten._linalg_slogdet(x.mT.contiguous().mT)[:2] if x.ndim > 1 else NotImplemented
