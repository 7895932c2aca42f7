"""Losses. torch defines the others by calls to operators that are covered."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._arithmetic.formulas.graph import working
from ..arguments import tensors_in
from ..fusion import Term, fused, where
from ..table import formula, route
from .activations import log_sigmoid
from .common import dtype_name, in_float32, like_first, narrow, promote_types, result_dtype, widen
from .elementwise import Result, promoting

_NONE, _MEAN, _SUM = range(3)
# The logarithm of a probability of zero. −∞ would give NaN gradients.
_NEVER = -1e30
# torch's limits in the binary cross entropy, and in its gradient's divisor.
_LEAST_LOGARITHM = -100
_LEAST_VARIANCE = 1e-12


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses.mean() if reduction == _MEAN else losses.sum() if reduction == _SUM else losses


def _count(x: Tensor, reduction: int) -> int:
    """What a loss is divided by."""
    return max(x.numel(), 1) if reduction == _MEAN else 1


def _every_axis(*tensors: Tensor) -> tuple[int, ...]:
    return tuple(range(-max([x.ndim for x in tensors]), 0))


def _loss(term: Callable[..., Term], result: Result) -> Callable[..., Tensor]:
    """The entry of a loss of an input and a target. One kernel finds its terms and adds them up."""
    kernels = {
        _NONE: promoting(term, result),
        _MEAN: promoting(lambda *arguments: term(*arguments).mean(), result),
        _SUM: promoting(lambda *arguments: term(*arguments).sum(), result),
    }

    def run(x: Tensor, target: Tensor, reduction: int = _MEAN, *settings: float) -> Tensor:
        if reduction not in (_MEAN, _SUM):
            return kernels[_NONE](x, target, *settings)
        return kernels[reduction](x, target, *settings, over=_every_axis(x, target)).view(())

    return run


_slopes = partial(promoting, result="first")


@formula("mse_loss", in_mode=False)
@partial(_loss, result="promoted")
def _mean_square(x: Term, target: Term) -> Term:
    gap = x - target
    return gap * gap


@_slopes
def _square_slopes(gradient: Term, x: Term, target: Term, factor: Term) -> Term:
    return factor * (x - target) * gradient


@formula("mse_loss_backward", in_mode=False)
def _mean_square_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _square_slopes(gradient, x, target, 2 / _count(x, reduction))


@partial(_loss, result="first")
def _huber_loss(x: Term, target: Term, delta: Term) -> Term:
    size = (x - target).abs()
    return where(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta))


@formula("huber_loss", in_mode=False)
def _huber(x: Tensor, target: Tensor, reduction: int = _MEAN, delta: float = 1) -> Tensor:
    if delta <= 0:
        raise ValueError(f"delta is {delta}")
    return _huber_loss(x, target, reduction, delta)


@_slopes
def _huber_slopes(gradient: Term, x: Term, target: Term, share: Term, delta: Term) -> Term:
    gap = x - target
    steepest = share * gradient * delta
    return where(gap < -delta, -steepest, where(gap > delta, steepest, share * gap * gradient))


@formula("huber_loss_backward", in_mode=False)
def _huber_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    return _huber_slopes(gradient, x, target, 1 / _count(x, reduction), delta)


@partial(_loss, result="promoted")
def _smooth_l1_loss(x: Term, target: Term, beta: Term) -> Term:
    size = (x - target).abs()
    return where(size < beta, 0.5 * (size * size) / beta, size - 0.5 * beta)


@formula("smooth_l1_loss", in_mode=False)
def _smooth_l1(x: Tensor, target: Tensor, reduction: int = _MEAN, beta: float = 1) -> Tensor:
    return _smooth_l1_loss(x, target, reduction, beta)


@_slopes
def _smooth_l1_slopes(gradient: Term, x: Term, target: Term, share: Term, beta: Term) -> Term:
    gap = x - target
    sign = where(gap > 0, 1, where(gap < 0, -1, gap + 0))
    return where(gap.abs() < beta, share * gradient * gap / beta, share * gradient * sign)


@formula("smooth_l1_loss_backward", in_mode=False)
def _smooth_l1_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    return _smooth_l1_slopes(gradient, x, target, 1 / _count(x, reduction), beta)


# The binary cross entropies add up their terms afterwards, so that a doubt about one logarithm costs only that term.


@fused
def _logit_terms(x: Term, target: Term, weight: Term | None, extra_for_positives: Term | None) -> Term:
    """Each step has the dtype of its own operands."""
    logarithm = log_sigmoid(x)
    if extra_for_positives is not None:
        logarithm = (extra_for_positives * target + 1) * logarithm
    losses = (1 - target) * x - logarithm
    return (losses if weight is None else losses * weight).to(working(target.dtype))


def _as_factor(weights: Tensor, *others: Tensor) -> Tensor:
    """Integers, and a lone number, take the wide dtype of what they multiply."""
    if weights.is_floating_point() and (weights.ndim or not others[0].ndim):
        return weights
    return weights.to(promote_types(result_dtype(others), torch.float32))


@formula("binary_cross_entropy_with_logits")
def _with_logits(
    x: Tensor, target: Tensor, weight: Tensor | None = None, positives: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    extra = None if positives is None else _as_factor(widen(positives) - 1, target)
    if weight is not None:
        weight = _as_factor(weight, *tensors_in([x, target, extra]))
    return narrow(_reduced(_logit_terms(x, target, weight, extra), reduction), target.dtype)


@formula("soft_margin_loss")
@in_float32
def _soft_margin(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    return _reduced(torch.nn.functional.softplus(-target * x, threshold=40), reduction)


@formula("soft_margin_loss_backward")
@in_float32
def _soft_margin_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return -target * (-target * x).sigmoid() * (gradient / x.numel() if reduction == _MEAN else gradient)


@fused
def _are_probabilities(x: Term, target: Term) -> Term:
    return (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)


@partial(promoting, result="wide")
def _binary_terms(x: Term, target: Term, weight: Term | None) -> Term:
    losses = (target - 1) * (-x).log1p().clamp(_LEAST_LOGARITHM) - target * x.log().clamp(_LEAST_LOGARITHM)
    return losses if weight is None else losses * weight


@formula("binary_cross_entropy")
def _binary_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN) -> Tensor:
    if not _are_probabilities(x, target).all():
        raise ValueError("the input and the target must be from 0 to 1")
    return like_first(_reduced(_binary_terms(x, target, weight), reduction), [x])


@_slopes
def _binary_slopes(gradient: Term, x: Term, target: Term, weight: Term | None, count: Term) -> Term:
    slopes = gradient * (x - target) / (x * (1 - x)).clamp(_LEAST_VARIANCE)
    return (slopes if weight is None else slopes * weight) / count


@formula("binary_cross_entropy_backward", in_mode=False)
def _binary_cross_entropy_backward(
    gradient: Tensor, x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    return _binary_slopes(gradient, x, target, weight, _count(x, reduction))


class Classes(NamedTuple):
    """Their axis; and with that axis kept, each target's class, whether it counts, and any weight that it has."""

    axis: int
    indices: Tensor
    counted: Tensor
    weights: Tensor | None


