"""Sums, means, deviations, norms and scans."""

import math
from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor

from ...._operations.prefix_sums import PrefixSums
from ...._operations.reductions import Reduce
from ..arguments import is_inexact
from ..fusion import Term, fused
from ..table import formula, rounded
from .arithmetic import absolute, times_power_of_two
from .common import (
    Dims,
    as_real,
    axes_of,
    composite,
    dtype_name,
    in_float32,
    kernel,
    narrow,
    positive_zeros,
    promote_types,
    widen,
)
from .complex_products import complex_product
from .functions import power

_reduction = lru_cache(512)(Reduce)
# A little inside float64's range of normal numbers.
_SAFE_EXPONENT = 1000
_IN_FORMULAS = {torch.float32, torch.bfloat16, torch.float16}
_SMALL, _SHORT = 1 << 13, 16  # elements, in all and along the last axis


def _converted(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """What `dtype=` does to the input first, unless that changes no value."""
    return x if dtype is None or (dtype.is_floating_point and dtype.itemsize > x.itemsize) else narrow(x, dtype)


@fused
def _add_up(x: Term, name: str, dtype: str) -> Term:
    return x.sum(dtype) if name == "sum" else x.mean(dtype)


def _suits_a_formula(x: Tensor, axes: tuple[int, ...]) -> bool:
    """Its kernel costs less to call, and settles ties at once. But it gives each row one thread, and a short last axis
    a whole vector."""
    if not (x.is_cpu and axes and x.is_contiguous()):
        return False
    size = x.numel()
    return size <= _SMALL or (x.shape[-1] >= _SHORT and math.prod(x.shape[axis] for axis in axes) < size)


def _statistic(
    name: str, x: Tensor, dims: Dims, keepdim: bool, dtype: torch.dtype | None, correction: float = 0
) -> Tensor:
    x, axes, dtype = _converted(x, dtype), axes_of(x, dims), dtype or x.dtype
    if torch.complex32 in (x.dtype, dtype):  # which NumPy lacks
        parts = as_real(x).unbind(-1)
        return torch.complex(*(_statistic(name, part, dims, keepdim, dtype.to_real()) for part in parts))
    if name in ("sum", "mean") and {x.dtype, dtype} <= _IN_FORMULAS and _suits_a_formula(x, axes):
        rows = _add_up(x, name, dtype_name(dtype), over=axes)
        return rows if keepdim else rows.squeeze(axes)
    return positive_zeros(kernel(_reduction(dtype_name(dtype), name, axes, keepdim, correction), x))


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


@rounded("trace", complex=True)
def _trace(x: Tensor) -> Tensor:
    if x.ndim != 2:
        raise ValueError(f"shape {x.shape} has no trace")
    return _sum(x.diagonal())


def _spread(name: str, x: Tensor, dims: Dims = None, correction: float | None = None, keepdim: bool = False) -> Tensor:
    """As in torch, a correction that leaves no degrees of freedom gives ∞, or NaN where all values are equal."""
    correction = 1 if correction is None else correction
    if x.is_complex():
        return _complex_spread(name, x, dims, correction, keepdim)
    if x.numel() and correction >= math.prod(x.shape[axis] for axis in axes_of(x, dims)):
        least, most = (extreme(dims or (), keepdim) for extreme in (x.amin, x.amax))
        differ = (least < most) & least.isfinite() & most.isfinite()
        return torch.full_like(most, math.nan).masked_fill_(differ, math.inf)
    return _statistic(name, x, dims, keepdim, None, correction)


def _complex_spread(name: str, x: Tensor, dims: Dims, correction: float, keepdim: bool) -> Tensor:
    """From the sum of the two parts' variances, which are float64s."""
    real, imag = (_spread("var", part.double(), dims, correction, keepdim) for part in as_real(x).unbind(-1))
    return narrow(real + imag if name == "var" else power(real + imag, 0.5), x.dtype.to_real())


def _spread_and_mean(
    name: str, x: Tensor, dims: Dims = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    return _spread(name, x, dims, correction, keepdim), _mean(x, dims, keepdim)


for _name in ("var", "std"):
    rounded(f"{_name}.correction", complex=True)(partial(_spread, _name))
    rounded(f"{_name}_mean.correction", complex=True)(partial(_spread_and_mean, _name))


@rounded("linalg_vector_norm norm", complex=True)
def _norm(
    x: Tensor, order: float | None = 2, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    """Orders other than 0, 1, 2 and ±∞ are a formula. So is 1 for complex numbers, whose moduli are rounded first."""
    if x.is_complex():
        x = x.to(dtype.to_complex()) if dtype else x
        if order not in (None, 2):
            return _norm(absolute(x), order, dims, keepdim)
        axes = [axis - 1 for axis in axes_of(x, dims)]
        return _norm(as_real(x), 2, [*axes, -1], True).squeeze([-1] if keepdim else [*axes, -1])
    if order in (None, 2):
        return _statistic("norm", x, dims, keepdim, dtype)
    assert order is not None
    dtype, sizes = dtype or x.dtype, x.abs()
    if order in (0, 1):
        return _statistic("sum", sizes if order else (sizes != 0).to(dtype), dims, keepdim, dtype)
    if math.isinf(order):
        return (sizes.amax if order > 0 else sizes.amin)(dims or (), keepdim).to(dtype)
    wide = promote_types(dtype, torch.float32)
    return power(_sum(power(sizes.to(wide), order), dims, keepdim), 1 / order).to(dtype)


@formula("linalg__powsum", complex=True)
def _sum_of_powers(
    x: Tensor, order: float = 2, dims: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    dtype = dtype or x.dtype
    return widen(x.to(dtype)).abs().pow(order).sum(dims, keepdim).to(dtype.to_real())


@formula("renorm", complex=True)
@in_float32
def _renorm(x: Tensor, order: float, dim: int, most: float) -> Tensor:
    if x.ndim < 2 or order <= 0 or most < 0:
        raise ValueError("renorm needs two dimensions, a positive order and a norm that is not negative")
    norms = torch.linalg.vector_norm(x, order, [axis for axis in range(x.ndim) if axis != dim % x.ndim], True)
    return x * torch.where(norms > most, most / (norms + 1e-7), 1)


@rounded("cumsum", complex=True)
def _cumsum(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    if (dtype := dtype or x.dtype).is_complex:
        return torch.complex(*(_cumsum(part, dim) for part in as_real(x.to(dtype)).unbind(-1)))
    if not dtype.is_floating_point:
        return x.to(dtype).cumsum(dim, dtype=dtype)
    rows = torch.atleast_1d(_converted(x, dtype))
    return positive_zeros(kernel(PrefixSums(dtype_name(dtype), *axes_of(rows, dim)), rows)).view(x.shape)


def _scan(combine: Callable[[Tensor, Tensor], Tensor], totals: Tensor) -> Tensor:
    """Along the last axis, in place, by doubling. Each result's steps depend only on its distance from each element,
    and not on the length."""
    for step in (1 << k for k in range(max(totals.shape[-1] - 1, 0).bit_length())):
        totals[..., step:] = combine(totals[..., :-step], totals[..., step:])
    return totals


def _rows(x: Tensor, dim: int) -> Tensor:
    """A copy in float64 or complex128, with that axis last."""
    return torch.atleast_1d(x).to(promote_types(x.dtype, torch.float64), copy=True).movedim(dim, -1)


def _from_rows(rows: Tensor, like: Tensor, dim: int) -> Tensor:
    return narrow(rows.movedim(-1, dim), like.dtype).reshape(like.shape).contiguous()


def _stays_normal(factors: Tensor) -> bool:
    """Whether no product of some of a row's factors can overflow or underflow in float64. If so, both routes give the
    same bits, so this need not be exact."""
    return bool((factors.abs().log2_().abs_().nan_to_num_(0, 0).sum(-1) < _SAFE_EXPONENT).all())


def _split(x: Tensor) -> Tensor:
    """The fractions and the exponents, along a new first axis. Products in this form have no limits of range."""
    fraction, exponent = x.frexp()
    return torch.stack([fraction, exponent.double()])


def _multiply_split(x: Tensor, y: Tensor) -> Tensor:
    product = _split(x[0] * y[0])
    product[1] += x[1] + y[1]
    return product


def _products(walk: Callable[..., Tensor], factors: Tensor) -> Tensor:
    if factors.is_complex():
        return walk(complex_product, factors)
    if _stays_normal(factors):
        return walk(torch.mul, factors)
    return times_power_of_two(*walk(_multiply_split, _split(factors)))


def _pairwise(combine: Callable[[Tensor, Tensor], Tensor], factors: Tensor) -> Tensor:
    """The last result of `_scan`, without the others."""
    while (length := factors.shape[-1]) > 1:
        odd = length % 2
        pairs = combine(factors[..., odd::2], factors[..., odd + 1 :: 2])
        factors = torch.cat([factors[..., :1], pairs], -1) if odd else pairs
    return factors


@formula("cumprod", in_mode=False, complex=True)
def _cumprod(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x = narrow(x, dtype or x.dtype)
    if not is_inexact(x):
        return x.cumprod(dim, dtype=dtype)
    return _from_rows(_products(_scan, _rows(x, dim)), x, dim)


@formula("logcumsumexp")
def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return _from_rows(_scan(torch.logaddexp, _rows(x, dim)), x, dim)


@formula("prod", in_mode=False, complex=True)
def _prod(x: Tensor, dim: int | None = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or x.dtype
    x = narrow(x, dtype)
    if not (is_inexact(x) and x.numel()):
        return x.prod(*(() if dim is None else (dim, keepdim)), dtype=dtype)
    products = _products(_pairwise, _rows(x.flatten(), 0) if dim is None else _rows(x, dim))
    kept = products.movedim(-1, dim) if keepdim and dim is not None and x.ndim else products[..., 0]
    return narrow(kept, dtype).contiguous()


composite("dist")
