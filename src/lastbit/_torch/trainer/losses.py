"""Gives each term of a loss one weight, however the step is split.

A trainer scales a loss by the micro-batch's size, their number and the number of ranks. In float32 each of those steps
rounds, so 1/3/4 need not be 1/12. Here a loss becomes float64 as soon as it is one number. Its terms then get their
weight by one rounding, from a value so near to one over a whole number that the steps before make no difference.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .weights import Part

_SUMS = torch.sum, Tensor.sum
_MEANS_WITHOUT_NAN = torch.nanmean, Tensor.nanmean
_MEANS = torch.mean, Tensor.mean, *_MEANS_WITHOUT_NAN
# Their mean is over the labels that are not ignored, of which each micro-batch may have another number.
_OF_LABELS = F.cross_entropy, F.nll_loss
_OF_ELEMENTS = (
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
    F.cosine_embedding_loss,
    F.gaussian_nll_loss,
    F.hinge_embedding_loss,
    F.huber_loss,
    F.kl_div,
    F.l1_loss,
    F.margin_ranking_loss,
    F.mse_loss,
    F.multi_margin_loss,
    F.multilabel_margin_loss,
    F.multilabel_soft_margin_loss,
    F.poisson_nll_loss,
    F.smooth_l1_loss,
    F.soft_margin_loss,
    F.triplet_margin_loss,
    F.triplet_margin_with_distance_loss,
)
_DIVIDING_BY_WEIGHTS = F.huber_loss, F.l1_loss, F.mse_loss
_WATCHED = frozenset([*_SUMS, *_MEANS, *_OF_LABELS, *_OF_ELEMENTS, F.ctc_loss])


class Losses(TorchFunctionMode):
    """Watches one micro-batch for sums and means that give one number.

    Attributes:
        label_share: It is set before the backward pass if the loss is averaged over the micro-batches. A mean over
            labels then counts for this much for each label.
        parts: Those that the backward pass has reached.
    """

    def __init__(self) -> None:
        super().__init__()
        self.label_share: float | None = None
        self.parts: list[Part] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in _WATCHED or not torch.is_grad_enabled() or not _learns([*args, *kwargs.values()]):
            return self._other(function, args, kwargs)
        kwargs = _with_one_reduction(kwargs)
        if function in _MEANS:
            return self._mean(function, args, kwargs)
        if function in _SUMS or kwargs["reduction"] in ("sum", "none"):
            result = function(*args, **kwargs)
            return result if result.ndim else self._watched(result, is_mean=False)
        return self._mean_loss(function, args, kwargs)

    def _other(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Such as a norm or a maximum, which is not the sum of those of the micro-batches."""
        result = function(*args, **kwargs)
        is_number = isinstance(result, Tensor) and not result.ndim and result.requires_grad
        if is_number and function is not Tensor.__getitem__ and _starts_with_many([*args, *kwargs.values()]):
            result.register_hook(lambda _: self.parts.append(Part(0, other=function.__name__)))
        return result

    def _mean(self, function: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        result = function(*args, **kwargs)
        x = args[0] if args else kwargs["input"]
        if result.ndim:
            return result
        terms = x[~x.isnan()] if function in _MEANS_WITHOUT_NAN else x
        return self._watched(terms.sum(dtype=result.dtype)) / terms.numel()

    def _mean_loss(self, function: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """torch passes the tensors of a loss by position, and its options by name."""
        if function in _DIVIDING_BY_WEIGHTS and kwargs.get("weight") is not None:
            return self._other(function, args, kwargs)
        terms = function(*args, **kwargs | {"reduction": "none"})
        if function is F.ctc_loss:
            terms = terms / torch.as_tensor(args[3], device=terms.device).clamp(min=1)
        total = terms.sum(dtype=torch.promote_types(terms.dtype, torch.float32))
        if function in _OF_LABELS and not args[1].is_floating_point():
            labels = _count_labels(args[1], kwargs["ignore_index"], kwargs["weight"])
            return self._watched(total, labels) / (labels or 1)
        return self._watched(total) / (len(terms) if kwargs["reduction"] == "batchmean" else terms.numel())

    def _watched(self, total: Tensor, labels: float | None = None, is_mean: bool = True) -> Tensor:
        wide = total.to(torch.float64, copy=True)
        if wide.requires_grad:
            wide.register_hook(partial(self._on_gradient, labels, is_mean))
        return wide

    def _on_gradient(self, labels: float | None, is_mean: bool, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:  # DDP passes that to a result of the model's that the loss does not use
            return None
        is_averaged = self.label_share is not None
        if labels is not None and self.label_share is not None:
            gradient = gradient * ((labels or 1) * self.label_share)
        self.parts.append(Part(gradient.float().item(), labels if is_averaged else None, is_averaged and not is_mean))
        return gradient


def _learns(values: Sequence[object]) -> bool:
    return any(isinstance(x, Tensor) and x.requires_grad and x.is_floating_point() for x in values)


def _starts_with_many(values: Sequence[object]) -> bool:
    """Only the first tensor counts, as a later one may just give its dtype."""
    return next((x.numel() > 1 for x in values if isinstance(x, Tensor)), False)


def _with_one_reduction(options: dict[str, Any]) -> dict[str, Any]:
    """torch's losses still take two older options, which override `reduction`."""
    averages = options.get("size_average")
    reduces = options.get("reduce")
    if averages is None and reduces is None:
        return options
    reduction = "none" if reduces is False else "sum" if averages is False else "mean"
    return options | {"size_average": None, "reduce": None, "reduction": reduction}


def _count_labels(labels: Tensor, ignored: int, weights: Tensor | None) -> float:
    counted = labels[labels != ignored]
    return len(counted) if weights is None else weights[counted].double().sum().item()
