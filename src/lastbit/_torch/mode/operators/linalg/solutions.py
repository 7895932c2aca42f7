"""Inverses, and the solutions of square systems. XA = B is solved as AᵀXᵀ = Bᵀ."""

import numpy as np
import torch
from torch import Tensor

from ... import compat
from ...table import formula
from ..common import in_float32
from . import engine
from .factors import factor
from .host import Sides, are_vectors, check, columns_of, first_zeros, for_each, from_columns, on_host, rows_of

# For such systems in float32, a matrix product for each row is the quicker route. No result depends on these.
_FEW_ROWS = 128
_MANY_SIDES = 8192


@on_host("linalg_inv_ex")
def _inverse(x: Tensor, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    lu = factor(x)
    info = for_each(lu.info, x)
    if check_errors:
        check(info, "linalg.inv_ex")
    return from_columns(engine.invert_from_lu(lu.rows, lu.pivots), x), info


@on_host("_linalg_solve_ex")
def _solve(x: Tensor, sides: Tensor, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    """From the factors in float64, and not from the rounded ones that it returns for the backward pass."""
    lu = factor(x)
    vectors = are_vectors(sides, x)
    sides = sides[..., None] if vectors else sides
    stack = Sides(sides if left else sides.mT, x.shape[:-2])
    engine.solve_from_lu(stack.columns, lu.rows if left else engine.transposed(lu.rows), lu.pivots, transposed=not left)
    factors, pivots, info = lu.tensors(x)
    if check_errors:
        check(info, "torch.linalg.solve_ex")
    solutions = stack.tensor_of(stack.columns)
    solutions = solutions if left else solutions.mT
    return solutions[..., 0] if vectors else solutions, factors, pivots, info


@on_host("linalg_lu_solve")
def _lu_solve(factors: Tensor, pivots: Tensor, sides: Tensor, left: bool = True, adjoint: bool = False) -> Tensor:
    is_transposed = left == adjoint
    lines = columns_of(factors) if is_transposed else rows_of(factors)
    swaps = pivots.to("cpu", copy=True).contiguous().numpy().reshape(lines.shape[:2])
    if swaps.size and not 1 <= swaps.min() <= swaps.max() <= lines.shape[1]:
        raise RuntimeError(f"the pivots must lie between 1 and {lines.shape[1]}; pass those that lu_factor gave")
    stack = Sides(sides if left else sides.mT, factors.shape[:-2])
    engine.solve_from_lu(stack.columns, lines.conj() if adjoint else lines, swaps, is_transposed)
    solutions = stack.tensor_of(stack.columns)
    return solutions if left else solutions.mT


def _lower_rows(triangle: Tensor, upper: bool) -> np.ndarray:
    """Those of L, from either factor of LLᴴ."""
    return columns_of(triangle).conj() if upper else rows_of(triangle)


@on_host("cholesky_solve")
def _cholesky_solve(sides: Tensor, triangle: Tensor, upper: bool = False) -> Tensor:
    rows = _lower_rows(triangle, upper)
    stack = Sides(sides, triangle.shape[:-2])
    engine.substitute(stack.columns, rows, upper=False)
    engine.substitute(stack.columns, engine.transposed(rows).conj(), upper=True)
    return stack.tensor_of(stack.columns)


@on_host("cholesky_inverse")
def _cholesky_inverse(triangle: Tensor, upper: bool = False) -> Tensor:
    """⟦L⁻ᴴL⁻¹⟧, which is exactly Hermitian."""
    rows = _lower_rows(triangle, upper)
    check(for_each(first_zeros(rows.diagonal(0, 1, 2)), triangle), "cholesky_inverse")
    columns = engine.identities(rows.shape, rows.dtype)
    engine.substitute(columns, rows, upper=False)
    return for_each(engine.inner_products(columns, columns, conjugate=True), triangle)


def _substitute_on_host(triangle: Tensor, sides: Tensor, upper: bool, unit: bool) -> Tensor:
    stack = Sides(sides, triangle.shape[:-2])
    engine.substitute(stack.columns, rows_of(triangle), upper, unit, narrow=sides.dtype is torch.float32)
    return stack.tensor_of(stack.columns, keep_zeros=True)


def _substitute_by_rows(triangle: Tensor, sides: Tensor, upper: bool, unit: bool) -> Tensor:
    """The same bits for real numbers, from one matrix product for each row."""
    triangle, sides = triangle.resolve_neg(), sides.resolve_neg()
    size = sides.shape[-2]
    out = sides.new_empty(*torch.broadcast_shapes(triangle.shape[:-2], sides.shape[:-2]), *sides.shape[-2:])
    for i in reversed(range(size)) if upper else range(size):
        row, known = slice(i, i + 1), slice(i + 1, None) if upper else slice(i)
        rest = sides[..., row, :] - triangle[..., row, known] @ out[..., known, :]
        out[..., row, :] = rest if unit else rest / triangle[..., row, row]
    return out


@formula("linalg_solve_triangular", complex=True)
@in_float32
def _solve_triangular(
    triangle: Tensor, sides: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """This alone rounds each step to float32, for real input that is no wider."""
    if not left:
        return _solve_triangular(triangle.mT, sides.mT, not upper, True, unitriangular).mT
    size = sides.shape[-2]
    if triangle.shape[-2:] != (size, size):
        raise ValueError(f"a matrix of {triangle.shape} does not fit right-hand sides of {sides.shape}")
    is_broad = sides.dtype is torch.float32 and size <= _FEW_ROWS and sides.numel() > _MANY_SIDES * size
    if not sides.is_complex() and (is_broad or not sides.is_cpu):
        return _substitute_by_rows(triangle, sides, upper, unitriangular)
    return compat.outside_modes(_substitute_on_host, triangle, sides, upper, unitriangular)


@formula("triangular_solve", complex=True)
def _triangular_solve(
    sides: Tensor, triangle: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    solutions = _solve_triangular(
        triangle.mT if transpose else triangle, sides, upper != transpose, True, unitriangular
    )
    return solutions, triangle.expand(*solutions.shape[:-2], -1, -1).clone()
