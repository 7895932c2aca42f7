"""Matrix products. A form that adds a term rounds the product first, so that it agrees with `matmul` and `add`.

Each part of a complex result is one exact sum of real products, rounded once.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ...._operations.products import Product
from .. import compat
from ..arguments import is_inexact
from ..table import formula, rounded, route
from .common import as_real, composite, dtype_name, kernel, narrow, pointwise, positive_zeros, widen

_product = lru_cache(Product)
# About the most bytes of a matrix that are copied to float64 at once. No result depends on it.
_WIDENED = 1 << 20
_MATRICES = "mk", "kn", "mn"
_BATCHES = "bmk", "bkn", "bmn"
_VECTORS = "k", "k", ""


def _multiply(labels: tuple[str, str, str], x: Tensor, y: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if x.dtype is not y.dtype or x.device != y.device or (x.ndim, y.ndim) != (len(labels[0]), len(labels[1])):
        raise ValueError(
            f"cannot multiply {x.dtype} of {x.shape} on {x.device} by {y.dtype} of {y.shape} on {y.device}"
        )
    if x.is_complex() and dtype is None:
        return _multiply_complex(x, y)
    return positive_zeros(kernel(_product(dtype_name(dtype or x.dtype), *labels), x, y))


def _multiply_complex(x: Tensor, y: Tensor) -> Tensor:
    """As a real product, in which each number of the smaller operand becomes a 2 × 2 matrix."""
    if y.ndim == 1:
        return _multiply_complex(torch.atleast_2d(x), y.unsqueeze(1)).view(x.shape[:-1])
    if x.numel() < y.numel():
        return _multiply_complex(y.mT, x.mT).mT.clone(memory_format=torch.contiguous_format)
    # Each row has its numbers' parts in turn. Any copy follows the order of memory.
    rows = as_real(x.contiguous()).flatten(-2) if x.stride(-2) != 1 else as_real(x).movedim(-3, -1).flatten(-3, -2).mT
    y = y.resolve_conj()
    columns = as_real(torch.stack([y, torch.complex(-y.imag, y.real)], -2).contiguous())
    out = _multiply(_MATRICES if x.ndim == 2 else _BATCHES, rows, columns.flatten(-2).flatten(-3, -2))
    return out.view(x.dtype) if out.numel() else x.new_empty(*x.shape[:-1], y.shape[-1])


for _name, _labels in {
    "mm": _MATRICES,
    "bmm": _BATCHES,
    "mv": ("mk", "k", "m"),
    "dot": _VECTORS,
}.items():
    rounded(_name, complex=True)(partial(_multiply, _labels))


@rounded("vdot", complex=True)
def _conjugate_dot(x: Tensor, y: Tensor) -> Tensor:
    return _multiply(_VECTORS, x.conj(), y)


def _plus(
    multiply: Callable[..., Tensor],
    term: Tensor,
    x: Tensor,
    y: Tensor,
    dtype: torch.dtype | None = None,
    beta: complex = 1,
    alpha: complex = 1,
) -> Tensor:
    """`linear` takes no factors, so with those the product may stay in float32. With a beta of 0 the term may be NaN,
    and as in BLAS, with an alpha of 0 a product of matrices may be."""
    if x.dtype is not y.dtype or term.dtype not in (x.dtype, dtype):
        raise ValueError(f"cannot add {term.dtype} to a product of {x.dtype} and {y.dtype}")
    term = term.resolve_conj()
    if alpha == 1 and beta == 1 and dtype is None:
        return multiply(x, y).add_(term)
    total = multiply(widen(x), widen(y))
    term = widen(term).expand_as(total)
    if alpha == 0 and multiply is not torch.outer:
        total.nan_to_num_(0)
    if x.shape[-1]:  # a sum of no terms is 0, whatever its factor
        total.mul_(alpha)
    return narrow(total.add_(term, alpha=beta) if beta else total, dtype or x.dtype)


def _summed_over_batch(x: Tensor, y: Tensor) -> Tensor:
    if x.shape[0] != y.shape[0]:
        raise ValueError(f"the batches of {x.shape} and {y.shape} differ")
    return torch.mm(x.transpose(0, 1).flatten(1), y.flatten(0, 1))


def _linear(bias: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return _multiply(_MATRICES, x, y).add_(bias)


@formula("addmm", complex=True)
def _add_to_product(term: Tensor, x: Tensor, y: Tensor, *args: Any, **factors: Any) -> Tensor:
    """A linear layer's one addition is exact as it is, and so is spared the dispatcher."""
    if not (args or factors) and term.dtype is x.dtype and not term.is_complex():
        return compat.outside_modes(_linear, term, x, y)
    return _plus(torch.mm, term, x, y, *args, **factors)


