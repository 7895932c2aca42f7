"""Keeps the gradients that torch 2.13 gives on the CPU, where its formula for another device or version differs.

Like the routes, these come before autograd. Each lets torch record the operator, and then has that step's gradients
replaced.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...._frameworks.torch import compat as torch_compat
from .. import compat
from ..arguments import is_ordinary, map_tensors, tensors_in
from ..compat import Operator
from . import compat as private

Gradients = Callable[[Tensor], Sequence[Tensor | None]]
"""From the result's gradient, those of the tensor arguments. With None, or past its end, torch's own stays."""
Bound: TypeAlias = Tensor | float | None
_MEAN = 1
_ROOT_OF_TAU = 2.5066282746310002
_LOG_OF_TEN = 2.3025850929940455  # one step under the nearest float64


def _to_the_chosen(*masks: Tensor | None) -> Gradients:
    return lambda gradient: [None if mask is None else torch.where(mask, gradient, 0) for mask in masks]


def _clamp(x: Tensor, low: Bound = None, high: Bound = None) -> Gradients:
    """A value that equals a bound gets all of the gradient, here and below."""
    if high is None:
        assert low is not None  # torch has refused a clamp with no bound
        return _clamp_min(x, low)
    if low is None:
        return _to_the_chosen(x <= high, None, x > high if isinstance(high, Tensor) else None)
    inside = (x >= low) & (x <= high)
    if not isinstance(low, Tensor):
        return _to_the_chosen(inside)
    return _to_the_chosen(inside, (x < low) & (low < high), (x > high) | (high < low))


def _clamp_min(x: Tensor, low: Tensor | float) -> Gradients:
    return _to_the_chosen(x >= low, x < low if isinstance(low, Tensor) else None)


def _clamp_max(x: Tensor, high: Tensor | float) -> Gradients:
    return _to_the_chosen(x <= high, x > high if isinstance(high, Tensor) else None)


def _unless_nan(wins: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Gradients:
    first = wins(x, y) | y.isnan()
    return _to_the_chosen(first, ~first)


def _cross_entropy_of_logits(
    x: Tensor, target: Tensor, weight: Tensor | None = None, of_ones: Tensor | None = None, reduction: int = _MEAN
) -> Gradients:
    def gradients(gradient: Tensor) -> list[Tensor]:
        if of_ones is None:
            slope = x.sigmoid() - target
        else:
            scaled = of_ones * target
            slope = (scaled + 1 - target) * x.sigmoid() - scaled
        found = slope * gradient if weight is None else slope * gradient * weight
        return [found / x.numel() if reduction == _MEAN else found]

    return gradients


def _log_of_normal_share(x: Tensor) -> Gradients:
    return lambda gradient: [gradient / _ROOT_OF_TAU * (-(torch.special.log_ndtr(x) + x**2 / 2)).exp()]


def _log10(x: Tensor) -> Gradients:
    return lambda gradient: [gradient / (x.conj() * _LOG_OF_TEN)]


def _cumprod(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Gradients:
    """Before a row's first zero, an element divides the products that hold it. That zero's gradient is worked out
    without it, and later elements have none."""

    def gradients(gradient: Tensor) -> list[Tensor]:
        if x.numel() <= 1 or x.shape[dim] == 1:
            return [gradient]
        factors, products, gradient = x.conj(), x.cumprod(dim, dtype=dtype).conj(), gradient.to(x.dtype)
        is_zero = x == 0
        zeros = is_zero.cumsum(dim)
        early, middle = zeros == 0, zeros == 1
        divided = torch.where(early, products * gradient, 0).flip(dim).cumsum(dim).flip(dim) / factors
        since_zero = torch.where(middle & ~is_zero, factors, 1).cumprod(dim) * torch.where(middle, gradient, 0)
        one = torch.ones_like(products.narrow(dim, 0, 1))
        until_zero = torch.cat([one, products.narrow(dim, 0, x.shape[dim] - 1)], dim)
        at_zero = since_zero.sum(dim, keepdim=True) * until_zero
        return [torch.where(middle & is_zero, at_zero, torch.where(early, divided, 0))]

    return gradients


def _trace(x: Tensor) -> Gradients:
    """For a tall matrix, torch 2.11 goes on past the diagonal's end."""
    return _to_the_chosen(torch.eye(*x.shape, dtype=torch.bool, device=x.device))


