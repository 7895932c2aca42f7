"""Losses. torch defines the others by calls to operators that are covered."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..arguments import map_tensors
from ..table import formula, route
from .common import in_float32, pointwise, promote_types, widen

_NONE, _MEAN, _SUM = range(3)
# The logarithm of a probability of zero. −∞ would give NaN gradients.
_NEVER = -1e30


def _slopes(name: str, gradient: Tensor, x: Tensor, target: Tensor, *settings: Any) -> Tensor:
    """By torch's decomposition, which cannot take the mean of nothing."""
    if not x.numel():
        return x + target
    return compat.DECOMPOSITIONS[getattr(torch.ops.aten, name).default](gradient, x, target, *settings)


for _name in ("mse_loss_backward", "huber_loss_backward", "binary_cross_entropy_backward"):
    formula(_name)(in_float32(partial(_slopes, _name)))


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses.mean() if reduction == _MEAN else losses.sum() if reduction == _SUM else losses


@formula("huber_loss")
@in_float32
def _huber(x: Tensor, target: Tensor, reduction: int = _MEAN, delta: float = 1) -> Tensor:
    if delta <= 0:
        raise ValueError(f"delta is {delta}")
    size = (x - target).abs()
    return _reduced(torch.where(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta)), reduction)


for _name in ("mse_loss", "smooth_l1_loss"):
    pointwise(_name)(compat.DECOMPOSITIONS[getattr(torch.ops.aten, _name).default])


@formula("smooth_l1_loss_backward")
@in_float32
def _smooth_l1_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    """torch's decomposition would give 0 for a NaN, and its kernels give NaN."""
    slopes = _slopes("smooth_l1_loss_backward", gradient, x, target, reduction, beta)
    return slopes.masked_fill((x - target).isnan(), math.nan)


@formula("binary_cross_entropy_with_logits")
def _with_logits(x: Tensor, target: Tensor, *rest: Any) -> Tensor:
    loss = compat.DECOMPOSITIONS[torch.ops.aten.binary_cross_entropy_with_logits.default]
    return loss(*map_tensors(widen, [x, target, *rest])).to(target.dtype)