formula("baddbmm", complex=True)(partial(_plus, torch.bmm))
formula("addmv", complex=True)(partial(_plus, torch.mv))
formula("addbmm", complex=True)(partial(_plus, _summed_over_batch))
pointwise("addr", complex=True)(partial(_plus, torch.outer))


@rounded("_int_mm", integers=True, exact_if=lambda x, y, **_: not x.is_cpu)
def _product_of_bytes(x: Tensor, y: Tensor) -> Tensor:
    """On a CPU without VNNI instructions, torch's kernel saturates. float64 holds each partial sum exactly."""
    if x.dtype not in (torch.int8, torch.uint8) or y.dtype is not torch.int8:
        raise ValueError(f"cannot multiply {x.dtype} by {y.dtype} as bytes")
    out = x.new_empty(len(x), y.shape[-1], dtype=torch.int32)
    rows = x.double()
    step = max(_WIDENED // max(len(y), 1), 1)
    for start in range(0, max(y.shape[-1], 1), step):
        columns = slice(start, start + step)
        out[:, columns] = torch.mm(rows, y[:, columns].double()).long()
    return out


@pointwise("linalg_cross", complex=True)
def _cross(x: Tensor, y: Tensor, dim: int = -1) -> Tensor:
    if x.ndim != y.ndim or (x.shape[dim], y.shape[dim]) != (3, 3):
        raise ValueError(f"shapes {x.shape} and {y.shape} have no cross product")
    return x.roll(-1, dim) * y.roll(1, dim) - x.roll(1, dim) * y.roll(-1, dim)


@formula("_grouped_mm")
def _grouped_product(
    x: Tensor, y: Tensor, ends: Tensor | None = None, bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """A product for each expert. Rows or columns beyond the last group are zero."""
    if bias is not None or dtype not in (None, x.dtype):
        raise ValueError("a grouped product takes no bias, and keeps its dtype")
    if ends is None:
        return torch.bmm(x, y)
    groups = [slice(*span) for span in pairwise([0, *ends.tolist()])]
    if x.ndim == y.ndim == 2:
        return torch.stack([torch.mm(x[:, group], y[group]) for group in groups])
    out = x.new_zeros(x.shape[-2], y.shape[-1])
    for group, matrix in zip(groups, y if x.ndim == 2 else x, strict=True):
        if x.ndim == 2:
            out[group] = torch.mm(x[group], matrix)
        else:
            out[:, group] = torch.mm(matrix, y[:, group])
    return out


# transformers' stand-in for it on older GPUs, which is a loop over `mm`
composite("transformers::grouped_mm_fallback transformers::grouped_mm_fallback_backward")


# For these, torch picks a method or an order of products by the operands' shapes and layouts.


@route("tensordot", complex=True)
def _tensordot(x: Tensor, y: Tensor, x_dims: list[int], y_dims: list[int]) -> Tensor:
    if not x_dims or [x.shape[dim] for dim in x_dims] != [y.shape[dim] for dim in y_dims]:
        return NotImplemented
    count, ends = len(x_dims), list(range(-len(x_dims), 0))
    x, y = x.movedim(x_dims, ends).flatten(-count), y.movedim(y_dims, ends).flatten(-count)
    rows, columns = (t.reshape(math.prod(t.shape[:-1]), t.shape[-1]) for t in (x, y))
    return torch.mm(rows, columns.T).view(x.shape[:-1] + y.shape[:-1])


@route("linalg_vecdot", complex=True)
def _vecdot(x: Tensor, y: Tensor, dim: int = -1) -> Tensor:
    """The sum of the rounded products, for one pair of vectors as for a batch."""
    return (x.conj() * y).sum(dim) if x.dtype is y.dtype and is_inexact(x) else NotImplemented


@route("einsum", complex=True)
def _einsum(equation: str, operands: Sequence[Tensor], path: Any = None) -> Tensor:
    """From left to right. The path also depends on whether opt_einsum is installed."""
    out = compat.run_composite(torch.ops.aten.einsum.default, equation, operands)
    return out + 0 if len(operands) > 1 and is_inexact(out) else out  # a sum of one term may be −0


@route("linalg_multi_dot", complex=True)
def _multi_dot(matrices: Sequence[Tensor]) -> Tensor:
    usable = len(matrices) > 2 and all(x.ndim in (1, 2) for x in matrices) and all(x.ndim == 2 for x in matrices[1:-1])
    return reduce(torch.matmul, matrices) if usable else NotImplemented


composite("_trilinear conv_tbc affine_grid_generator")
