"""In-place helpers for training loops."""

from collections.abc import Iterable
from typing import Any

import torch

from .._api.arguments import seed_words
from .._api.casts import stochastic_cast
from .._api.reductions import global_norm
from .._arithmetic.optimizers.dialects import rule_for
from .._arithmetic.optimizers.planner import Planner
from .._engines.cpu.float_mode import ieee_mode
from .._frameworks.torch import access
from .._frameworks.torch.compat import compiling, is_zero_tensor
from .._torch.optimizers.batch import Batch
from .._torch.tensors import FLOAT_NAMES, own_part


def _check_target(target: object, function: str) -> None:
    if not isinstance(target, torch.Tensor):
        raise TypeError(f"{function} writes into a torch tensor, not a {type(target).__name__}")
    if target.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(f"{function} cannot be differentiated; call it under torch.no_grad()")


def stochastic_copy_(target: torch.Tensor, source: torch.Tensor, seed: Any) -> torch.Tensor:
    """Write `source`, broadcast to the shape of `target`, into it, rounded as by `lastbit.stochastic_cast`.

    Pass a new seed for each call, such as the pair `(step, tensor_number)`. Returns `target`.
    """
    _check_target(target, "stochastic_copy_")
    if not isinstance(source, torch.Tensor):
        raise TypeError(f"stochastic_copy_ reads a torch tensor, not a {type(source).__name__}; use torch.as_tensor")
    if not compiling():
        access.check_writable(target, "the target")
        access.check_storage(source, "the source")
    source = source.detach().to(target.device).expand(target.shape)
    with access.writing(target):
        return target.copy_(stochastic_cast(source, target.dtype, seed))


@torch.compiler.disable
def stochastic_add_(
    target: torch.Tensor, other: torch.Tensor | float, seed: Any, *, alpha: float = 1.0
) -> torch.Tensor:
    """`target += alpha * other`, computed in float32 with one rounding, and stored as by `lastbit.stochastic_cast`.

    `other` is a number, or a tensor that broadcasts to `target`. Pass a new seed for each call, such as the pair
    `(step, tensor_number)`. Returns `target`.

    >>> total = torch.full((10_000,), 256.0, dtype=torch.bfloat16)
    >>> for step in range(100):
    ...     _ = stochastic_add_(total, 0.5, seed=step)
    >>> round(total.float().mean().item())
    306
    """
    _check_target(target, "stochastic_add_")
    if target.dtype not in FLOAT_NAMES:
        raise TypeError(f"stochastic_add_ takes {', '.join(FLOAT_NAMES.values())}; for others, use stochastic_copy_")
    wide = target.dtype == torch.float64
    working = torch.float64 if wide else torch.float32
    if not isinstance(other, torch.Tensor):
        other = torch.full_like(target, other, dtype=working)
    if other.layout != torch.strided or target.layout != torch.strided or other.is_complex():
        raise TypeError("stochastic_add_ takes dense, real tensors; pass .to_dense(), or torch.view_as_real")
    if not access.span(other):
        access.check_storage(other, "the tensor to add")
    with torch.no_grad(), ieee_mode():
        if wide or other.dtype == torch.float64 or other.dtype not in FLOAT_NAMES:
            other = other.to(working)
        # A step of plain SGD is this very sum.
        rule = rule_for("torch", "sgd")
        planner = Planner(rule, rule.settings(), -float(alpha))
        plan, coefficients, _ = planner.plan(planner.layout(FLOAT_NAMES[target.dtype], FLOAT_NAMES[other.dtype]), 1, {})
        batch = Batch()
        key = seed_words(seed)
        tensors = [other.to(target.device).expand(target.shape), target]
        batch.add(plan, tensors, coefficients, (key[0], key[1]), "the target")
        batch.run()
    return target


@torch.no_grad()
def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """`torch.nn.utils.clip_grad_norm_` on the exact global norm, which no order, layout or thread count changes.

    If the norm is above `max_norm`, each gradient is multiplied by `max_norm / (norm + 1e-6)` in float32, and rounded
    to nearest. Returns the norm before clipping, in float32, or float64 for float64 gradients.
    """
    if float(norm_type) != 2:
        raise ValueError(f"only the 2-norm is supported, not {norm_type!r}; use torch.nn.utils.clip_grad_norm_")
    if not float(max_norm) >= 0:
        raise ValueError(f"max_norm must be 0 or more, not {max_norm!r}")
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else parameters
    gradients = [x.grad for x in parameters if x.grad is not None]
    if not gradients:
        return torch.tensor(0.0)
    norm = global_norm(gradients, dtype="float64" if any(x.dtype == torch.float64 for x in gradients) else "float32")
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"the gradients' norm is {norm.item()}; skip this step, or set error_if_nonfinite=False")
    own = own_part(norm)
    factor = (torch.full_like(own, float(max_norm)) / (own + 1e-6)).clamp(max=1.0)
    eager = not compiling()
    if eager and factor.device.type == "cpu" and factor == 1:
        return norm
    parts = [x for x in map(own_part, gradients) if not (eager and is_zero_tensor(x))]
    for x in parts if eager else ():
        if not x.is_contiguous():  # the norm has checked its storage
            access.check_writable(x, "a gradient")
    for x in parts:
        with access.writing(x):
            # With no dimensions, the factor would be rounded to the gradient's dtype first.
            x.mul_(factor.to(x.device).reshape((1,) * x.dim())) if x.dim() else x.copy_(x.to(norm.dtype) * factor)
    return norm
