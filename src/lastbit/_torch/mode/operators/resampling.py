"""Interpolation, adaptive averages and the gradients of padding.

Along each axis in turn, from the last, a result is the rounded sum of a few inputs times their weights. The weights are
computed in float64, on the host.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...._operations.functions import Function
from ...._operations.reductions import Reduce
from ..table import formula
from . import taps
from .common import in_float32, memory_format

if TYPE_CHECKING:
    from ...._engines.cpu.taps.resampling import Resampling, Terms


class Taps(NamedTuple):
    """For each term of each result: which input it takes, and its weight. With no weights, each result is one input."""

    places: np.ndarray
    weights: np.ndarray | None = None

    def tensors(self, x: Tensor, axis: int) -> tuple[Tensor, Tensor | None]:
        places = torch.from_numpy(self.places.reshape(-1)).to(x.device)
        if self.weights is None:
            return places, None
        return places, torch.from_numpy(self.weights).to(x).view(*self.weights.shape, *[1] * (-axis - 1))

    def terms(self, axis: int, old: int, backward: bool) -> "Terms":
        from ...._engines.cpu.taps.resampling import Terms

        new = self.places.shape[-1]
        inputs = self.places.reshape(-1)
        results = np.arange(len(inputs)) % new
        weights = np.ones(len(inputs)) if self.weights is None else self.weights.reshape(-1).astype(np.float32)
        if backward:
            return Terms(axis, new, old, inputs, results, weights)
        kept = weights != 0
        return Terms(axis, old, new, results[kept], inputs[kept], weights[kept], copies=self.weights is None)


class Resizing:
    """A linear map of the last few axes, from images with the lengths `old`. Going forward, a term whose weight is zero
    is left out."""

    def __init__(self, axes: Sequence[Taps], old: Sequence[int]) -> None:
        self._axes = dict(enumerate(axes, -len(axes)))
        self._old = tuple(old)
        self._new = tuple(each.places.shape[-1] for each in axes)
        self._plans: dict[bool, Resampling] = {}

    def __call__(self, x: Tensor) -> Tensor:
        out = self._by_kernel(x, False, memory_format(x))
        return _resample(x, self._axes) if out is None else out

    def backward(self, gradient: Tensor, layout: torch.memory_format) -> Tensor:
        if gradient.shape[-len(self._new) :] != self._new:
            raise ValueError(f"a gradient of {gradient.shape} does not fit results of {self._new}")
        out = self._by_kernel(gradient, True, layout)
        return _resample_backward(gradient, self._axes, self._old) if out is None else out

    def _plan(self, backward: bool) -> "Resampling":
        from ...._engines.cpu.taps.resampling import Resampling

        if backward not in self._plans:
            axes = self._axes.items() if backward else reversed(self._axes.items())
            self._plans[backward] = Resampling([each.terms(axis, self._old[axis], backward) for axis, each in axes])
        return self._plans[backward]

    def _by_kernel(self, x: Tensor, backward: bool, layout: torch.memory_format) -> Tensor | None:
        lengths = self._old if backward else self._new
        if 0 in lengths or not taps.takes(x):
            return None
        if x.ndim == len(lengths) + 1:
            out = self._by_kernel(x.unsqueeze(0), backward, torch.contiguous_format)
            return None if out is None else out[0]
        if x.ndim != len(lengths) + 2:
            return None
        return taps.resample(x, self._plan(backward), lengths, layout)


@in_float32
def _resample(x: Tensor, axes: dict[int, Taps]) -> Tensor:
    layout = memory_format(x)
    for axis, each in reversed(axes.items()):
        places, weights = each.tensors(x, axis)
        x = x.index_select(axis, places)
        if weights is not None:
            x = x.unflatten(axis, each.places.shape).mul_(weights).masked_fill_(weights == 0, 0).sum(axis - 1)
    return x.contiguous(memory_format=layout)


@in_float32
def _resample_backward(gradient: Tensor, axes: dict[int, Taps], old: Sequence[int]) -> Tensor:
    for axis, each in axes.items():
        places, weights = each.tensors(gradient, axis)
        terms = gradient if weights is None else (gradient.unsqueeze(axis - 1) * weights).flatten(axis - 1, axis)
        lengths = list(gradient.shape)
        lengths[axis] = old[axis]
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
    angle = np.where(distance == 0, 1e-9, distance * math.pi)
    sin = Function("float64", "sin")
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
    width = max(step, 1)
    centres = (np.arange(new) + 0.5) * step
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
def _interpolation(name: str, old: tuple[int, ...], new: tuple[int, ...], *settings: Any) -> Resizing:
    aligned, *factors = (False, *settings) if "nearest" in name else settings
    if min(*old, *new) < 1:
        raise ValueError(f"cannot resize {old} to {new}")
    axes = zip(old, new, [*factors, *[None] * (len(new) - len(factors))], strict=True)
    if name == "upsample_nearest2d":  # here alone, torch ignores the factor of an axis that keeps its length
        return Resizing([_RULES[name](m, n, aligned, None if m == n else factor) for m, n, factor in axes], old)
    return Resizing([_RULES[name](m, n, aligned, factor) for m, n, factor in axes], old)


def _upsample(name: str, x: Tensor, lengths: Sequence[int], *settings: Any) -> Tensor:
    resize = _interpolation(name, tuple(x.shape[2:]), tuple(lengths), *settings)
    if x.dtype is torch.uint8 and "nearest" not in name:
        return resize(x.float()).round_().clamp_(0, 255).to(x.dtype)
    if not x.is_floating_point() and x.dtype is not torch.uint8:
        raise ValueError(f"cannot resize {x.dtype}")
    return resize(x)


def _upsample_backward(
    name: str, gradient: Tensor, lengths: Sequence[int], shape: Sequence[int], *settings: Any
) -> Tensor:
    resize = _interpolation(name, tuple(shape[2:]), tuple(lengths), *settings)
    return resize.backward(gradient, memory_format(gradient))


for _name in _RULES:
    formula(f"{_name}.default", integers=True)(partial(_upsample, _name))
    formula(f"{_name}_backward")(partial(_upsample_backward, _name))


# Adaptive averages


def _bins(old: int, new: int) -> Taps:
    if old < 1:
        raise ValueError("an empty axis has no average")
    first = np.arange(new) * old // max(new, 1)
    stop = -(np.arange(1, new + 1) * -old // max(new, 1))
    places = first + np.arange((stop - first).max(initial=1))[:, None]
    return Taps(np.minimum(places, stop - 1), (places < stop) / (stop - first))


@lru_cache(64)
def _binning(old: tuple[int, ...], new: tuple[int, ...]) -> Resizing:
    return Resizing(list(map(_bins, old, new)), old)


@formula("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average(x: Tensor, lengths: Sequence[int]) -> Tensor:
    return _binning(x.shape[-len(lengths) :], tuple(lengths))(x)


def _adaptive_average_backward(rank: int, gradient: Tensor, x: Tensor) -> Tensor:
    return _binning(x.shape[-rank:], gradient.shape[-rank:]).backward(gradient, memory_format(x))


for _rank in (2, 3):
    formula(f"_adaptive_avg_pool{_rank}d_backward")(partial(_adaptive_average_backward, _rank))


# Padding


@lru_cache(64)
def _padding(reflects: bool, old: tuple[int, ...], new: tuple[int, ...], pads: tuple[int, ...]) -> Resizing:
    axes = []
    for axis in range(-len(old), 0):
        last = old[axis] - 1
        places = np.arange(new[axis]) - pads[-2 * axis - 2]
        axes.append(Taps(last - abs(last - abs(places)) if reflects else np.clip(places, 0, last)))
    return Resizing(axes, old)


def _padding_backward(reflects: bool, gradient: Tensor, x: Tensor, pads: Sequence[int]) -> Tensor:
    rank = len(pads) // 2
    return _padding(reflects, x.shape[-rank:], gradient.shape[-rank:], tuple(pads)).backward(gradient, memory_format(x))


for _rank in (1, 2, 3):
    formula(f"reflection_pad{_rank}d_backward")(partial(_padding_backward, True))
    formula(f"replication_pad{_rank}d_backward")(partial(_padding_backward, False))
