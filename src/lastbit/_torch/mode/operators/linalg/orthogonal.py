"""QR, its reflections, and least squares."""

import numpy as np
import torch
from torch import Tensor

from . import engine
from .host import (
    Sides,
    are_vectors,
    array_of,
    check,
    columns_of,
    first_zeros,
    for_each,
    from_columns,
    nothing,
    on_host,
    rows_of,
)


@on_host("geqrf")
def _geqrf(x: Tensor) -> tuple[Tensor, Tensor]:
    columns, taus = engine.qr(columns_of(x))
    return from_columns(columns, x), for_each(taus, x)


@on_host("linalg_qr")
def _qr(x: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    found = engine.qr(columns_of(x))
    inner = x.shape[-2] if mode == "complete" else min(x.shape[-2:])
    q = nothing(x) if mode == "r" else from_columns(engine.product_of(found, inner), x)
    return q, from_columns(np.tril(found.vectors[:, :, :inner]), x)


def _reflections(vectors: Tensor, taus: Tensor) -> "engine.Reflections":
    columns = columns_of(vectors)
    return engine.Reflections(columns, array_of(taus).reshape(len(columns), taus.shape[-1]))


@on_host("linalg_householder_product")
def _householder_product(vectors: Tensor, taus: Tensor) -> Tensor:
    return from_columns(engine.product_of(_reflections(vectors, taus), vectors.shape[-1]), vectors)


@on_host("ormqr")
def _ormqr(vectors: Tensor, taus: Tensor, x: Tensor, left: bool = True, transpose: bool = False) -> Tensor:
    """XQ is (QᴴXᴴ)ᴴ."""
    columns = columns_of(x) if left else rows_of(x).conj()
    engine.reflect(columns, _reflections(vectors, taus), adjoint=transpose == left)
    return from_columns(columns, x) if left else for_each(columns.conj(), x)


def _cutoff(x: Tensor, rcond: float | None) -> float:
    """As in LAPACK, a negative one stands for the unit of rounding."""
    eps = torch.finfo(x.dtype).eps
    return eps * max(x.shape[-2:]) if rcond is None else eps / 2 if rcond < 0 else float(rcond)


@on_host("linalg_lstsq")
def _lstsq(x: Tensor, sides: Tensor, rcond: float | None = None, driver: str | None = None) -> tuple[Tensor, ...]:
    """The driver chooses which results there are. The solution is the same for all but an explicit "gels", which takes
    the rank to be full."""
    assumes_rank = driver is not None and driver.lower() == "gels"
    driver = (driver or ("gelsy" if x.is_cpu else "gels")).lower()
    height, width = x.shape[-2:]
    lines = rows_of(x).conj() if height < width else columns_of(x)
    if not assumes_rank and np.isnan(lines).any():
        raise torch.linalg.LinAlgError("torch.linalg.lstsq: the input matrix contains NaN")
    is_zero = ~lines.any((1, 2))
    vectors = are_vectors(sides, x)
    stack = Sides(sides[..., None] if vectors else sides, x.shape[:-2])
    fit = engine.fit(stack.columns, lines, height < width, None if assumes_rank else _cutoff(x, rcond))
    if assumes_rank and sides.numel():  # LAPACK makes an exception for a matrix of zeros
        check(for_each(first_zeros(fit.diagonal) * ~is_zero, x), "torch.linalg.lstsq")
        fit.solutions[is_zero] = 0
    solutions = stack.tensor_of(fit.solutions)
    has_residuals = height > width and driver != "gelsy" and (driver == "gels" or (fit.ranks == width).all())
    return (
        solutions[..., 0] if vectors else solutions,
        stack.tensor_of(fit.residuals[..., None])[..., 0, :] if has_residuals else nothing(x, x.dtype.to_real()),
        nothing(x, torch.int64) if driver == "gels" else for_each(fit.ranks, x),
        for_each(fit.singular_values, x) if driver in ("gelsd", "gelss") else nothing(x, x.dtype.to_real()),
    )
