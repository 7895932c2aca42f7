"""Layer, group, batch, RMS and weight normalization. Statistics and the weights' gradients stay wide."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._arithmetic.formulas.graph import working
from .. import compat, dependence
from ..fusion import Term, fused, where
from ..table import formula, route
from .common import along, composite, in_float32

Results = tuple[Tensor | None, ...]
# After these factors, the square of the gap between any two finite values is finite.
_SHRINK = {"float32": 2.0**-66, "float64": 2.0**-514}


class _Centred(NamedTuple):
    """The deviations times the factor are the normalized values. The scale is 1 / √(variance + eps)."""

    deviations: Term
    factor: Term
    mean: Term
    variance: Term
    scale: Term


def _centre(x: Term, eps: Term) -> _Centred:
    """Where a square overflows, the deviations are made smaller, and the factor larger."""
    mean = x.mean()
    deviations = x - mean
    variance = (deviations * deviations).mean()
    scale = (variance + eps).rsqrt()

    shrink = _SHRINK[working(x.dtype)]
    small = x * shrink - mean * shrink
    small_variance = (small * small).mean()
    factor = (small_variance + eps * shrink * shrink).rsqrt()
    if_overflowed = partial(where, variance == math.inf, rare=True)
    return _Centred(
        deviations=if_overflowed(small, deviations),
        factor=if_overflowed(factor, scale),
        mean=mean,
        variance=if_overflowed(small_variance / shrink / shrink, variance),
        scale=if_overflowed(factor * shrink, scale),
    )


def _times(x: Term, weight: Term | None) -> Term:
    return x if weight is None else x * weight


def _plus(x: Term, bias: Term | None) -> Term:
    return x if bias is None else x + bias


@fused
def _normalize(x: Term, weight: Term | None, bias: Term | None, eps: Term) -> tuple[Term, ...]:
    centred = _centre(x, eps)
    out = _plus(_times(centred.deviations * centred.factor, weight), bias)
    return out.to(x.dtype), centred.mean, centred.scale


@fused
def _input_gradient(gradient: Term, x: Term, mean: Term, scale: Term, weight: Term | None) -> Term:
    normalized = (x - mean) * scale
    weighted = _times(gradient, weight)
    along_input = (weighted * normalized).mean()
    return ((weighted - weighted.mean() - normalized * along_input) * scale).to(gradient.dtype)


@fused
def _weight_gradients(gradient: Term, x: Term, mean: Term, scale: Term, summed: bool) -> tuple[Term, ...]:
    """The weight's and the bias's. With nothing to sum, a zero keeps its sign."""
    terms = gradient * ((x - mean) * scale), gradient.to(working(gradient.dtype))
    return (terms[0].sum(), gradient.sum()) if summed else terms


def weight_terms(gradient: Tensor, x: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    """What the gradient of a normalization's weight is the sum of."""
    return _weight_gradients(gradient, x, mean, scale, False)[0]


def _if_wanted(gradients: Sequence[Tensor], shape: Sequence[int], wanted: Sequence[bool]) -> list[Tensor | None]:
    return [x.reshape(shape) if flag else None for x, flag in zip(gradients, wanted, strict=True)]


def _check_shapes(shape: Sequence[int], *tensors: Tensor | None) -> None:
    shape = tuple(shape)
    for x in tensors:
        if x is not None and x.shape != shape:
            raise ValueError(f"the weight, the bias or a statistic does not have shape {shape}")


# Layer normalization


@formula("native_layer_norm", in_mode=False)
def _layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Results:
    if not shape or x.shape[-len(shape) :] != tuple(shape):
        raise ValueError(f"shape {x.shape} does not end with {shape}")
    _check_shapes(shape, weight, bias)
    return _normalize(x.contiguous(), weight, bias, eps, over=tuple(range(-len(shape), 0)))


@formula("native_layer_norm_backward", in_mode=False)
def _layer_norm_backward(
    gradient: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> Results:
    axes = tuple(range(-x.ndim, 0))
    leading, own = axes[: -len(shape)], axes[-len(shape) :]
    of_input = _input_gradient(gradient, x, mean, scale, weight, over=own) if wanted[0] else None
    if not any(wanted[1:]):
        return of_input, None, None
    of_weights = _weight_gradients(gradient, x, mean, scale, bool(leading), over=leading)
    return of_input, *_if_wanted(of_weights, shape, wanted[1:])


# Group normalization, of tensors of shape (batch, groups, channels in a group, places)

_WITHIN_GROUP, _WITHIN_CHANNEL = (-2, -1), (-4, -1)


def _by_group(vector: Tensor | None, shape: Sequence[int]) -> Tensor | None:
    return None if vector is None else vector.reshape(shape[1], shape[2], 1)


@formula("native_group_norm", in_mode=False)
def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, size: int, groups: int, eps: float
) -> Results:
    _check_shapes([channels], weight, bias)
    shape = batch, groups, channels // groups, size
    weights = _by_group(weight, shape), _by_group(bias, shape)
    out, mean, scale = _normalize(x.reshape(shape), *weights, eps, over=_WITHIN_GROUP)
    return out.reshape(x.shape), mean.view(batch, groups), scale.view(batch, groups)


@formula("native_group_norm_backward", in_mode=False)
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
) -> Results:
    shape = batch, groups, channels // groups, size
    tensors = gradient.reshape(shape), x.reshape(shape), mean[..., None, None], scale[..., None, None]
    of_input = None
    if wanted[0]:
        of_input = _input_gradient(*tensors, _by_group(weight, shape), over=_WITHIN_GROUP).reshape(x.shape)
    if not any(wanted[1:]):
        return of_input, None, None
    return of_input, *_if_wanted(_weight_gradients(*tensors, True, over=_WITHIN_CHANNEL), [channels], wanted[1:])


