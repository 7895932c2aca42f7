"""Hands images to the CPU's kernels for short sums.

Each function gives the bits of the formula that calls it. It returns None for tensors that the kernels do not take, and
in the rare case that they leave a result in doubt.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...._engines.cpu.taps.tiles import LANES, NO_PLANES, Batch, Planes, with_rank
from ...._frameworks.torch import access, gpu_queue
from .. import compat
from .windows import Windows

if TYPE_CHECKING:
    from ...._engines.cpu.taps.resampling import Resampling
    from ...._engines.cpu.taps.window_plans import Axis
    from ...._engines.cpu.taps.windows import Weights

_DTYPES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
_CPU = torch.device("cpu")
# With fewer channels than this, the lanes that a last block leaves empty are worth filling from the next image.
_FEW_CHANNELS = 4 * LANES


def _is_in_host_memory(x: Tensor) -> bool:
    return x.is_cpu and access.span(x) is not None


def takes(first: Tensor, *others: Tensor) -> bool:
    """Whether the kernels can read these tensors. None is empty, then."""
    if first.dtype not in _DTYPES or gpu_queue.available("cpu"):
        return False
    return all(map(_is_in_host_memory, (first, *others)))


def _readable(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 or x.stride(1) == 1 else x.contiguous()


@lru_cache(256)
def _byte_strides(strides: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    image, channel, *steps = [stride * itemsize for stride in strides]
    return image, channel, *with_rank(steps, 0)


def _planes(x: Tensor) -> Planes:
    return Planes(x.data_ptr(), *_byte_strides(x.stride(), x.itemsize))


def _images_adjoin(x: Tensor, channels: int) -> bool:
    image, channel, *_ = x.stride()
    return image == channels * channel


def _batch(source: Tensor, target: Tensor, period: int = 1) -> Batch:
    """As one image of many channels, where that is possible. The weights repeat after `period` channels."""
    images, channels, *_ = source.shape
    if period < _FEW_CHANNELS and _images_adjoin(source, channels) and _images_adjoin(target, channels):
        return Batch(1, images * channels)
    return Batch(images, channels)


def _empty(like: Tensor, lengths: Sequence[int], layout: torch.memory_format, multiplier: int = 1) -> Tensor:
    images, channels, *_ = like.shape
    return torch.empty((images, channels * multiplier, *lengths), dtype=like.dtype, device=_CPU, memory_format=layout)


def _one_of_each(x: Tensor, axis: int, number: int, multiplier: int) -> Tensor:
    """Of the outputs that lie along an axis, one for each input channel."""
    return x if multiplier == 1 else x.unflatten(axis, (-1, multiplier)).select(axis + 1, number)


def _weights(weight: Tensor | None, bias: Tensor | None) -> "Weights":
    from ...._engines.cpu.taps.windows import ONES, Weights

    if weight is None:
        return ONES
    return Weights(weight.data_ptr(), 0 if bias is None else bias.data_ptr(), weight.shape[0])


@lru_cache(256)
def _axes(windows: Windows) -> "tuple[Axis, ...]":
    from ...._engines.cpu.taps.window_plans import Axis

    return tuple(map(Axis, *windows))


def window_sums(
    x: Tensor,
    windows: Windows,
    spreads: bool,
    layout: torch.memory_format,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    divisors: Tensor | None = None,
) -> Tensor | None:
    """A convolution of each channel by itself, or its transpose. With no weight, the weights are 1. With a weight for
    each of several outputs of a channel, the result is contiguous whatever the layout."""
    from ...._engines.cpu.taps.windows import sum_windows

    dtype = _DTYPES[x.dtype]
    by_window = NO_PLANES if divisors is None else _planes(divisors)
    with compat.without_modes():
        x = _readable(x)
        multiplier = 1 if weight is None else weight.shape[0] // x.shape[1]
        lengths = windows.lengths if spreads else windows.counts
        out = _empty(x, lengths, layout if multiplier == 1 else torch.contiguous_format, multiplier)
        for number in range(multiplier):
            target = _one_of_each(out, 1, number, multiplier)
            own = [
                None if each is None else _one_of_each(each, 0, number, multiplier).contiguous()
                for each in (weight, bias)
            ]
            weights = _weights(*own)
            batch = _batch(x, target, weights.channels)
            if not sum_windows(dtype, _axes(windows), spreads, batch, _planes(x), _planes(target), weights, by_window):
                return None
    return out


def weight_gradient(x: Tensor, gradient: Tensor, windows: Windows) -> Tensor | None:
    """Of a convolution of each channel by itself."""
    from ...._engines.cpu.taps import weight_gradient as gradients

    dtype = _DTYPES[x.dtype]
    batch = Batch(*x.shape[:2])
    multiplier = gradient.shape[1] // batch.channels
    with compat.without_modes():
        x = _readable(x)
        parts = [x.new_empty(batch.channels, 1, *windows.kernel) for _ in range(multiplier)]
        for number, part in enumerate(parts):
            own = _readable(_one_of_each(gradient, 1, number, multiplier))
            if not gradients.weight_gradient(dtype, _axes(windows), batch, _planes(x), _planes(own), part.data_ptr()):
                return None
        return parts[0] if multiplier == 1 else torch.stack(parts, 1).flatten(0, 1)


def resample(x: Tensor, plan: "Resampling", lengths: Sequence[int], layout: torch.memory_format) -> Tensor | None:
    with compat.without_modes():
        x = _readable(x)
        out = _empty(x, lengths, layout)
        right = plan(_DTYPES[x.dtype], _batch(x, out), _planes(x), _planes(out))
    return out if right else None


def scatter(
    values: Tensor, places: Tensor, lengths: Sequence[int], layout: torch.memory_format, redo: Callable[..., Tensor]
) -> Tensor:
    """Each value summed into its place in its own plane. `redo(values, places, lengths)` does the same, for the few
    planes that the kernel cannot."""
    from ...._engines.cpu.taps.scatter import Scatter, scatter_sums

    values = values.contiguous(memory_format=layout)
    places = places.contiguous(memory_format=layout)
    out = _empty(values, lengths, layout)
    images, channels, *counts = values.shape
    adjoining = 1 if layout is torch.contiguous_format else channels
    job = Scatter(
        values.data_ptr(), places.data_ptr(), out.data_ptr(), adjoining, math.prod(counts), math.prod(lengths)
    )
    if wrong := scatter_sums(_DTYPES[values.dtype], images * channels // adjoining, job):

        def by_group(x: Tensor) -> Tensor:
            return x.view(-1, adjoining, *x.shape[2:])

        by_group(out)[wrong] = redo(by_group(values)[wrong], by_group(places)[wrong], lengths)
    return out
