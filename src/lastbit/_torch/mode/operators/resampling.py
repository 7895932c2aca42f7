"""Interpolation, adaptive averages and the gradients of padding.

Along each axis in turn, from the last, a result is the rounded sum of a few inputs times their weights. The weights are
computed in float64, on the host.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...._operations.functions import Function
from ...._operations.reductions import Reduce
from ..table import formula
from .common import in_float32, memory_format


class Taps(NamedTuple):
    """For each term of each result: which input it takes, and its weight. With no weights, each result is one input."""

    places: np.ndarray
    weights: np.ndarray | None = None


def _tensors(taps: Taps, x: Tensor, axis: int) -> tuple[Tensor, Tensor | None]:
    places = torch.from_numpy(taps.places.reshape(-1)).to(x.device)
    if taps.weights is None:
        return places, None
    return places, torch.from_numpy(taps.weights).to(x).view(*taps.weights.shape, *[1] * (-axis - 1))


def _resample(x: Tensor, axes: Sequence[Taps]) -> Tensor:
    layout = memory_format(x)
    for axis, taps in zip(range(-1, -4, -1), reversed(axes), strict=False):
        places, weights = _tensors(taps, x, axis)
        x = x.index_select(axis, places)
        if weights is not None:
            x = x.unflatten(axis, taps.places.shape).mul_(weights).masked_fill_(weights == 0, 0).sum(axis - 1)
    return x.contiguous(memory_format=layout)


def _resample_backward(gradient: Tensor, axes: Sequence[Taps], shape: Sequence[int]) -> Tensor:
    for axis, taps in enumerate(axes, -len(axes)):
        places, weights = _tensors(taps, gradient, axis)
        terms = gradient if weights is None else (gradient.unsqueeze(axis - 1) * weights).flatten(axis - 1, axis)
        lengths = list(gradient.shape)
        lengths[axis] = shape[axis]
        gradient = gradient.new_zeros(lengths).index_add_(axis, places, terms)
    return gradient


# Interpolation. Each rule takes the input's length, the result's, whether their corners align, and any scale factor.


def _step(old: int, new: int, aligned: bool, factor: float | None) -> float:
    if aligned:
        return (old - 1) / (new - 1) if new > 1 else 0.0
    return 1 / factor if factor else old / new


def _nearest(offset: float, old: int, new: int, aligned: bool, factor: float | None) -> Taps:
    """In float32, since torch's roundings decide between the two neighbours."""
    places = np.float32((np.arange(new) + offset) * float(np.float32(_step(old, new, False, factor))))
    return Taps(np.minimum(places.astype(np.int64), old - 1))


def _cubic(a: float, distance: np.ndarray) -> np.ndarray:
    x = abs(distance)
    return np.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, np.where(x < 2, (((x - 5) * x + 8) * x - 4) * a, 0))


def _triangle(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - abs(distance), 0)


def _lanczos(distance: np.ndarray) -> np.ndarray:
    angle, sin = np.where(distance == 0, 1e-9, distance * math.pi), Function("float64", "sin")
    return np.where(abs(distance) < 3, 3 * sin(angle) * sin(angle / 3) / (angle * angle), 0)


Filter = Callable[[np.ndarray], np.ndarray]


def _interpolating(filter: Filter, reach: int, old: int, new: int, aligned: bool, factor: float | None) -> Taps:
    if old == new and reach == 1:
        return Taps(np.arange(new))
    half = 0 if aligned else 0.5
    centres = (np.arange(new) + half) * _step(old, new, aligned, factor) - half
    centres = np.maximum(centres, 0) if reach == 1 else centres
    places = np.floor(centres) + np.arange(1 - reach, reach + 1)[:, None]
    return Taps(np.clip(places, 0, old - 1).astype(np.int64), filter(places - centres))


def _antialiasing(filter: Filter, reach: int, old: int, new: int, aligned: bool, factor: float | None) -> Taps:
    """The filter widens as the image shrinks, and its weights inside the image add up to 1."""
    if old == new:
        return Taps(np.arange(new))
    step = _step(old, new, aligned, factor)
    width, centres = max(step, 1), (np.arange(new) + 0.5) * step
    first, stop = (np.clip(np.trunc(centres + side * reach * width + 0.5), 0, old) for side in (-1, 1))
    places = first + np.arange(max((stop - first).max(), 1))[:, None]
    weights = np.where(places < stop, filter((places + 0.5 - centres) / width), 0)
    totals = Reduce("float64", "sum", (-2,))(weights)
    return Taps(np.minimum(places, stop - 1).astype(np.int64), weights / np.where(totals == 0, 1, totals))