# Batch normalization. Here the weight multiplies the scale first.


def _by_channel(x: Tensor, *vectors: Tensor | None) -> list[Tensor | None]:
    return [None if vector is None else along(vector, 1, x.ndim) for vector in vectors]


def _all_but_channels(x: Tensor) -> tuple[int, ...]:
    return -x.ndim, *range(2 - x.ndim, 0)


def _count(x: Tensor) -> int:
    """Of the values in a channel."""
    return math.prod(x.shape[2:]) * x.shape[0]


@fused
def _normalize_channels(x: Term, weight: Term | None, bias: Term | None, eps: Term) -> tuple[Term, ...]:
    centred = _centre(x, eps)
    out = _plus(centred.deviations * _times(centred.factor, weight), bias)
    return out.to(x.dtype), centred.mean, centred.variance, centred.scale


@fused
def _scale_of(variance: Term, eps: Term) -> Term:
    return (variance + eps).rsqrt()


@fused
def _normalize_as_given(x: Term, mean: Term, scale: Term, weight: Term | None, bias: Term | None) -> Term:
    return _plus((x - mean) * _times(scale, weight), bias).to(x.dtype)


@fused
def _moving_average(running: Term, new: Term, momentum: Term, count: Term | None) -> Term:
    """Given a count, `new` is a variance, which is first made unbiased."""
    if count is not None:
        unbiased = new * count / (count - 1)
        new = where(unbiased.abs() == math.inf, new / (count - 1) * count, unbiased)
    return (running.to(new.dtype) * (1 - momentum) + new * momentum).to(running.dtype)


@fused
def _channels_gradient(
    gradient: Term, x: Term, mean: Term, scale: Term, weight: Term | None, of_weight: Term, of_bias: Term
) -> Term:
    """`of_weight` and `of_bias` are their gradients' means, the first with its sign changed."""
    centred = (x - mean) * scale * of_weight + (gradient - of_bias)
    return (centred * _times(scale, weight)).to(gradient.dtype)


@fused
def _means(of_weight: Term, of_bias: Term, count: Term) -> tuple[Term, ...]:
    return of_weight / (0 - count), of_bias / count


@fused
def _scaled_gradient(gradient: Term, scale: Term, weight: Term | None) -> Term:
    return (gradient * _times(scale, weight)).to(gradient.dtype)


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
    if training:
        dependence.note(dependence.BATCH_NORM)
    return torch.native_batch_norm(x, weight, bias, running_mean, running_variance, training, momentum, eps)[0]


@route("instance_norm")
def _instance_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor | None, *rest: Any
) -> Tensor:
    """torch's own formula, which is a batch norm of one example with all the channels. Only running statistics join
    the examples."""
    run = partial(compat.run_composite, torch.ops.aten.instance_norm.default, x, weight, bias, running_mean, *rest)
    return dependence.excused(run) if running_mean is None else run()


@formula("native_batch_norm _native_batch_norm_legit.default", in_mode=False)
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Results:
    _check_shapes(x.shape[1:2], weight, bias, running_mean, running_variance)
    if not training and running_mean is not None and running_variance is not None:
        scale = _scale_of(running_variance, eps)
        out = _normalize_as_given(x, *_by_channel(x, running_mean, scale, weight, bias))
    else:
        weights = _by_channel(x, weight, bias)
        out, mean, variance, scale = _normalize_channels(x, *weights, eps, over=_all_but_channels(x))
    if not training:
        return out, scale.new_empty(0), scale.new_empty(0)
    if running_mean is not None:
        running_mean.copy_(_moving_average(running_mean, mean.view(-1), momentum, None))
    if running_variance is not None:
        running_variance.copy_(_moving_average(running_variance, variance.view(-1), momentum, _count(x)))
    return out, mean.view(-1), scale.view(-1)


def statistics_by_channel(
    x: Tensor, running_mean: Tensor, running_variance: Tensor, mean: Tensor, scale: Tensor, training: bool, eps: float
) -> list[Tensor]:
    """The mean and the scale that a batch norm used, in shapes that broadcast."""
    if not training:
        mean = running_mean
        scale = _scale_of(running_variance, eps)
    return [along(vector, 1, x.ndim) for vector in (mean, scale)]


@formula("native_batch_norm_backward", in_mode=False)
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
) -> Results:
    statistics = statistics_by_channel(x, running_mean, running_variance, mean, scale, training, eps)
    weights = _by_channel(x, weight)
    of_input = None
    if wanted[0] and not training:
        of_input = _scaled_gradient(gradient, statistics[1], *weights)
    if not (training or any(wanted[1:])):
        return of_input, None, None
    sums = _weight_gradients(gradient, x, *statistics, True, over=_all_but_channels(x))
    if wanted[0] and training:
        of_input = _channels_gradient(gradient, x, *statistics, *weights, *_means(*sums, _count(x)))
    return of_input, *_if_wanted(sums, x.shape[1:2], wanted[1:])


composite("_native_batch_norm_legit_no_training")
# CUDA alone has a fused kernel for it.
route("_fused_rms_norm")(partial(compat.run_composite, torch.ops.aten._fused_rms_norm.default))


@route("_weight_norm")
@in_float32
def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    return direction * (length / torch.norm_except_dim(direction, 2, dim))
