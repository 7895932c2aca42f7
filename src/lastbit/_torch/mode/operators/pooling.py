"""Pooling. Taking a maximum is exact as it is, and its gradient is a scatter. Adaptive averages are in
resampling.py."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import compat
from ..compat import Operator
from ..fusion import Term, fused
from ..table import formula, rounded, route
from . import taps
from .common import along, each_axis, in_float32, memory_format, widen
from .direct import is_followed, is_recorded
from .scatters import element_ids, scatter, segment_sum
from .windows import Windows

# Up to here, a float32 product of a window's sides does not round.
_EXACT_COUNTS = 1 << 24


class _Averaging(NamedTuple):
    """The windows, and the settings that say what each one's sum is divided by."""

    windows: Windows
    counts_padding: bool
    divisor: int | None

    def global_divisor(self) -> int | None:
        """That of the only window, if it is the whole plane."""
        windows = self.windows
        size = math.prod(windows.kernel)
        if windows.kernel != windows.lengths or any(windows.padding) or size > _EXACT_COUNTS:
            return None
        return self.divisor or size

    def divisors(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        divisors = torch.full((), self.divisor or 1, dtype=dtype, device=device)
        if self.divisor:
            return divisors
        rank = len(self.windows.kernel)
        for axis, (length, count, kernel, stride, padding, _) in enumerate(zip(*self.windows, strict=True)):
            starts = torch.arange(count, device=device) * stride - padding
            edge = padding if self.counts_padding else 0
            sizes = (starts + kernel).clamp(max=length + edge) - starts.clamp(min=-edge)
            divisors = divisors * along(sizes, axis, rank)
        return divisors


def _averaging(x: Tensor, rank: int, *settings: Any) -> _Averaging:
    if x.ndim - rank not in (1, 2):
        raise ValueError(f"an input of {x.shape} does not have {rank} spatial axes")
    return _averaging_over(x.shape[-rank:], *[tuple(each) if isinstance(each, list) else each for each in settings])


@lru_cache(64)
def _averaging_over(
    lengths: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> _Averaging:
    rank = len(lengths)
    kernel, stride, padding = (each_axis(values, rank) for values in (kernel, stride or kernel, padding))
    if divisor == 0 or any(2 * p > k for p, k in zip(padding, kernel, strict=True)):
        raise ValueError("the divisor or the padding is out of range")
    windows = Windows.over(lengths, kernel, stride, padding, [1] * rank, ceil)
    return _Averaging(windows, counts_padding, divisor)


@lru_cache(64)
def _divisors_for_kernel(averaging: _Averaging) -> Tensor:
    """They broadcast over the images and the channels."""
    counts = averaging.windows.counts
    divisors = averaging.divisors(torch.float32, torch.device("cpu")).expand(counts)
    return divisors.as_strided((1, 1, *counts), (0, 0, *divisors.stride()))


def _by_kernel(values: Tensor, averaging: _Averaging, spreads: bool, layout: torch.memory_format) -> Tensor | None:
    if not taps.takes(values):
        return None
    divisors = _divisors_for_kernel(averaging)
    if values.ndim == divisors.ndim:
        return taps.window_sums(values, averaging.windows, spreads, layout, divisors=divisors)
    out = _by_kernel(values.unsqueeze(0), averaging, spreads, torch.contiguous_format)
    return None if out is None else out[0]


@in_float32
def _averages(x: Tensor, averaging: _Averaging) -> Tensor:
    rank = len(averaging.windows.kernel)
    sums = averaging.windows.of(x).sum(list(range(-2 * rank, -rank)))
    return sums.div_(averaging.divisors(x.dtype, x.device)).contiguous(memory_format=memory_format(x))


@in_float32
def _shares_added_up(gradient: Tensor, averaging: _Averaging) -> Tensor:
    windows = averaging.windows
    rank = len(windows.kernel)
    planes = gradient.shape[:-rank]
    shares = gradient / averaging.divisors(gradient.dtype, gradient.device)
    by_place = shares.reshape(*planes, *[1] * rank, *windows.counts).expand(*planes, *windows.kernel, *windows.counts)
    return windows.add_up(by_place).contiguous()


@fused
def _global_average(x: Term, divisor: Term) -> Term:
    return (x.sum() / divisor).to(x.dtype)


@fused
def _global_share(gradient: Term, divisor: Term) -> Term:
    return (gradient / divisor + 0).to(gradient.dtype)


def _average(rank: int, x: Tensor, *settings: Any) -> Tensor:
    averaging = _averaging(x, rank, *settings)
    if divisor := averaging.global_divisor():
        return _global_average(x, divisor, over=tuple(range(-rank, 0)))
    out = _by_kernel(x, averaging, False, memory_format(x))
    return _averages(x, averaging) if out is None else out


def _average_backward(rank: int, gradient: Tensor, x: Tensor, *settings: Any) -> Tensor:
    averaging = _averaging(x, rank, *settings)
    if gradient.shape != (*x.shape[:-rank], *averaging.windows.counts):
        raise ValueError(f"a gradient of {gradient.shape} does not fit the averages of {x.shape}")
    if divisor := averaging.global_divisor():
        return _global_share(gradient, divisor).expand(x.shape).contiguous(memory_format=memory_format(x))
    out = _by_kernel(gradient, averaging, True, memory_format(x))
    return _shares_added_up(gradient, averaging) if out is None else out


def _summed_into_places(values: Tensor, places: Tensor, lengths: Sequence[int]) -> Tensor:
    planes = places.shape[: -len(lengths)]
    ids = element_ids((*planes, math.prod(lengths)), -1, places.flatten(-len(lengths)))
    return segment_sum(values.reshape(-1), ids, math.prod(planes) * math.prod(lengths)).view(*planes, *lengths)


def _maximum_backward(rank: int, gradient: Tensor, x: Tensor, *settings: Any) -> Tensor:
    places = settings[-1]
    lengths = x.shape[-rank:]
    if places.shape != gradient.shape or places.shape[:-rank] != x.shape[:-rank]:
        raise ValueError(
            f"indices of {places.shape} do not fit a gradient of {gradient.shape} and an input of {x.shape}"
        )
    if x.ndim == rank + 2 and x.numel() and places.dtype is torch.int64 and taps.takes(gradient, places):
        return taps.scatter(gradient, places, lengths, memory_format(x), _summed_into_places)
    return _summed_into_places(gradient, places, lengths)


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


def _has_minus_zero(x: Tensor) -> bool:
    """As a signed integer, −0 is the least of all."""
    words = x.view(getattr(torch, f"int{8 * x.itemsize}"))
    return bool(words.amin() == torch.iinfo(words.dtype).min)


@route("max_pool1d")
def _maximum_1d(x: Tensor, *settings: Any) -> Tensor:
    """With no gradient to record, the CPU has a quicker kernel of its own, which may choose the other zero."""
    if taps.takes(x) and not (is_recorded([x]) or is_followed([x])):
        with compat.without_modes(), compat.without_routes():
            if not _has_minus_zero(x):
                return torch.max_pool1d(x, *settings)
    return compat.run_composite(torch.ops.aten.max_pool1d_with_indices.default, x, *settings)[0]
