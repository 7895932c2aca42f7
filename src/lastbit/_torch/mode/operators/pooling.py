"""Pooling. Taking a maximum is exact as it is, and its gradient is a scatter. Adaptive averages are in
resampling.py."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..compat import Operator
from ..table import formula, rounded, route
from .common import along, each_axis, in_float32, memory_format, widen
from .scatters import element_ids, scatter, segment_sum
from .windows import Windows


def _averaging(
    x: Tensor,
    rank: int,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> tuple[Windows, Tensor]:
    """The windows, and what each one's sum is divided by."""
    kernel, stride, padding = (each_axis(values, rank) for values in (kernel, stride or kernel, padding))
    if x.ndim - rank not in (1, 2) or divisor == 0 or any(2 * p > k for p, k in zip(padding, kernel, strict=True)):
        raise ValueError("the input's rank, the divisor or the padding is out of range")
    windows = Windows.over(x.shape[-rank:], kernel, stride, padding, [1] * rank, ceil)
    divisors = x.new_full((), divisor or 1)
    for axis, (n, count, k, s, p, _) in enumerate(() if divisor else zip(*windows, strict=True)):
        starts, edge = torch.arange(count, device=x.device) * s - p, p * counts_padding
        divisors = divisors * along((starts + k).clamp(max=n + edge) - starts.clamp(min=-edge), axis, rank)
    return windows, divisors


@in_float32
def _average(rank: int, x: Tensor, *settings: Any) -> Tensor:
    windows, divisors = _averaging(x, rank, *settings)
    return windows.of(x).sum(list(range(-2 * rank, -rank))).div_(divisors).contiguous(memory_format=memory_format(x))


@in_float32
def _average_backward(rank: int, gradient: Tensor, x: Tensor, *settings: Any) -> Tensor:
    windows, divisors = _averaging(x, rank, *settings)
    shares = (gradient / divisors).reshape(*x.shape[:-rank], *[1] * rank, *windows.counts)
    return windows.add_up(shares.expand(*x.shape[:-rank], *windows.kernel, *windows.counts)).contiguous()


def _maximum_backward(rank: int, gradient: Tensor, x: Tensor, *settings: Any) -> Tensor:
    places = settings[-1].flatten(-rank)
    ids = element_ids((*x.shape[:-rank], math.prod(x.shape[-rank:])), -1, places)
    return segment_sum(gradient.reshape(-1), ids, x.numel()).view(x.shape)


def _unpool(x: Tensor, places: Tensor, lengths: Sequence[int], *_: Any) -> Tensor:
    if x.shape != places.shape:
        raise ValueError(f"the indices have shape {places.shape}, and the input {x.shape}")
    rank = len(lengths)
    out = x.new_zeros(*x.shape[:-rank], math.prod(lengths))
    return scatter(out, -1, places.flatten(-rank), x.flatten(-rank), None).unflatten(-1, lengths)


for _rank in (2, 3):
    formula(f"avg_pool{_rank}d")(partial(_average, _rank))
    formula(f"avg_pool{_rank}d_backward")(partial(_average_backward, _rank))
    formula(f"max_unpool{_rank}d", in_mode=False)(_unpool)
    for _name in ("max_pool{}d_with_indices", "adaptive_max_pool{}d", "fractional_max_pool{}d"):
        rounded(f"{_name.format(_rank)}_backward")(partial(_maximum_backward, _rank))


@formula("fractional_max_pool2d fractional_max_pool3d", in_mode=False, takes_operator=True)
def _fractional_maximum(operator: Operator, x: Tensor, kernel: Any, lengths: Any, samples: Tensor) -> Any:
    """torch places the windows by arithmetic in the input's dtype on the CPU, but in float32 on CUDA."""
    values, places = operator(widen(x), kernel, lengths, widen(samples))
    return values.to(x.dtype), places


@route("max_pool1d")
def _maximum_1d(*args: Any) -> Tensor:
    """With no gradient to record, the CPU has a kernel of its own, which may choose the other zero."""
    return compat.run_composite(torch.ops.aten.max_pool1d_with_indices.default, *args)[0]
