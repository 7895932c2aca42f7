"""Writes to chosen places. Where places repeat, a sum is rounded once, and otherwise the last value stays."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ...._operations.segments import SegmentSum
from ..table import formula, rounded
from .common import along, dtype_name, kernel, narrow, positive_zeros, widen

overwriting = partial(formula, in_mode=False, integers=True, complex=True)
# A table with an entry for each place costs less than a sort, while there are no more places than this for each id.
_SPARSE = 4


def segment_sum(rows: Tensor, ids: Tensor, count: int, dtype: torch.dtype | None = None) -> Tensor:
    return kernel(SegmentSum(dtype_name(dtype or rows.dtype), count, -rows.ndim), rows, ids)


def _numbers(like: Tensor, count: int) -> Tensor:
    return torch.arange(count, device=like.device)


def _last_with_same_id(ids: Tensor, count: int) -> Tensor:
    if count > _SPARSE * len(ids):
        distinct, ids = ids.unique(return_inverse=True)
        count = len(distinct)
    return ids.new_zeros(count).scatter_reduce_(0, ids, _numbers(ids, len(ids)), "amax")[ids]


def _add_rows(target: Tensor, ids: Tensor, rows: Tensor, how: str, own: bool) -> None:
    """Sums or means of the rows that share an id, with or without the target's own row."""
    touched, ids = ids.unique(return_inverse=True) if len(target) > _SPARSE * len(ids) else (None, ids)
    old = target if touched is None else target[touched]
    if own:
        rows, ids = torch.cat([old, rows]), torch.cat([_numbers(ids, len(old)), ids])
    new = segment_sum(rows, ids, len(old), widen(rows[:0]).dtype if how == "mean" else None)
    if how == "mean" or not own:
        counts = along(ids.bincount(minlength=len(old)), 0, old.ndim)
        new = torch.where(counts > 0, (new / counts).to(old.dtype) if how == "mean" else new, old)
    target[... if touched is None else touched] = new


def _multiply_rows(target: Tensor, ids: Tensor, rows: Tensor, own: bool) -> None:
    """In the rows' order, in a round for each repeat of an id."""
    products = widen(target).clone()
    if not own:
        products.index_fill_(0, ids, 1)
    ids, order = ids.sort(stable=True)
    repeats = _numbers(ids, len(ids)) - torch.searchsorted(ids, ids)
    for chosen in repeats.sort(stable=True).indices.split(repeats.bincount().tolist()):
        products[ids[chosen]] *= rows[order[chosen]]
    target.copy_(products)


def _update(target: Tensor, axes: int, ids: Tensor, rows: Tensor, how: str | None, own: bool = True) -> None:
    """Put each row in its place among the first axes of the target, which the ids number in C order."""
    if rows.dtype is not target.dtype:
        raise ValueError(f"cannot write {rows.dtype} into {target.dtype}")
    if not rows.numel():
        return
    try:
        flat, places = target.view(-1, *target.shape[axes:]), None
    except RuntimeError:  # so copy only the rows that change
        touched, ids = ids.unique(return_inverse=True)
        flat = target[places := torch.unravel_index(touched, target.shape[:axes])]
    if how is None:
        flat[ids] = rows if len(ids) == 1 else rows[_last_with_same_id(ids, len(flat))]
    elif not (rows.is_floating_point() or rows.is_complex()):
        flat.index_add_(0, ids, rows)
    elif how in ("sum", "add", "mean"):
        _add_rows(flat, ids, rows, how, own)
    elif how in ("prod", "multiply"):
        _multiply_rows(flat, ids, rows, own)
    else:
        flat.scatter_reduce_(0, along(ids, 0, rows.ndim).expand_as(rows), rows, how, include_self=own)
        flat[ids] = positive_zeros(flat[ids])
    if places is not None:
        target[places] = flat


def _checked(index: Tensor, length: int, wraps: bool = False) -> Tensor:
    if index.dtype not in (torch.int32, torch.int64):
        raise IndexError(f"an index cannot be {index.dtype}")
    if index.numel():
        least, most = map(int, index.aminmax())
        if least < -length * wraps or most >= length:
            raise IndexError(f"index {most if most >= length else least} is out of bounds for a size of {length}")
        if least < 0:
            return index.long() % length
    return index.long()


# An index along one axis


def _along_axis(x: Tensor, dim: int, index: Tensor, source: Tensor, how: str | None, own: bool = True) -> Tensor:
    target, rows = (torch.atleast_1d(t).movedim(dim, 0) for t in (x, source))
    if index.ndim > 1 or rows.shape != (index.numel(), *target.shape[1:]):
        raise ValueError(f"a source of {source.shape} does not fit an index of {index.shape} into {x.shape}")
    _update(target, 1, _checked(index.reshape(-1), len(target)), rows, how, own)
    return x


@rounded("index_add_", complex=True)
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    scaled = source if alpha == 1 else (widen(source) * alpha).to(source.dtype)
    return _along_axis(x, dim, index, scaled, "sum")


@overwriting("index_copy_")
def _index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _along_axis(x, dim, index, source, None)


@formula("index_reduce_", in_mode=False)
def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, include_self: bool = True) -> Tensor:
    return _along_axis(x, dim, index, source, how, include_self)


# An index for each element


