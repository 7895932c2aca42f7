"""Layer, group, batch, RMS and weight normalization."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import compat
from ..table import formula, route
from .common import along, composite, in_float32

Gradients = tuple[Tensor | None, ...]
# After these factors, the square of the gap between any two finite values is finite.
_SHRINK = {torch.float32: 2.0**-66, torch.float64: 2.0**-514}


class _Centred(NamedTuple):
    """The deviations times the factor are the normalized values. The scale is 1 / √(variance + eps)."""

    deviations: Tensor
    factor: Tensor
    mean: Tensor
    variance: Tensor
    scale: Tensor


def _all_finite(variance: Tensor) -> bool:
    with compat.without_modes():
        return not variance.numel() or variance.max().item() < math.inf


def _centre(x: Tensor, dims: Sequence[int], eps: float) -> _Centred:
    """Where a square overflows, the deviations are made smaller, and the factor larger."""
    mean = x.mean(dims, True)
    deviations = x - mean
    variance = (deviations * deviations).mean(dims, True)
    scale = (variance + eps).rsqrt()
    if _all_finite(variance):
        return _Centred(deviations, scale, mean, variance, scale)
    shrink, overflowed = _SHRINK[x.dtype], variance.isinf()
    small = x * shrink - mean * shrink
    small_variance = (small * small).mean(dims, True)
    factor = (small_variance + eps * shrink * shrink).rsqrt()
    return _Centred(
        deviations=torch.where(overflowed, small, deviations),
        factor=torch.where(overflowed, factor, scale),
        mean=mean,
        variance=torch.where(overflowed, small_variance / shrink / shrink, variance),
        scale=torch.where(overflowed, factor * shrink, scale),
    )


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x.mul_(weight)
    return x if bias is None else x.add_(bias)


def _input_gradient(gradient: Tensor, normalized: Tensor, scale: Tensor, dims: Sequence[int]) -> Tensor:
    along_input = (gradient * normalized).mean(dims, True)
    return (gradient - gradient.mean(dims, True)).sub_(normalized * along_input).mul_(scale)


def _weight_gradients(gradient: Tensor, normalized: Tensor, dims: Sequence[int], wanted: Sequence[bool]) -> list[Any]:
    def total(x: Tensor) -> Tensor:
        return x.sum(dims) if dims else x.clone()

    return [total(gradient * normalized) if wanted[1] else None, total(gradient) if wanted[2] else None]


def _check_shapes(shape: Sequence[int], *tensors: Tensor | None) -> None:
    if any(x is not None and x.shape != tuple(shape) for x in tensors):
        raise ValueError(f"the weight, the bias or a statistic does not have shape {shape}")


@formula("native_layer_norm")
@in_float32
def _layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    if not shape or x.shape[-len(shape) :] != tuple(shape):
        raise ValueError(f"shape {x.shape} does not end with {shape}")
    _check_shapes(shape, weight, bias)
    centred = _centre(x.contiguous(), [*range(-len(shape), 0)], eps)
    return _affine(centred.deviations.mul_(centred.factor), weight, bias), centred.mean, centred.scale


@formula("native_layer_norm_backward")
@in_float32
def _layer_norm_backward(
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> Gradients:
    normalized, weighted = (x - mean).mul_(scale), gradient if weight is None else gradient * weight
    first = _input_gradient(weighted, normalized, scale, [*range(-len(shape), 0)]) if wanted[0] else None
    return first, *_weight_gradients(gradient, normalized, [*range(x.ndim - len(shape))], wanted)


def _by_channel(vector: Tensor | None, x: Tensor) -> Tensor | None:
    return None if vector is None else along(vector, 1, x.ndim)


def _all_but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


@formula("native_group_norm")
@in_float32
def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, size: int, groups: int, eps: float
) -> Any:
    _check_shapes([channels], weight, bias)
    centred = _centre(x.reshape(batch, groups, channels // groups, size), (2, 3), eps)
    normalized = centred.deviations.mul_(centred.factor).reshape(x.shape)
    out = _affine(normalized, _by_channel(weight, x), _by_channel(bias, x))
    return out, centred.mean.view(batch, groups), centred.scale.view(batch, groups)


@formula("native_group_norm_backward")
@in_float32
def _group_norm_backward(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    batch: int,
    channels: int,
    size: int,
    groups: int,
    wanted: Sequence[bool],
) -> Gradients:
    shape, scale = (batch, groups, channels // groups, size), scale[..., None, None]
    normalized = (x.reshape(shape) - mean[..., None, None]).mul_(scale)
    weighted = (gradient if weight is None else gradient * _by_channel(weight, x)).reshape(shape)
    first = _input_gradient(weighted, normalized, scale, (2, 3)).reshape(x.shape) if wanted[0] else None
    return first, *_weight_gradients(gradient, normalized.reshape(x.shape), _all_but_channels(x), wanted)


@route("batch_norm")
def _batch_norm_without_cudnn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Tensor:
    """torch ignores the last argument, and takes cuDNN whenever it can. An empty input reaches no kernel."""
    if x.ndim < 2 or not x.numel() or (not training and (running_mean is None or running_variance is None)):
        return NotImplemented
    return torch.native_batch_norm(x, weight, bias, running_mean, running_variance, training, momentum, eps)[0]


@formula("native_batch_norm _native_batch_norm_legit.default")
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    _check_shapes(x.shape[1:2], weight, bias, running_mean, running_variance)
    given = [None] * 2 if training else [running_mean, running_variance]
    out, mean, variance, scale = _normalize_channels(x, weight, bias, *given, eps)
    if not training:
        return out, scale.new_empty(0), scale.new_empty(0)
    unbiased = _unbiased(variance, math.prod(x.shape[2:]) * len(x))
    for running, new in ((running_mean, mean), (running_variance, unbiased)):
        if running is not None:
            running.copy_(running.to(new.dtype) * (1 - momentum) + new.view(-1) * momentum)
    return out, mean.view(-1), scale.view(-1)


def _unbiased(variance: Tensor, count: int) -> Tensor:
    result = variance * count / (count - 1)
    return result if _all_finite(result) else torch.where(result.isinf(), variance / (count - 1) * count, result)


@in_float32
def _normalize_channels(x: Tensor, *vectors_and_eps: Any) -> tuple[Tensor, ...]:
    weight, bias, mean, variance = (_by_channel(vector, x) for vector in vectors_and_eps[:4])
    eps = vectors_and_eps[4]
    if mean is None or variance is None:
        centred = _centre(x, _all_but_channels(x), eps)
    else:
        scale = (variance + eps).rsqrt()
        centred = _Centred(x - mean, scale, mean, variance, scale)
    out = _affine(centred.deviations, centred.factor if weight is None else centred.factor * weight, bias)
    return out, centred.mean, centred.variance, centred.scale


@formula("native_batch_norm_backward")
@in_float32
def _batch_norm_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    mean: Tensor,
    scale: Tensor,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> Gradients:
    if not training:
        mean, scale = running_mean, (running_variance + eps).rsqrt()
    normalized = (x - _by_channel(mean, x)).mul_(_by_channel(scale, x))
    sums = _weight_gradients(gradient, normalized, _all_but_channels(x), [training or flag for flag in wanted])
    first, count = None, math.prod(x.shape[2:]) * len(x)
    if wanted[0]:
        if training:
            gradient = normalized.mul_(_by_channel(sums[0] / -count, x)).add_(
                gradient - _by_channel(sums[1] / count, x)
            )
        first = gradient * _by_channel(scale if weight is None else scale * weight, x)
    return first, sums[0] if wanted[1] else None, sums[1] if wanted[2] else None


composite("_native_batch_norm_legit_no_training")
# CUDA alone has a fused kernel for it.
route("_fused_rms_norm")(partial(compat.run_composite, torch.ops.aten._fused_rms_norm.default))


@route("_weight_norm")
@in_float32
def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    return direction * (length / torch.norm_except_dim(direction, 2, dim))
