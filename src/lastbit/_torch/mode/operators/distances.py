"""Distances between all pairs of rows, always from their differences. torch's choice of method depends on the shape."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..fusion import Term, fused, where
from ..table import formula, route
from .common import in_float32

# About the most differences that are held at once.
_DIFFERENCES = 1 << 22
_FROM_DIFFERENCES = 2


@route("cdist")
def _distances(x: Tensor, y: Tensor, order: float = 2, mode: int | None = None) -> Tensor:
    return compat.run_composite(torch.ops.aten.cdist.default, x, y, order, _FROM_DIFFERENCES)


@route("pdist")
def _distances_within(x: Tensor, order: float = 2) -> Tensor:
    if x.ndim != 2:
        return NotImplemented
    return torch.cdist(x, x, order)[tuple(torch.triu_indices(len(x), len(x), 1, device=x.device))]


def _some_rows(x: Tensor, y: Tensor) -> Iterator[slice]:
    size = math.prod(torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])) * y.shape[-2] * y.shape[-1]
    step = max(_DIFFERENCES // max(size, 1), 1)
    return (slice(start, start + step) for start in range(0, max(x.shape[-2], 1), step))


def _lengths(gaps: Tensor, order: float) -> Tensor:
    """A norm of order 0 counts a NaN, but a distance of torch's keeps it."""
    lengths = torch.linalg.vector_norm(gaps, order, -1)
    return lengths if order else lengths.masked_fill_(gaps.isnan().any(-1), math.nan)


@formula("_cdist_forward")
@in_float32
def _forward(x: Tensor, y: Tensor, order: float, _: Any) -> Tensor:
    if order < 0 or x.shape[-1] != y.shape[-1]:
        raise ValueError(f"shapes {x.shape} and {y.shape} have no distances of order {order}")
    order = order if x.shape[-1] else 2
    return torch.cat([_lengths(x[..., rows, None, :] - y.unsqueeze(-3), order) for rows in _some_rows(x, y)], -2)


@fused
def _pulls(gradient: Term, x: Term, y: Term, distances: Term | None, sizes: Term | None) -> Term:
    """Summed over the rows of `y`. Each pull's size is given, or is its gap over the distance, or is 1."""
    gaps = x - y
    signs = where(gaps > 0, 1, where(gaps < 0, -1, 0)).to(x.dtype)
    if distances is not None:
        sizes = gaps.abs() / distances
    return where(gaps == 0, 0, (signs if sizes is None else signs * sizes) * gradient).sum()


def _sizes(gaps: Tensor, distances: Tensor, order: float) -> Tensor:
    if order == 0:
        return torch.zeros_like(gaps)
    if order == math.inf and gaps.numel():
        return (gaps.abs() == gaps.abs().amax(-1, True)).to(gaps.dtype)
    return (gaps.abs() / distances).pow(order - 1)


@formula("_cdist_backward")
@in_float32
def _backward(gradient: Tensor, x: Tensor, y: Tensor, order: float, distances: Tensor) -> Tensor:
    others = y.unsqueeze(-3)
    parts = []
    for rows in _some_rows(x, y):
        own = x[..., rows, None, :]
        lengths = distances[..., rows, :, None]
        sizes = None if order in (1, 2) else _sizes(own - others, lengths, order)
        pulls = _pulls(gradient[..., rows, :, None], own, others, lengths if order == 2 else None, sizes, over=(-2,))
        parts.append(pulls.squeeze(-2))
    return torch.cat(parts, -2)
