"""Matrix products. A form that adds a term rounds the product first, so that it agrees with `matmul` and `add`."""

from functools import lru_cache
from itertools import pairwise

import torch
from torch import Tensor

from ....._operations.products import Product
from ..table import formula, rounded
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


composite("_trilinear conv_tbc affine_grid_generator")
