"""The route of attention, which checks its arguments and chooses how to run it."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....._frameworks.torch import compat as torch_compat
from ....._frameworks.torch.unseen import as_operator
from ... import compat, dependence
from ...table import route
from ..direct import backward_is_followed, is_followed, is_recorded
from ..random import draw_key
from .backward import gradients_of
from .followed import for_each_head, step_by_step
from .forward import result_of
from .problem import Problem

_NAME = "aten.scaled_dot_product_attention"
_SETTINGS = "is_causal", "scale", "dropout_p"  # a log has the generator's state in the place of the key


def _forward(settings: tuple[Any, ...], tensors: tuple[Any, ...]) -> Tensor:
    with compat.without_modes():
        work = partial(result_of, Problem(*tensors, *settings))
        return as_operator(_NAME, work, tensors, **dict(zip(_SETTINGS, settings, strict=False)))


class _Function(torch.autograd.Function):
    """It keeps no scores for the backward pass.

    If its node has been given a function `take_mask_terms`, that gets the mask's gradient before any sum.
    """

    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], *tensors: Any) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.settings = settings
        with compat.without_modes():
            return _forward(settings, tensors).detach()  # autograd must not take it for a view

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        wanted = ctx.needs_input_grad[1:]
        if not backward_is_followed([gradient]):
            take_terms = getattr(ctx, "take_mask_terms", None)
            queries, keys, values, mask = tensors
            with compat.without_modes():
                if take_terms:
                    mask = mask.expand(*queries.shape[:-1], keys.shape[-2])
                work = partial(gradients_of, Problem(queries, keys, values, mask, *ctx.settings), gradient, wanted[3])
                found = as_operator(f"{_NAME}_backward", work, [gradient, *tensors])
            return None, *found._replace(mask=take_terms(found.mask) if take_terms else found.mask)
        # For higher derivatives, autograd must record the steps. The views tell apart inputs that are one tensor.
        higher = torch.is_grad_enabled()
        with torch.autocast(gradient.device.type, enabled=False):
            with torch.enable_grad():
                tensors = [x if x is None else x.view_as(x) for x in tensors]
                out = step_by_step(Problem(*tensors, *ctx.settings))
            inputs = [x for x, flag in zip(tensors, wanted, strict=True) if flag]
            each = iter(torch.autograd.grad(out, inputs, gradient, create_graph=higher))
        return None, *(next(each) if flag else None for flag in wanted)


def _repeating_first(
    queries: Tensor, keys: Tensor, values: Tensor, *args: Any, enable_gqa: bool = False, **options: Any
) -> Tensor:
    """If autocast casts shared heads, the sum of their gradients is rounded. That of repeated heads is not."""
    dtype = torch.get_autocast_dtype(queries.device.type)
    learns = torch.is_grad_enabled() and any(x.requires_grad and x.dtype is not dtype for x in (keys, values))
    if not (enable_gqa and learns):
        return NotImplemented
    _check_groups(queries, keys, values)
    keys, values = (for_each_head(queries, x) for x in (keys, values))
    return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, *args, **options)


@route("scaled_dot_product_attention", under_autocast=_repeating_first)
def _attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0,
    causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    dtype = queries.dtype
    alike = keys.dtype is dtype is values.dtype and (mask is None or mask.dtype in (torch.bool, torch.float32, dtype))
    usable = alike and dtype.is_floating_point and min(queries.ndim, keys.ndim, values.ndim) > 1
    if not (usable and queries.numel() and keys.numel() and values.numel() and 0 <= dropout <= 1):
        return NotImplemented
    if keys.shape[-2] != values.shape[-2]:
        raise ValueError(f"attention got {keys.shape[-2]} keys but {values.shape[-2]} values; give each key one value")
    scale = 1 / math.sqrt(queries.shape[-1]) if scale is None else scale
    queries, keys, values = _broadcast(queries, keys, values, enable_gqa)
    if mask is not None:
        mask = mask if mask.ndim > 1 else torch.atleast_2d(mask)
        _check_mask(mask, [*queries.shape[:-1], keys.shape[-2]])
    tensors = queries, keys, values, mask
    settings = causal, scale, dropout, _draw(queries, keys, dropout)
    if is_followed(tensors):
        return step_by_step(Problem(*tensors, *settings))
    _check_operands(queries, keys, values, mask)
    if is_recorded(tensors):
        return _Function.apply(settings, *tensors)
    return _forward(settings, tensors)


def _check_mask(mask: Tensor, scores: list[int]) -> None:
    lengths = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.ndim > len(scores) or any(own not in (1, length) for own, length in lengths):
        raise RuntimeError(f"a mask of shape {list(mask.shape)} does not broadcast to the scores' shape, {scores}")


def _check_operands(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> None:
    if queries.shape[-1] != keys.shape[-1]:
        raise ValueError(f"the queries have {queries.shape[-1]} features, but the keys have {keys.shape[-1]}")
    device = queries.device
    if keys.device != device or values.device != device or (mask is not None and mask.device != device):
        raise ValueError("the queries, keys, values and mask must be on one device")


def _draw(queries: Tensor, keys: Tensor, dropout: float) -> int | Tensor:
    """Under `vmap`, only a random operator follows its `randomness`. It keeps the same weights as its key would."""
    if not dropout:
        return 0
    dependence.note(dependence.DROPOUT)
    if not torch_compat.in_functorch():
        return draw_key()
    weights = torch.empty(*queries.shape[:-1], keys.shape[-2], dtype=torch.bool, device=queries.device)
    return torch.bernoulli(weights, 1 - dropout)


def _check_groups(queries: Tensor, keys: Tensor, values: Tensor) -> None:
    for heads in (keys.shape[-3], values.shape[-3]):
        if not heads or queries.shape[-3] % heads:
            raise ValueError("the heads of keys and of values must each divide those of the queries")


def _broadcast(queries: Tensor, keys: Tensor, values: Tensor, grouped: bool) -> list[Tensor]:
    if grouped:
        _check_groups(queries, keys, values)
    if grouped and keys.shape[-3] != values.shape[-3]:
        keys, values = (for_each_head(queries, x) for x in (keys, values))
    own = 3 if grouped else 2
    leads = {queries.shape[:-own], keys.shape[:-own], values.shape[:-own]}
    if len(leads) == 1:
        return [queries, keys, values]
    return [x.expand(*torch.broadcast_shapes(*leads), *x.shape[-own:]) for x in (queries, keys, values)]
