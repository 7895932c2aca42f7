"""Eigenvalues, singular values, pseudo-inverses and the matrix exponential.

A matrix that is not finite is an error where LAPACK's is sure to be one, and otherwise gives NaN.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import compat
from ...table import formula, route
from ..direct import is_followed, is_recorded
from . import engine
from .host import array_of, check, columns_of, for_each, from_columns, nothing, on_host, rows_of

aten = torch.ops.aten
_NAN_IN_SVD = -4  # LAPACK's `info`
# LAPACK has a closed form up to the first size. It finds vectors by another method above the second.
_CLOSED_FORM = 2
_DIVIDED = 25


def _refuse(elements: np.ndarray, x: Tensor, info: int, name: str) -> None:
    if elements.any():
        check(for_each(np.where(elements.any((1, 2)), info, 0).astype(np.int32), x), name)


def _eigenpairs(x: Tensor, upper: bool, with_vectors: bool) -> "engine.Spectrum":
    columns = np.triu(rows_of(x).conj() if upper else columns_of(x))
    size = x.shape[-1]
    if size > _CLOSED_FORM and not (with_vectors and size > _DIVIDED):
        _refuse(np.isnan(columns), x, size - 1, "linalg.eigh")
    return engine.eigh(columns, with_vectors)


@on_host("_linalg_eigh")
def _eigh(x: Tensor, triangle: str = "L", with_vectors: bool = True) -> tuple[Tensor, Tensor]:
    found = _eigenpairs(x, triangle.upper() == "U", with_vectors)
    return for_each(found.values, x), from_columns(found.left, x) if with_vectors else nothing(x)


def _singular_triples(x: Tensor, with_vectors: bool, full: bool = False) -> "engine.Spectrum":
    is_wide = x.shape[-2] < x.shape[-1]
    lines = rows_of(x) if is_wide else columns_of(x)
    _refuse(np.isnan(lines), x, _NAN_IN_SVD, "linalg.svd")
    if with_vectors and min(x.shape[-2:]) > _DIVIDED:
        _refuse(np.isinf(lines), x, 1, "linalg.svd")
    return engine.svd(lines, is_wide, with_vectors, full)


@on_host("_linalg_svd")
def _svd(
    x: Tensor, full: bool = False, with_vectors: bool = True, driver: str | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    left, values, right = _singular_triples(x, with_vectors, full)
    if not with_vectors:
        return nothing(x), for_each(values, x), nothing(x)
    return from_columns(left, x), for_each(values, x), for_each(right.conj(), x)


# Under any dispatch mode torch would find the vectors too, in case a derivative needs them.


@route("linalg_svdvals.default", complex=True)
def _singular_values(x: Tensor, driver: str | None = None) -> Tensor:
    return NotImplemented if _needs_vectors(x) else aten._linalg_svd(x, False, False, driver=driver)[1]


@route("linalg_eigvalsh.default", complex=True)
def _eigenvalues(x: Tensor, UPLO: str = "L") -> Tensor:
    return NotImplemented if _needs_vectors(x) else aten._linalg_eigh(x, UPLO, False)[0]


def _needs_vectors(x: Tensor) -> bool:
    return is_recorded([x]) or is_followed([x])


@route("linalg_matrix_rank", every_form=True, complex=True)
def _rank_into(*args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
    """Under any dispatch mode torch would leave `out` unwritten."""
    if out is None:
        return NotImplemented
    ranks = aten.linalg_matrix_rank(*args, **kwargs)
    return out.resize_(ranks.shape).copy_(ranks)


@on_host("linalg_pinv.atol_rtol_tensor")
def _pinv(x: Tensor, atol: Tensor | None = None, rtol: Tensor | None = None, hermitian: bool = False) -> Tensor:
    """As in torch, a positive `atol` switches off the default `rtol`."""

    def for_each_matrix(tolerance: Tensor) -> np.ndarray:
        return np.broadcast_to(array_of(tolerance), x.shape[:-2]).reshape(-1)

    absolute = np.zeros(1) if atol is None else for_each_matrix(atol)
    default = np.where(absolute > 0, 0.0, torch.finfo(x.dtype).eps * max(x.shape[-2:]))
    found = _eigenpairs(x, False, True) if hermitian else _singular_triples(x, True)
    return from_columns(engine.pseudo_inverse(found, absolute, default if rtol is None else for_each_matrix(rtol)), x)


@formula("linalg_matrix_exp", complex=True)
def _matrix_exp(x: Tensor) -> Tensor:
    if x.shape[-2:] == (1, 1):
        return x.exp()
    return compat.outside_modes(lambda: for_each(engine.matrix_exp(rows_of(x)), x))