Rule = Callable[[int, int, bool, float | None], Taps]
_LINEAR = partial(_interpolating, _triangle, 1)
_RULES: dict[str, Rule] = {
    **{f"upsample_nearest{rank}d": partial(_nearest, 0) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": partial(_nearest, 0.5) for rank in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), _LINEAR),
    "upsample_bicubic2d": partial(_interpolating, partial(_cubic, -0.75), 2),
    "_upsample_bilinear2d_aa": partial(_antialiasing, _triangle, 1),
    "_upsample_bicubic2d_aa": partial(_antialiasing, partial(_cubic, -0.5), 2),
    "_upsample_lanczos2d_aa": partial(_antialiasing, _lanczos, 3),
}


@lru_cache(64)
def _taps(name: str, old: tuple[int, ...], new: tuple[int, ...], *settings: Any) -> list[Taps]:
    aligned, *factors = (False, *settings) if "nearest" in name else settings
    if min(*old, *new) < 1:
        raise ValueError(f"cannot resize {old} to {new}")
    axes = zip(old, new, [*factors, *[None] * (len(new) - len(factors))], strict=True)
    if name == "upsample_nearest2d":  # here alone, torch ignores the factor of an axis that keeps its length
        return [_RULES[name](m, n, aligned, None if m == n else factor) for m, n, factor in axes]
    return [_RULES[name](m, n, aligned, factor) for m, n, factor in axes]


@in_float32
def _upsample(name: str, x: Tensor, lengths: Sequence[int], *settings: Any) -> Tensor:
    axes = _taps(name, tuple(x.shape[2:]), tuple(lengths), *settings)
    if x.dtype is torch.uint8 and "nearest" not in name:
        return _resample(x.float(), axes).round_().clamp_(0, 255).to(x.dtype)
    if not x.is_floating_point() and x.dtype is not torch.uint8:
        raise ValueError(f"cannot resize {x.dtype}")
    return _resample(x, axes)


@in_float32
def _upsample_backward(
    name: str, gradient: Tensor, lengths: Sequence[int], shape: Sequence[int], *settings: Any
) -> Tensor:
    return _resample_backward(gradient, _taps(name, tuple(shape[2:]), tuple(lengths), *settings), shape)


for _name in _RULES:
    formula(f"{_name}.default", integers=True)(partial(_upsample, _name))
    formula(f"{_name}_backward")(partial(_upsample_backward, _name))


# Adaptive averages


def _bins(old: int, new: int) -> Taps:
    if old < 1:
        raise ValueError("an empty axis has no average")
    first, stop = np.arange(new) * old // max(new, 1), -(np.arange(1, new + 1) * -old // max(new, 1))
    places = first + np.arange((stop - first).max(initial=1))[:, None]
    return Taps(np.minimum(places, stop - 1), (places < stop) / (stop - first))


@formula("_adaptive_avg_pool2d _adaptive_avg_pool3d")
@in_float32
def _adaptive_average(x: Tensor, lengths: Sequence[int]) -> Tensor:
    return _resample(x, list(map(_bins, x.shape[-len(lengths) :], lengths)))


@in_float32
def _adaptive_average_backward(rank: int, gradient: Tensor, x: Tensor) -> Tensor:
    return _resample_backward(gradient, list(map(_bins, x.shape[-rank:], gradient.shape[-rank:])), x.shape)


for _rank in (2, 3):
    formula(f"_adaptive_avg_pool{_rank}d_backward")(partial(_adaptive_average_backward, _rank))


# Padding


@in_float32
def _padding_backward(reflects: bool, gradient: Tensor, x: Tensor, pads: Sequence[int]) -> Tensor:
    axes = []
    for axis in range(-len(pads) // 2, 0):
        last, places = x.shape[axis] - 1, np.arange(gradient.shape[axis]) - pads[-2 * axis - 2]
        axes.append(Taps(last - abs(last - abs(places)) if reflects else np.clip(places, 0, last)))
    return _resample_backward(gradient, axes, x.shape)


for _rank in (1, 2, 3):
    formula(f"reflection_pad{_rank}d_backward")(partial(_padding_backward, True))
    formula(f"replication_pad{_rank}d_backward")(partial(_padding_backward, False))
