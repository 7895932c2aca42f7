"""Sorting and selecting. Ties go to the lowest index, the two zeros are equal, and NaN is greater than all else."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..compat import Operator
from ..table import formula
from .common import positive_zeros

ordering = partial(formula, in_mode=False, integers=True)
# In a shorter row, sorting costs less than choosing the candidates for `topk`.
_SHORT = 128


def _keys(x: Tensor) -> Tensor:
    """Equal values in one code, for sorts that compare codes."""
    return (x + 0).masked_fill_(x != x, torch.nan) if x.is_floating_point() else x


@ordering("sort")
def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    order = _keys(x).sort(dim=dim, descending=descending, stable=True).indices
    return x.gather(dim, order), order


@ordering("topk")
def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, Tensor]:
    if not x.ndim or not x.numel() or not 0 < k <= x.shape[dim]:
        found = x.topk(k, dim, largest)
        return found.values, found.indices
    keys = _keys(x)
    if x.shape[dim] > max(_SHORT, 4 * k):
        # Enough of the best to hold all that tie with the last one, in their first order.
        last = keys.topk(k, dim, largest).values.narrow(dim, k - 1, 1)
        count = x.shape[dim] - int((keys < last if largest else keys > last).sum(dim).min())
        places = keys.topk(count, dim, largest, sorted=False).indices.sort(dim).values
        order = places.gather(dim, keys.gather(dim, places).sort(dim=dim, descending=largest, stable=True).indices)
    else:
        order = keys.sort(dim=dim, descending=largest, stable=True).indices
    order = order.narrow(dim, 0, k).contiguous()
    return x.gather(dim, order), order


def _chosen(x: Tensor, index: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    values = positive_zeros(x.gather(dim, index))
    return (values, index) if keepdim else (values.squeeze(dim), index.squeeze(dim))


def _numeric(x: Tensor) -> Tensor:
    return x.view(torch.uint8) if x.dtype is torch.bool else x


@ordering("max.dim")
def _max(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _chosen(x, _numeric(x).argmax(dim, True), dim, keepdim)


@ordering("min.dim")
def _min(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _chosen(x, _numeric(x).argmin(dim, True), dim, keepdim)


def _first_equal(x: Tensor, value: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return _chosen(x, _numeric((x == value) | ((x != x) & (value != value))).argmax(dim, True), dim, keepdim)


@ordering("kthvalue median.dim nanmedian.dim", takes_operator=True)
def _ranked(operator: Operator, x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    """torch finds the value, and only its index is in doubt."""
    rank = args[:1] if operator.overloadpacket is torch.ops.aten.kthvalue else ()
    dim, keepdim = args[len(rank) :] + (-1, False)[len(args) - len(rank) :]
    return _first_equal(x, operator(x, *rank, dim, True)[0], dim, keepdim)


@ordering("median.default nanmedian.default", takes_operator=True)
def _median(operator: Operator, x: Tensor) -> Tensor:
    return positive_zeros(operator(x))


@ordering("mode")
def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The least of the commonest values."""
    rows = torch.atleast_1d(_numeric(_keys(x))).movedim(dim, -1).sort().values.contiguous()
    places = torch.arange(rows.shape[-1], device=x.device).expand_as(rows)
    starts = places.masked_fill(rows == rows.roll(1, -1), 0).cummax(-1).values
    value = rows.gather(-1, (places - starts).argmax(-1, True)).movedim(-1, dim)
    return _first_equal(x, (value if x.ndim else value[0]).to(x.dtype), dim, keepdim)


@ordering("_unique _unique2 unique_dim unique_consecutive unique_dim_consecutive", takes_operator=True, integers=False)
def _unique(operator: Operator, x: Tensor, *args: Any) -> Any:
    return operator(_keys(x), *args)
