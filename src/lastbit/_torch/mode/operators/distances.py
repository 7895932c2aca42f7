"""Distances between all pairs of rows, always from their differences. torch's choice of method depends on the shape."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .. import compat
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


def _differences(x: Tensor, y: Tensor) -> Iterator[tuple[slice, Tensor]]:
    size = math.prod(torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])) * y.shape[-2] * y.shape[-1]
    step = max(_DIFFERENCES // max(size, 1), 1)
    for rows in (slice(start, start + step) for start in range(0, max(x.shape[-2], 1), step)):
        yield rows, x[..., rows, None, :] - y[..., None, :, :]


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
    return torch.cat([_lengths(gaps, order) for _, gaps in _differences(x, y)], -2)


@formula("_cdist_backward")
@in_float32
def _backward(gradient: Tensor, x: Tensor, y: Tensor, order: float, distances: Tensor) -> Tensor:
    parts = []
    for rows, gaps in _differences(x, y):
        if order == 0:
            sizes = torch.zeros_like(gaps)
        elif order == math.inf and gaps.numel():
            sizes = gaps.abs() == gaps.abs().amax(-1, True)
        else:
            sizes = (gaps.abs() / distances[..., rows, :, None]).pow(order - 1)
        parts.append(torch.where(gaps == 0, 0, gaps.sign() * sizes * gradient[..., rows, :, None]).sum(-2))
    return torch.cat(parts, -2)
