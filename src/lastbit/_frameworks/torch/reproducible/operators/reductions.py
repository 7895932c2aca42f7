"""Sums, means, deviations, norms and scans."""

import math
from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor

from ....._operations.prefix_sums import PrefixSums
from ....._operations.reductions import Reduce
from ..table import formula, rounded
from .common import Dims, axes_of, composite, dtype_name, in_float32, kernel, narrow, positive_zeros, widen
from .functions import power

_reduction = lru_cache(512)(Reduce)


def _converted(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """What `dtype=` does to the input first, unless that changes no value."""
    return x if dtype is None or (dtype.is_floating_point and dtype.itemsize > x.itemsize) else narrow(x, dtype)


def _statistic(
    name: str, x: Tensor, dims: Dims, keepdim: bool, dtype: torch.dtype | None, correction: float = 0
) -> Tensor:
    operation = _reduction(dtype_name(dtype or x.dtype), name, axes_of(x, dims), keepdim, correction)
    return positive_zeros(kernel(operation, _converted(x, dtype)))


@rounded("sum", complex=True)
def _sum(x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
        return x.to(dtype).sum(dims, keepdim, dtype=dtype)
    return _statistic("sum", x, dims, keepdim, dtype)


@rounded("mean", complex=True)
def _mean(x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
        raise ValueError(f"a mean cannot be {dtype}")
    return _statistic("mean", x, dims, keepdim, dtype)


@rounded("nansum")
def _nansum(x: Tensor, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    return _sum(x.masked_fill(x != x, 0), dims, keepdim, dtype)


@rounded("trace")
def _trace(x: Tensor) -> Tensor:
    if x.ndim != 2:
        raise ValueError(f"shape {x.shape} has no trace")
    return _sum(x.diagonal())


def _spread(name: str, x: Tensor, dims: Dims = None, correction: float | None = None, keepdim: bool = False) -> Tensor:
    return _statistic(name, x, dims, keepdim, None, 1 if correction is None else correction)


def _spread_and_mean(
    name: str, x: Tensor, dims: Dims = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    return _spread(name, x, dims, correction, keepdim), _mean(x, dims, keepdim)


for _name in ("var", "std"):
    rounded(f"{_name}.correction")(partial(_spread, _name))
    rounded(f"{_name}_mean.correction")(partial(_spread_and_mean, _name))


@rounded("linalg_vector_norm norm")
def _norm(
    x: Tensor, order: float | None = 2, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    """Orders other than 0, 1, 2 and ±∞ are a formula."""
    if order in (None, 2):
        return _statistic("norm", x, dims, keepdim, dtype)
    assert order is not None
    dtype, sizes = dtype or x.dtype, x.abs()
    if order in (0, 1):
        return _statistic("sum", sizes if order else (sizes != 0).to(dtype), dims, keepdim, dtype)
    if math.isinf(order):
        return (sizes.amax if order > 0 else sizes.amin)(dims or (), keepdim).to(dtype)
    wide = torch.promote_types(dtype, torch.float32)
    return power(_sum(power(sizes.to(wide), order), dims, keepdim), 1 / order).to(dtype)


@formula("linalg__powsum")
def _sum_of_powers(
    x: Tensor, order: float = 2, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    return widen(x.to(dtype or x.dtype)).abs().pow(order).sum(dims, keepdim).to(dtype or x.dtype)


@formula("renorm")
@in_float32
def _renorm(x: Tensor, order: float, dim: int, most: float) -> Tensor:
    if x.ndim < 2 or order <= 0 or most < 0:
        raise ValueError("renorm needs two dimensions, a positive order and a norm that is not negative")
    norms = torch.linalg.vector_norm(x, order, [axis for axis in range(x.ndim) if axis != dim % x.ndim], True)
    return x * torch.where(norms > most, most / (norms + 1e-7), 1)


@rounded("cumsum")
def _cumsum(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    if dtype is not None and not dtype.is_floating_point:
        return x.to(dtype).cumsum(dim, dtype=dtype)
    rows = torch.atleast_1d(_converted(x, dtype))
    return positive_zeros(kernel(PrefixSums(dtype_name(dtype or x.dtype), *axes_of(rows, dim)), rows)).view(x.shape)


def _scan(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Tensor:
    """In float64, by doubling. Each result's steps depend only on its distance from each element, and not on the
    length."""
    totals = torch.atleast_1d(x).to(torch.float64, copy=True).movedim(dim, -1)
    for step in (1 << k for k in range(max(totals.shape[-1] - 1, 0).bit_length())):
        totals[..., step:] = combine(totals[..., :-step], totals[..., step:])
    return totals.movedim(-1, dim).to(x.dtype).reshape(x.shape).contiguous()


@formula("cumprod")
def _cumprod(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x = x.to(dtype or x.dtype)
    return _scan(torch.mul, x, dim) if x.is_floating_point() else x.cumprod(dim, dtype=dtype)


@formula("logcumsumexp")
def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return _scan(torch.logaddexp, x, dim)


@formula("prod")
def _prod(x: Tensor, dim: int | None = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    """The last result of `cumprod`, without the others."""
    dtype = dtype or x.dtype
    if not dtype.is_floating_point:
        return x.to(dtype).prod(*(() if dim is None else (dim, keepdim)), dtype=dtype)
    factors = (x.flatten() if dim is None or not x.ndim else x.movedim(dim, -1)).to(dtype).to(torch.float64, copy=True)
    while (length := factors.shape[-1]) != 1:
        factors = torch.constant_pad_nd(factors, [length % 2 if length else 2, 0], 1)
        factors = factors[..., ::2] * factors[..., 1::2]
    return (factors.movedim(-1, dim) if keepdim and x.ndim else factors[..., 0]).to(dtype).contiguous()


composite("dist")
