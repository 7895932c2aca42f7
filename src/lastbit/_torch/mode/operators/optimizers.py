"""torch's fused optimizers, as their plain forms in float32. The other forms call ordinary operators."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from ..table import formula
from .common import widen


def _each_weight(
    step: Callable[..., None], lists: Sequence[Sequence[Tensor]], scale: Tensor | None, overflowed: Tensor | None
) -> None:
    """Call a step with the same lists cut to one weight. The second list has the gradients."""
    if overflowed is not None and overflowed.item():
        return
    for index in range(len(lists[0])):
        own = [tensors[index : index + 1] for tensors in lists]
        wide = [[widen(x) for x in tensors] for tensors in own]
        if scale is not None:
            wide[1][0].div_(scale)
        step(*wide, index=index)
        for tensors, results in zip(own, wide, strict=True):
            for x, result in zip(tensors, results, strict=True):
                x.copy_(result)


def _count_before(steps: Sequence[Tensor], index: int) -> list[Tensor]:
    """A fused step's caller has counted it already, and a plain step counts itself."""
    return [steps[index].cpu() - 1]


def _adam(
    decoupled: bool, *lists: Any, lr: Any, grad_scale: Any = None, found_inf: Any = None, **settings: Any
) -> None:
    def step(*own: Any, index: int) -> None:
        own += (_count_before(lists[-1], index),)
        options = {"foreach": False, "fused": False, "decoupled_weight_decay": decoupled, "lr": float(lr), **settings}
        adam(*own, **options)

    _each_weight(step, lists[:-1], grad_scale, found_inf)


formula("_fused_adam_")(partial(_adam, False))
formula("_fused_adamw_")(partial(_adam, True))


@formula("_fused_adagrad_")
def _adagrad(*lists: Any, lr: Any, grad_scale: Any = None, found_inf: Any = None, **settings: Any) -> None:
    def step(*own: Any, index: int) -> None:
        own += (_count_before(lists[-1], index),)
        options = {"foreach": False, "fused": False, "lr": float(lr), **settings}
        adagrad(*own, **options)

    _each_weight(step, lists[:-1], grad_scale, found_inf)


@formula("_fused_sgd_")
def _sgd(
    *lists: Any, lr: Any, is_first_step: bool, grad_scale: Any = None, found_inf: Any = None, **settings: Any
) -> None:
    def step(weights: list[Tensor], gradients: list[Tensor], moments: list[Tensor], index: int) -> None:
        given: list[Any] = moments if moments and not is_first_step else [None]
        sgd(weights, gradients, given, foreach=False, fused=False, lr=float(lr), **settings)
        moments[:] = given[: len(moments)]

    _each_weight(step, lists, grad_scale, found_inf)
