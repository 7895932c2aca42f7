"""Matrix products. A form that adds a term rounds the product first, so that it agrees with `matmul` and `add`."""

import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ....._operations.products import Product
from .. import compat
from ..table import formula, rounded, route
from .common import composite, dtype_name, kernel, pointwise, positive_zeros, widen

_product = lru_cache(Product)


def _multiply(x: Tensor, y: Tensor, labels: tuple[str, str, str], dtype: torch.dtype | None = None) -> Tensor:
    if x.dtype is not y.dtype or x.device != y.device or (x.ndim, y.ndim) != (len(labels[0]), len(labels[1])):
        raise ValueError(
            f"cannot multiply {x.dtype} of {x.shape} on {x.device} by {y.dtype} of {y.shape} on {y.device}"
        )
    return positive_zeros(kernel(_product(dtype_name(dtype or x.dtype), *labels), x, y))


for _names, _labels in {
    "mm": ("mk", "kn", "mn"),
    "bmm": ("bmk", "bkn", "bmn"),
    "mv": ("mk", "k", "m"),
    "dot vdot": ("k", "k", ""),
}.items():
    rounded(_names)(lambda x, y, dtype=None, labels=_labels: _multiply(x, y, labels, dtype))


def _plus(term: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    """With a beta of 0 the term is not read, and may be NaN."""
    if term.dtype is not product.dtype and product.dtype is not torch.float32:
        raise ValueError(f"cannot add {term.dtype} to a product of {product.dtype}")
    if alpha == 1 and beta == 1:
        return product.add_(term)
    total = widen(product).mul_(alpha)
    return (total.add_(widen(term), alpha=beta) if beta else total).to(product.dtype)


@formula("addmm")
def _addmm(term: Tensor, x: Tensor, y: Tensor, *dtype: torch.dtype, beta: float = 1, alpha: float = 1) -> Tensor:
    return _plus(term, torch.mm(x, y, *dtype), beta, alpha)


@formula("baddbmm")
def _baddbmm(term: Tensor, x: Tensor, y: Tensor, *dtype: torch.dtype, beta: float = 1, alpha: float = 1) -> Tensor:
    return _plus(term, torch.bmm(x, y, *dtype), beta, alpha)


@formula("addbmm")
def _addbmm(term: Tensor, x: Tensor, y: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    if x.shape[0] != y.shape[0]:
        raise ValueError(f"the batches of {x.shape} and {y.shape} differ")
    return _plus(term, torch.mm(x.transpose(0, 1).flatten(1), y.flatten(0, 1)), beta, alpha)


@formula("addmv")
def _addmv(term: Tensor, x: Tensor, y: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return _plus(term, torch.mv(x, y), beta, alpha)


@pointwise("addr")
def _addr(term: Tensor, x: Tensor, y: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return _plus(term, torch.outer(x, y), beta, alpha)


@pointwise("linalg_cross")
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


# For these, torch picks a method or an order of products by the operands' shapes and layouts.


@route("tensordot")
def _tensordot(x: Tensor, y: Tensor, x_dims: Sequence[int], y_dims: Sequence[int]) -> Tensor:
    if not x_dims or [x.shape[dim] for dim in x_dims] != [y.shape[dim] for dim in y_dims]:
        return NotImplemented
    count, ends = len(x_dims), list(range(-len(x_dims), 0))
    x, y = x.movedim(x_dims, ends).flatten(-count), y.movedim(y_dims, ends).flatten(-count)
    rows, columns = (t.reshape(math.prod(t.shape[:-1]), t.shape[-1]) for t in (x, y))
    return torch.mm(rows, columns.T).view(x.shape[:-1] + y.shape[:-1])


@route("linalg_vecdot")
def _vecdot(x: Tensor, y: Tensor, dim: int = -1) -> Tensor:
    """The sum of the rounded products, for one pair of vectors as for a batch."""
    return (x * y).sum(dim) if x.dtype is y.dtype and x.is_floating_point() else NotImplemented


@route("einsum")
def _einsum(equation: str, operands: Sequence[Tensor], path: Any = None) -> Tensor:
    """From left to right. The path also depends on whether opt_einsum is installed."""
    return compat.run_composite(torch.ops.aten.einsum.default, equation, operands)


@route("linalg_multi_dot")
def _multi_dot(matrices: Sequence[Tensor]) -> Tensor:
    usable = len(matrices) > 2 and all(x.ndim in (1, 2) for x in matrices) and all(x.ndim == 2 for x in matrices[1:-1])
    return reduce(torch.matmul, matrices) if usable else NotImplemented


composite("_trilinear conv_tbc affine_grid_generator")