@formula("soft_margin_loss")
@in_float32
def _soft_margin(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    return _reduced(torch.nn.functional.softplus(-target * x, threshold=40), reduction)


@formula("soft_margin_loss_backward")
@in_float32
def _soft_margin_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return -target * (-target * x).sigmoid() * (gradient / x.numel() if reduction == _MEAN else gradient)


@formula("binary_cross_entropy")
@in_float32
def _binary_cross_entropy(x: Tensor, target: Tensor, *rest: Any) -> Tensor:
    if not ((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)).all():
        raise ValueError("the input and the target must be from 0 to 1")
    return compat.DECOMPOSITIONS[torch.ops.aten.binary_cross_entropy.default](x, target, *rest)


def _classes(x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> tuple[int, Tensor, Tensor, Tensor]:
    """The axis of the classes; and with that axis kept, each target's class, whether it counts, and its weight."""
    axis = min(x.ndim - 1, 1)
    target = target.reshape(()) if x.ndim == 1 else target
    if target.shape != x.shape[:axis] + x.shape[axis + 1 :] or target.dtype not in (torch.int64, torch.uint8):
        raise ValueError(f"a target of {target.dtype} and {target.shape} does not fit an input of {x.shape}")
    counted = (target := target.long().unsqueeze(axis)) != ignored
    classes = target.masked_fill(~counted, 0)
    return (
        axis,
        classes,
        counted,
        counted.to(x.dtype) if weight is None else weight.view(x.shape[axis])[classes] * counted,
    )


@formula("nll_loss_forward nll_loss2d_forward")
@in_float32
def _negative_log_likelihood(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    axis, classes, counted, weights = _classes(x, target, weight, ignored)
    losses, total = torch.where(counted, -x.gather(axis, classes) * weights, 0).squeeze(axis), weights.sum()
    return losses.sum() / total if reduction == _MEAN else _reduced(losses, reduction), total


@formula("nll_loss_backward nll_loss2d_backward")
def _negative_log_likelihood_backward(
    gradient: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total: Tensor
) -> Tensor:
    wide = promote_types(x.dtype, torch.float32)
    axis, classes, counted, weights = _classes(x, target, weight, ignored)
    gradient = gradient.to(wide).reshape(classes.shape if reduction == _NONE else ())
    slopes = torch.where(counted, -(gradient / total if reduction == _MEAN else gradient) * weights.to(wide), 0)
    return x.new_zeros(x.shape).scatter_(axis, classes, slopes.to(x.dtype))


def _hinge(margins: Tensor) -> Tensor:
    """Unlike `relu`, and like torch's kernels for these losses, it gives 0 for NaN."""
    return torch.where(margins > 0, margins, 0)


@route("multi_margin_loss")
@in_float32
def _multi_margin(
    x: Tensor, target: Tensor, power: float = 1, margin: float = 1, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    if power not in (1, 2) or x.ndim > 2:
        raise ValueError("p must be 1 or 2, and the input a vector or a matrix")
    rows = torch.atleast_2d(x)
    classes = target.reshape(len(rows), 1)
    losses = _hinge(margin - rows.gather(1, classes) + rows).scatter(1, classes, 0).pow(power).mean(1)
    losses = losses if weight is None else losses * weight.view(rows.shape[1])[classes[:, 0]]
    return _reduced(losses.reshape(target.shape), reduction)


@route("multilabel_margin_loss")
@in_float32
def _multilabel_margin(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    rows, labels = torch.atleast_2d(x), torch.atleast_2d(target)
    if rows.shape != labels.shape or x.ndim > 2:
        raise ValueError(f"a target of {target.shape} does not fit an input of {x.shape}")
    listed = (labels < 0).cumsum(1) == 0
    labels = labels * listed
    wrong = torch.zeros_like(labels).scatter_add_(1, labels, listed.long()) == 0
    margins = _hinge(1 - rows.gather(1, labels)[:, :, None] + rows[:, None])
    losses = torch.where(listed[:, :, None] & wrong[:, None], margins, 0).sum((1, 2)) / rows.shape[1]
    return _reduced(losses.reshape(x.shape[:-1]), reduction)


@route("ctc_loss")
@in_float32
def _connectionist_temporal(
    logarithms: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    """The forward recursion, which autograd differentiates."""
    steps = (logarithms if logarithms.ndim == 3 else logarithms.unsqueeze(1)).clamp(min=_NEVER)
    device, batch = steps.device, steps.shape[1]
    times, lengths = (torch.as_tensor(x, device=device).long().view(batch, 1) for x in (input_lengths, target_lengths))
    if times.max() > len(steps) or min(times.min(), lengths.min()) < 0:
        raise ValueError("a length is out of range")
    heard = torch.arange(len(steps), device=device)[:, None] < times.T
    steps = steps.masked_fill(~heard[:, :, None], 0)  # padding may hold anything
    inside = torch.arange(int(lengths.max()), device=device) < lengths
    states = torch.full((batch, 2 * inside.shape[1] + 1), blank, device=device)
    targets = targets.to(device).long()
    states[:, 1::2][inside] = (
        targets[:, : inside.shape[1]][inside] if targets.ndim == 2 else targets[: int(lengths.sum())]
    )
    skips = torch.constant_pad_nd(states[:, 2:] != states[:, :-2], [min(2, states.shape[1]), 0])
    paths = torch.constant_pad_nd(steps.new_zeros(batch, 1), [0, states.shape[1] - 1], _NEVER)
    for time, emitted in enumerate(steps.gather(2, states.expand(len(steps), -1, -1))):
        before = torch.constant_pad_nd(paths, [2, 0], _NEVER)
        ways = torch.stack([paths, before[:, 1:-1], before[:, :-2].masked_fill(~skips, _NEVER)])
        paths = torch.where(time < times, ways.logsumexp(0) + emitted, paths)
    ends = torch.constant_pad_nd(paths, [1, 0], _NEVER).gather(1, torch.cat([2 * lengths, 2 * lengths + 1], 1))
    losses = -ends.logsumexp(1)
    # torch's gradient also has that of the probabilities' sum, which a log_softmax before it cancels.
    mass = (steps.exp().sum(2) * heard).sum(0)
    losses = torch.where(
        losses > _NEVER / -2, 0 if zero_infinity else math.inf, losses + (mass - mass.detach()).nan_to_num(0)
    )
    if reduction == _MEAN:
        losses = losses / lengths[:, 0].clamp(min=1)
    return _reduced(losses.reshape(logarithms.shape[1:-1]), reduction)
