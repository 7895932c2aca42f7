"""Activation functions, and their backward passes."""

import math
from typing import Any

import torch
from torch import Tensor

from ..arguments import is_ordinary
from ..table import formula
from .common import WIDE, composite, decomposed, in_float32, pointwise

_ROOT_HALF, _DENSITY_AT_ZERO = math.sqrt(0.5), math.sqrt(0.5 / math.pi)
# GELU's approximation is x sigmoid(a x + b x³), which does not cancel as 1 + tanh does.
_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR


@pointwise("sigmoid_backward")
def _sigmoid_backward(gradient: Tensor, y: Tensor) -> Tensor:
    return gradient * (1 - y).mul_(y)


@pointwise("tanh_backward")
def _tanh_backward(gradient: Tensor, y: Tensor) -> Tensor:
    return gradient * (1 - y).mul_(1 + y)


@pointwise("silu")
def _silu(x: Tensor) -> Tensor:
    return x.sigmoid().mul_(x)


@pointwise("silu_backward")
def _silu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    gate = x.sigmoid()
    return gradient * (1 - gate).mul_(x).add_(1).mul_(gate)


def _gelu_gate(x: Tensor, approximate: str) -> Tensor:
    if approximate == "none":
        return (x * _ROOT_HALF).erf().add_(1).mul_(0.5)
    if approximate != "tanh":
        raise ValueError(f"approximate is {approximate!r}")
    return (x * x).mul_(_CUBIC).add_(_LINEAR).mul_(x).sigmoid()


@pointwise("gelu")
def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return _gelu_gate(x, approximate).mul_(x)


@pointwise("gelu_backward")
def _gelu_backward(gradient: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    gate = _gelu_gate(x, approximate)
    if approximate == "none":
        slope = (x * x).mul_(-0.5).exp().mul_(_DENSITY_AT_ZERO)
    else:
        slope = (x * x).mul_(3 * _CUBIC).add_(_LINEAR).mul_((1 - gate).mul_(gate))
    return gradient * slope.mul_(x).add_(gate)


@pointwise("softplus")
def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)


@pointwise("mish")
def _mish(x: Tensor) -> Tensor:
    return _softplus(x).tanh().mul_(x)


@pointwise("elu")
def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


@pointwise("leaky_relu", exact_if=lambda x, *_, **out: x.dtype in WIDE and is_ordinary(x))
def _leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    return torch.where(x > 0, x, x * slope)


@pointwise("threshold")
def _threshold(x: Tensor, threshold: float, value: float) -> Tensor:
    return x.masked_fill(x <= threshold, value)


def _compares_alike(gradient: Tensor, x: Tensor, threshold: float, **_: Any) -> bool:
    """Some kernels round the threshold to 16 bits, and others don't."""
    return threshold == 0 or x.dtype in WIDE


@pointwise("threshold_backward", exact_if=_compares_alike)
def _threshold_backward(gradient: Tensor, x: Tensor, threshold: float) -> Tensor:
    return torch.where(x <= threshold, 0, gradient)


@pointwise("hardshrink")
def _hardshrink(x: Tensor, reach: float = 0.5) -> Tensor:
    return x.masked_fill(x.abs() <= reach, 0)


@pointwise("softshrink")
def _softshrink(x: Tensor, reach: float = 0.5) -> Tensor:
    if reach < 0:
        raise ValueError(f"lambda is {reach}")
    return x - x.clamp(-reach, reach)


@pointwise("hardshrink_backward softshrink_backward")
def _shrink_backward(gradient: Tensor, x: Tensor, reach: float) -> Tensor:
    return torch.where(x.abs() <= reach, 0, gradient)


@formula("glu")
@in_float32
def _glu(x: Tensor, dim: int = -1) -> Tensor:
    value, gate = x.unflatten(dim, (2, x.shape[dim] // 2)).unbind(dim % x.ndim)
    return gate.sigmoid().mul_(value)


composite("celu")
decomposed(
    "elu_backward glu_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh_backward "
    "leaky_relu_backward log_sigmoid_forward log_sigmoid_backward mish_backward softplus_backward _prelu_kernel "
    "_prelu_kernel_backward rrelu_with_noise_backward"
)
