"""Convolution as matrix products.

A convolution and its weight's gradient are each one rounded sum. A transposed one, which is also the gradient of the
input, rounds the sum over channels for each place in the kernel, and adds those up in order. The bias comes last.
On the CPU, a depthwise one has kernels that give the same bits with no copies (taps.py).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product as combinations
from typing import Any

import torch
from torch import Tensor

from ..fusion import Term, fused
from ..table import formula
from . import taps
from .common import along, each_axis, in_float32, memory_format, narrow, widen
from .convolution_products import has_chains, product, product_in_segments
from .windows import Windows, on_last_axes

# About the most elements of windows that are copied at once. No result depends on it.
_COLUMNS = 1 << 22
# With fewer channels in a group, a product for each phase would be mostly padding.
_FEW_CHANNELS = 32


def _pieces(length: int, cost: int) -> Iterator[slice]:
    step = max(_COLUMNS // max(cost, 1), 1)
    return (slice(start, start + step) for start in range(0, length, step))


def _as_columns(windows: Tensor, groups: int) -> Tensor:
    """From (batch, channels, *kernel, *places) to a matrix for each group, with a column for each place of each
    image."""
    rank = windows.ndim // 2 - 1
    moved = windows.movedim(0, rank + 1)
    return moved.reshape(groups, math.prod(moved.shape[: rank + 1]) // groups, math.prod(moved.shape[rank + 1 :]))


def _as_rows(images: Tensor, groups: int) -> Tensor:
    return images.transpose(0, 1).reshape(groups, images.shape[1] // groups, len(images) * math.prod(images.shape[2:]))


def _is_depthwise(x: Tensor, outputs: int, groups: int, *others: Tensor | None) -> bool:
    """Whether each of some outputs takes one channel of `x`, and the CPU's kernels for that will serve. With more
    outputs for each channel than there are channels, a product is the faster."""
    if x.shape[1] != groups or outputs > groups * groups:
        return False
    given = [other for other in others if other is not None]
    return all(other.dtype is x.dtype for other in given) and taps.takes(x, *given)


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, windows: Windows, groups: int, layout: torch.memory_format
) -> Tensor:
    out = None
    if _is_depthwise(x, weight.shape[0], groups, weight, bias):
        out = taps.window_sums(x, windows, False, layout, weight, bias)
    return _convolve_by_products(x, weight, bias, windows, groups) if out is None else out


def _convolve_by_products(x: Tensor, weight: Tensor, bias: Tensor | None, windows: Windows, groups: int) -> Tensor:
    bias = None if bias is None else bias.reshape(groups, -1)
    out = x.new_empty(len(x), len(weight), *windows.counts)
    elements = windows.of(x.contiguous())
    matrices = weight.reshape(groups, len(weight) // groups, -1)
    whole_kernel = [slice(None)] * (1 + len(windows.kernel))
    size = math.prod(elements.shape[1:])
    for images in _pieces(len(x), size):
        for rows in _pieces(windows.counts[0], size // windows.counts[0]):
            part = out[images, :, rows].transpose(0, 1)
            columns = _as_columns(elements[images, *whole_kernel, rows], groups)
            part.copy_(product(matrices, columns, bias).view(part.shape))
    return out


def _spread(
    y: Tensor, weight: Tensor, bias: Tensor | None, windows: Windows, groups: int, layout: torch.memory_format
) -> Tensor:
    """The transpose of `_convolve`."""
    channels = weight.shape[1] * groups
    out = None
    if _is_depthwise(y, channels, groups, weight, bias):
        by_output = weight.reshape(channels, 1, *windows.kernel)
        out = taps.window_sums(y, windows, True, layout, by_output, bias)
    return _spread_by_products(y, weight, bias, windows, groups) if out is None else out


def _spread_by_products(y: Tensor, weight: Tensor, bias: Tensor | None, windows: Windows, groups: int) -> Tensor:
    many_channels = min(len(weight) // groups, weight.shape[1]) >= _FEW_CHANNELS
    if has_chains(y) and many_channels and weight.sum().isfinite():  # and so is each weight
        return _spread_by_phases(y, weight, bias, windows, groups)
    out = _spread_and_add(widen(y), widen(weight), windows, groups)
    return narrow(out if bias is None else out.add_(along(widen(bias), 1, out.ndim)), y.dtype)


def _spread_and_add(y: Tensor, weight: Tensor, windows: Windows, groups: int) -> Tensor:
    channels = weight.shape[1] * groups
    rank = len(windows.kernel)
    out = y.new_empty(len(y), channels, *windows.lengths)
    matrices = weight.reshape(groups, len(weight) // groups, -1).transpose(1, 2)
    for images in _pieces(len(y), channels * math.prod(windows.kernel) * math.prod(windows.counts)):
        columns = torch.bmm(matrices, _as_rows(y[images], groups)).view(channels, *windows.kernel, -1, *windows.counts)
        out[images] = windows.add_up(columns.movedim(rank + 1, 0))
    return out


def _spread_by_phases(y: Tensor, weight: Tensor, bias: Tensor | None, windows: Windows, groups: int) -> Tensor:
    """The same sums, but with all of a result's terms in one product, so that no float32 value need be found.
    Each place in the kernel is a segment. The zeros around `y` add nothing, since the weights are finite."""
    out = y.new_empty(len(y), weight.shape[1] * groups, *windows.lengths)
    padded = windows.with_margins(y).transpose(0, 1).unflatten(0, (groups, -1))
    for phase in windows.phases():
        results = on_last_axes(out, phase.positions).transpose(0, 1)
        if not all(phase.taps):
            results[...] = 0 if bias is None else along(bias + 0, 0, out.ndim)
            continue
        segments = list(combinations(*phase.taps))
        places = [on_last_axes(weight, (tap.place for tap in each)).unflatten(0, (groups, -1)) for each in segments]
        matrices = _stacked(places).movedim(-1, 1)
        for images in _pieces(len(y), len(segments) * math.prod(y.shape[1:])):
            columns = _stacked([padded[:, :, images, *(tap.windows for tap in each)] for each in segments]).flatten(3)
            found = product_in_segments(matrices, columns, None if bias is None else bias.reshape(groups, -1))
            results[:, images] = found.view(results[:, images].shape)
    return out


def _stacked(segments: list[Tensor]) -> Tensor:
    return torch.stack(segments, 1) if len(segments) > 1 else segments[0].unsqueeze(1).contiguous()


def _weight_gradient(x: Tensor, y: Tensor, windows: Windows, groups: int) -> Tensor:
    out = None
    if _is_depthwise(x, y.shape[1], groups, y):
        out = taps.weight_gradient(x, y, windows)
    return _weight_gradient_by_products(x, y, windows, groups) if out is None else out


def _weight_gradient_by_products(x: Tensor, y: Tensor, windows: Windows, groups: int) -> Tensor:
    elements = windows.of(x.contiguous()).unflatten(1, (groups, -1))
    rows = _as_rows(y, groups)
    out = x.new_empty(groups, rows.shape[1], elements.shape[2], *windows.kernel)
    size = rows.shape[2] * math.prod(windows.kernel)
    for some in _pieces(groups, size * out.shape[2]):
        for channels in _pieces(out.shape[2], size):
            part = out[some, :, channels]
            columns = _as_columns(elements[:, some, channels].flatten(1, 2), len(part))
            part.copy_(product(rows[some], columns.transpose(1, 2)).view(part.shape))
    return out.flatten(0, 1)


def weight_operands(
    gradient: Tensor, x: Tensor, weight: Tensor, settings: Sequence[Any]
) -> list[Callable[[], tuple[Tensor, Tensor]]]:
    """The weight's gradient is the sum of `a.mT @ b`, over the pairs that these functions make for a few images each.
    Both have a matrix for each group."""
    transposed, _, groups = settings[3:]
    windows = _windows(x, weight, settings)
    x, y = (gradient, x) if transposed else (x, gradient)

    def operands(images: slice) -> tuple[Tensor, Tensor]:
        return _as_rows(y[images], groups).mT, _as_columns(windows.of(x[images].contiguous()), groups).mT

    size = x.shape[1] * math.prod(windows.kernel) * math.prod(windows.counts)
    return [partial(operands, images) for images in _pieces(len(x), size)]


@fused
def _bias_gradient(gradient: Term) -> Term:
    return gradient.sum().to(gradient.dtype)


def _windows(x: Tensor, weight: Tensor, settings: Sequence[Any]) -> Windows:
    """Over the input; or for a transposed convolution, over the result."""
    *spacing, transposed, extra, groups = settings
    kernel = weight.shape[2:]
    channels = len(weight) if transposed else weight.shape[1] * groups
    if x.ndim not in (3, 4, 5) or (0 in x.shape[2:] and 0 not in x.shape[:2]):
        raise ValueError(f"an input of {x.shape} does not have one to three spatial axes, with values along each")
    if x.ndim != weight.ndim or x.shape[1] != channels or groups < 1 or len(weight) % groups:
        raise ValueError(f"a weight of {weight.shape} in {groups} groups does not fit an input of {x.shape}")
    stride, padding, dilation, extra = (each_axis(values, len(kernel)) for values in (*spacing, extra))
    if not transposed:
        return Windows.over(x.shape[2:], kernel, stride, padding, dilation)
    axes = list(zip(x.shape[2:], kernel, stride, padding, dilation, extra, strict=True))
    lengths = [(n - 1) * s - 2 * p + d * (k - 1) + e + 1 for n, k, s, p, d, e in axes]
    if min(lengths) < 1 or any(not 0 <= e < max(s, d) for _, _, s, _, d, e in axes):
        raise ValueError("the padding or the output's padding is too large")
    return Windows.over(lengths, kernel, stride, padding, dilation)._replace(counts=x.shape[2:])


def _layout(x: Tensor, weight: Tensor) -> torch.memory_format:
    return memory_format(weight if x.is_contiguous() else x)


@formula("convolution _convolution.default")
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """The settings are the stride, padding and dilation, whether it is transposed, its output's padding, and the
    groups."""
    if any(other is not None and other.dtype is not x.dtype for other in (weight, bias)):
        raise ValueError("the input, the weight and the bias differ in dtype")
    transposed, _, groups = settings[3:6]
    windows = _windows(x, weight, settings[:6])
    channels = weight.shape[1] * groups if transposed else len(weight)
    if bias is not None and bias.shape != (channels,):
        raise ValueError(f"a bias of {bias.shape} does not have one value for each of {channels} channels")
    layout = _layout(x, weight)
    out = (_spread if transposed else _convolve)(x, weight, bias, windows, groups, layout)
    return out.contiguous(memory_format=layout)


@formula("convolution_backward")
def _convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, _: Any, *rest: Any) -> tuple[Tensor | None, ...]:
    *settings, wanted = rest
    transposed, _, groups = settings[3:]
    windows = _windows(x, weight, settings)
    results: list[Tensor | None] = [None] * 3
    image = (weight.shape[1] * groups, *windows.lengths) if transposed else (len(weight), *windows.counts)
    if gradient.shape != (len(x), *image):
        raise ValueError(f"a gradient of {gradient.shape} does not fit {len(x)} results of {image}")
    if wanted[0]:
        layout = _layout(x, weight)
        found = (_convolve if transposed else _spread)(gradient, weight, None, windows, groups, layout)
        results[0] = found.contiguous(memory_format=layout)
    if wanted[1]:
        results[1] = _weight_gradient(*((gradient, x) if transposed else (x, gradient)), windows, groups)
    if wanted[2]:
        over = (-gradient.ndim, *range(2 - gradient.ndim, 0))
        results[2] = _bias_gradient(gradient, over=over).reshape(-1)
    return tuple(results)


@formula("col2im")
@in_float32
def _fold(
    columns: Tensor,
    lengths: Sequence[int],
    kernel: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Tensor:
    windows = Windows.over(lengths, kernel, stride, padding, dilation)
    return windows.add_up(columns.unflatten(-2, (-1, *kernel)).unflatten(-1, windows.counts)).contiguous()


@formula("unfold_backward")
@in_float32
def _unfold_backward(gradient: Tensor, shape: Sequence[int], dim: int, size: int, step: int) -> Tensor:
    if not shape or not size:
        return gradient.sum().expand(shape).clone()
    dim %= len(shape)
    windows = Windows.over([shape[dim]], [size], [step], [0], [1])
    return windows.add_up(gradient.movedim(dim, -1)).movedim(-1, dim).contiguous()