def element_ids(shape: Sequence[int], dim: int, index: Tensor) -> Tensor:
    """The places in C order that an index of `gather` or `scatter` names."""
    ids = _checked(index, shape[dim]) * math.prod(shape[dim % len(shape) + 1 :])
    for axis, length in enumerate(index.shape):
        if axis != dim % len(shape) and length > 1:
            ids += along(_numbers(index, length) * math.prod(shape[axis + 1 :]), axis, index.ndim)
    return ids.reshape(-1)


def _number(value: float, like: Tensor) -> Tensor:
    return narrow(like.new_full((), value, dtype=torch.float64), like.dtype)


def scatter(x: Tensor, dim: int, index: Tensor, source: Tensor | float, how: str | None, own: bool = True) -> Tensor:
    if index.numel():
        target, index = torch.atleast_1d(x), torch.atleast_1d(index)
        target.gather(dim, index)  # which checks the shapes
        source = torch.atleast_1d(source) if isinstance(source, Tensor) else _number(source, x).expand(index.shape)
        values = source[tuple(map(slice, index.shape))].reshape(index.numel())
        _update(target, target.ndim, element_ids(target.shape, dim, index), values, how, own)
    return x


@overwriting("scatter_.src")
def _scatter(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return scatter(x, dim, index, source, None)


@rounded("scatter_add_", complex=True)
def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return scatter(x, dim, index, source, "sum")


@formula("scatter_reduce_ scatter_.reduce scatter_.value_reduce", in_mode=False)
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor | float, reduce: str, include_self: bool = True
) -> Tensor:
    return scatter(x, dim, index, source, reduce, include_self)


@rounded("put_", integers=True, complex=True)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    ids = _checked(index, x.numel(), wraps=True).reshape(-1)
    _update(x, x.ndim, ids, source.reshape(len(ids)), "sum" if accumulate else None)
    return x


# Indices for several axes, as in x[i, :, j] = values


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _cannot_repeat(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, *_: bool
) -> bool:
    """Whether each place gets one value at most."""
    given = [index for index in indices if index is not None]
    return not accumulate and (values.numel() == 1 or (len(given) == 1 and _is_mask(given[0])))


@rounded("index_put_ _index_put_impl_", integers=True, complex=True, exact_if=_cannot_repeat)
def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, *_: bool
) -> Tensor:
    each: list[Tensor | None] = []
    for index in indices:
        if index is not None and _is_mask(index):
            if index.shape != x.shape[len(each) : len(each) + index.ndim]:
                raise IndexError(f"a mask of {index.shape} does not fit {x.shape}")
            each += index.nonzero().unbind(1)
        else:
            each.append(index)
    given = {axis: index for axis, index in enumerate(each) if index is not None}
    axes = list(given)
    others = [axis for axis in range(x.ndim) if axis not in axes]
    ids = torch.zeros((), dtype=torch.int64, device=x.device)
    for axis in axes:
        ids = ids * x.shape[axis] + _checked(given[axis], x.shape[axis], wraps=True).to(x.device)
    # The indexed axes give way to the shape of the indices: in their place if they are adjacent, and else at the front.
    at, rest = axes[0] if axes[-1] - axes[0] < len(axes) else 0, [x.shape[axis] for axis in others]
    shape = *rest[:at], *ids.shape, *rest[at:]
    values = values.to(x.device).reshape(values.shape[max(values.ndim - len(shape), 0) :]).expand(shape)
    rows = values.movedim(tuple(range(at, at + ids.ndim)), tuple(range(ids.ndim))).reshape(ids.numel(), *rest)
    _update(x.permute(*axes, *others), len(axes), ids.reshape(-1), rows, "sum" if accumulate else None)
    return x


@formula("_unsafe_index_put", integers=True, complex=True)
def _unchecked_index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    return torch.ops.aten.index_put(x, indices, values, accumulate)


# Counts


@rounded("bincount", integers=True, exact_if=lambda ids, weights=None, *_: weights is None)
def _bincount(ids: Tensor, weights: Tensor, least: int = 0) -> Tensor:
    dtype = torch.float32 if weights.dtype is torch.float32 else torch.float64
    return segment_sum(weights, ids.long(), len(ids.bincount(minlength=least)), dtype)


def _places(values: Tensor, bins: int, low: Tensor, high: Tensor) -> Tensor:
    return (values - low) * values.new_full((), bins, dtype=torch.float64).to(values.dtype) / (high - low)


@formula("histc", integers=True)
def _histogram(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    """As in torch, the ends of the range and each step of finding a bin are rounded to the dtype. So 0.7 is in the bin
    that starts at 0.7, though its float32 is a little less."""
    values = x.flatten() if x.is_floating_point() else x.flatten().double()
    if low == high and x.numel():
        low, high = map(float, values.aminmax())
    low, high = (low - 1, high + 1) if low == high else (low, high)
    if not (bins > 0 and -math.inf < low <= high < math.inf):
        raise ValueError(f"cannot cut {low} to {high} into {bins} bins")
    exact_ends = torch.tensor([low, high], dtype=torch.float64, device=x.device)
    ends = exact_ends.to(values.dtype)
    values = values[(values >= ends[0]) & (values <= ends[1]) & values.isfinite()]
    places = _places(values, bins, *ends)
    overflowed = ~(places.isfinite() & (ends[1] - ends[0]).isfinite())
    if overflowed.any():
        places = torch.where(overflowed, _places(values.double(), bins, *exact_ends).nan_to_num(bins // 2), places)
    return places.clamp(0, bins).long().clamp_(max=bins - 1).bincount(minlength=bins).to(x.dtype)