def classes_of(x: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> Classes:
    axis = min(x.ndim - 1, 1)
    target = target.reshape(()) if x.ndim == 1 else target
    if target.shape != x.shape[:axis] + x.shape[axis + 1 :] or target.dtype not in (torch.int64, torch.uint8):
        raise ValueError(f"a target of {target.dtype} and {target.shape} does not fit an input of {x.shape}")
    target = target.long().unsqueeze(axis)
    counted = target != ignored
    indices = target * counted
    return Classes(axis, indices, counted, None if weight is None else weight.view(x.shape[axis])[indices])


@fused
def _likelihoods(chosen: Term, counted: Term, weights: Term | None, reduced: bool, mean: bool) -> tuple[Term, Term]:
    """The loss, and the total weight, which stays wide."""
    shares = counted.to(working(chosen.dtype))
    shares = shares if weights is None else weights * shares
    losses = where(counted, -chosen * shares, 0)
    if reduced:
        losses = losses.sum() / shares.sum() if mean else losses.sum()
    return losses.to(chosen.dtype), shares.sum()


def likelihood(chosen: Tensor, classes: Classes, reduction: int) -> tuple[Tensor, Tensor]:
    """From the input's value at each target."""
    reduced = reduction in (_MEAN, _SUM)
    settings = reduced, reduction == _MEAN
    losses, total = _likelihoods(chosen, classes.counted, classes.weights, *settings, over=_every_axis(chosen))
    return losses.view(()) if reduced else losses.squeeze(classes.axis), total.view(())


@formula("nll_loss_forward nll_loss2d_forward", in_mode=False)
def _negative_log_likelihood(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    classes = classes_of(x, target, weight, ignored)
    return likelihood(x.gather(classes.axis, classes.indices), classes, reduction)


@fused
def _likelihood_slopes(gradient: Term, counted: Term, weights: Term | None, total: Term | None, dtype: str) -> Term:
    wide = working(dtype)
    slopes = -gradient.to(wide)
    slopes = slopes if total is None else (slopes / total).to(wide)
    return where(counted, slopes if weights is None else slopes * weights.to(wide), 0).to(dtype)


def likelihood_slopes(gradient: Tensor, classes: Classes, reduction: int, total: Tensor, dtype: torch.dtype) -> Tensor:
    """The input's gradient at each target."""
    gradient = gradient.reshape(classes.indices.shape if reduction == _NONE else ())
    divisor = total if reduction == _MEAN else None
    return _likelihood_slopes(gradient, classes.counted, classes.weights, divisor, dtype_name(dtype))


@formula("nll_loss_backward nll_loss2d_backward", in_mode=False)
def _negative_log_likelihood_backward(
    gradient: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total: Tensor
) -> Tensor:
    classes = classes_of(x, target, weight, ignored)
    slopes = likelihood_slopes(gradient, classes, reduction, total, x.dtype)
    return x.new_zeros(x.shape).scatter_(classes.axis, classes.indices, slopes)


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
    rows = torch.atleast_2d(x)
    labels = torch.atleast_2d(target)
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
    device = steps.device
    batch = steps.shape[1]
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
