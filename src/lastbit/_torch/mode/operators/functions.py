"""The functions that lastbit rounds correctly."""

from functools import lru_cache, partial

import torch
from torch import Tensor

from ...._operations.functions import Function, Power
from ...._operations.softmax import LogSumExp, Softmax
from ..fusion import Formula, Term, fused
from ..table import formula, rounded
from .common import Dims, axes_of, dtype_name, kernel, narrow, result_dtype

_function = lru_cache(Function)


def _apply(name: str, x: Tensor) -> Tensor:
    return kernel(_function(dtype_name(x.dtype), name), x)


for _name in ("exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "sigmoid", "sqrt", "rsqrt"):
    rounded(_name)(partial(_apply, _name))


@rounded("pow")
def power(base: Tensor | float, exponent: Tensor | float) -> Tensor:
    """As in torch, the numbers 0.5 and −0.5 stand for the roots, which differ from powers at −0 and −∞."""
    if not isinstance(base, Tensor):
        assert isinstance(exponent, Tensor)
        return kernel(Power(dtype_name(exponent.dtype), base=float(base).hex()), exponent)
    if isinstance(exponent, Tensor):
        dtype, device = result_dtype([base, exponent]), exponent.device if base.is_cpu else base.device
        arguments = (x.to(device, x.dtype if x.is_floating_point() else torch.float64) for x in (base, exponent))
        return kernel(Power(dtype_name(dtype)), *torch.broadcast_tensors(*arguments))
    if exponent in (1, 2):
        return base * base if exponent == 2 else base.clone()
    if exponent in (0.5, -0.5):
        return _apply("sqrt" if exponent > 0 else "rsqrt", base)
    return kernel(Power(dtype_name(base.dtype), exponent=float(exponent).hex()), base)


@rounded("exp2")
def _power_of_two(x: Tensor) -> Tensor:
    return power(2, x)


def _softmax(log: bool, x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    x = x.float() if half_to_float else x
    return kernel(Softmax(dtype_name(x.dtype), axes_of(x, dim), log), x)


rounded("_softmax")(partial(_softmax, False))
rounded("_log_softmax")(partial(_softmax, True))


@rounded("_safe_softmax")
def _softmax_or_zeros(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """A row that is all −∞ gives zeros."""
    x = narrow(x, dtype or x.dtype)
    shares = _softmax(False, x, dim)
    return shares.masked_fill_(x.amax(dim, True) == -torch.inf, 0) if x.numel() else shares


@rounded("logsumexp")
def _logsumexp(x: Tensor, dims: Dims, keepdim: bool = False) -> Tensor:
    return kernel(LogSumExp(dtype_name(x.dtype), axes_of(x, dims), keepdim), x)


@fused
def _centred_product(gradient: Term, shares: Term) -> Term:
    return ((gradient - (gradient * shares).sum()) * shares).to(gradient.dtype)


@fused
def _less_shares(gradient: Term, logarithms: Term) -> Term:
    return (logarithms.exp() * -gradient.sum() + gradient).to(gradient.dtype)


def _softmax_backward(of: Formula, gradient: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return narrow(of(gradient, result, over=axes_of(gradient, dim)), dtype).contiguous()


formula("_softmax_backward_data", in_mode=False)(partial(_softmax_backward, _centred_product))
formula("_log_softmax_backward_data", in_mode=False)(partial(_softmax_backward, _less_shares))