# Each takes an operator's arguments.
CHANGED_BEFORE_2_13: dict[str, Callable[..., Gradients]] = {"cumprod": _cumprod, "trace": _trace}
CHANGED_SINCE_2_13: dict[str, Callable[..., Gradients]] = {
    "clamp": _clamp,
    "clamp_min": _clamp_min,
    "clamp_max": _clamp_max,
    "fmax": partial(_unless_nan, torch.ge),
    "fmin": partial(_unless_nan, torch.le),
    "binary_cross_entropy_with_logits": _cross_entropy_of_logits,
    "special_log_ndtr": _log_of_normal_share,
    "log10": _log10,
}


def _replace(gradients: Gradients, theirs: Sequence[Tensor | None], incoming: Sequence[Tensor | None]) -> Any:
    if incoming[0] is None:
        return None
    results = list(theirs)
    for place, (old, new) in enumerate(zip(theirs, gradients(incoming[0]), strict=False)):
        if old is not None and new is not None:
            results[place] = new.sum_to_size(old.shape).to(old.dtype)
    return tuple(results)


def with_gradients(formula: Callable[..., Gradients], call: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    result = call(*args, **kwargs)
    if result.grad_fn is not None:
        with torch.no_grad():
            result.grad_fn.register_hook(partial(_replace, formula(*args, **kwargs)))
    return result


def _is_recorded(args: Sequence[Any]) -> bool:
    tensors = list(tensors_in(args))
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors) and compat.current_block()):
        return False
    return all(map(is_ordinary, tensors)) and not torch_compat.compiling()


def _own_route(operator: Operator, keys: Any) -> Callable[..., Tensor]:
    return partial(operator.redispatch, keys.remove(compat.ROUTING_KEY))


def _pinned(formula: Callable[..., Gradients], operator: Operator, keys: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Autocast casts the arguments and calls the operator anew."""
    if _is_recorded(args) and not compat.has_autocast(keys):
        return with_gradients(formula, _own_route(operator, keys), *args, **kwargs)
    return _own_route(operator, keys)(*args, **kwargs)


def _in_place(plain: Operator, operator: Operator, keys: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The step that torch records for a write to a view is not the operator's own."""
    if not _is_recorded([x, *args]):
        return _own_route(operator, keys)(x, *args, **kwargs)
    return x.copy_(plain(*map_tensors(Tensor.clone, [x, *args]), **kwargs))


def _renorm(operator: Operator, keys: Any, x: Tensor, *args: Any) -> Tensor:
    """torch works out the gradient in float64 on the CPU, but in float32 on CUDA."""
    if x.is_cuda and _is_recorded([x]):
        return operator(x.cpu(), *args).to(x.device)
    return _own_route(operator, keys)(x, *args)


def _override(library: Any, name: str, function: Callable[..., Tensor]) -> None:
    plain_forms = getattr(torch.ops.aten, name)
    in_place_forms = getattr(torch.ops.aten, f"{name}_", None)
    for overload in {"default", "Tensor"} & {*plain_forms.overloads()}:
        plain = getattr(plain_forms, overload)
        library.impl(plain, partial(function, plain), compat.ROUTING, with_keyset=True)
        if in_place := getattr(in_place_forms, overload, None):
            library.impl(in_place, partial(_in_place, plain, in_place), compat.ROUTING, with_keyset=True)


@cache
def register() -> Any:
    """Once. They stay, and cost nothing on a thread that is not in the mode."""
    library = torch.library.Library("aten", "IMPL")
    _override(library, "renorm", _renorm)
    if private.IS_OLDER or private.IS_NEWER:
        for name, formula in (CHANGED_BEFORE_2_13 if private.IS_OLDER else CHANGED_SINCE_2_13).items():
            _override(library, name, partial(_pinned, formula))
    return library
