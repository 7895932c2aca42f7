"""Activation functions, and their backward passes."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..arguments import is_ordinary
from ..fusion import Operand, Term, fused, where
from ..table import formula
from .common import WIDE, composite
from .elementwise import elementwise, promote, promoting

_ROOT_HALF = math.sqrt(0.5)
_DENSITY_AT_ZERO = math.sqrt(0.5 / math.pi)
# GELU's approximation is x sigmoid(a x + b x³), which does not cancel as 1 + tanh does.
_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR

_like_gradient = partial(elementwise, result="first")


# Smooth functions


@elementwise("sigmoid_backward")
def sigmoid_backward(gradient: Term, y: Term) -> Term:
    return gradient * ((1 - y) * y)


@elementwise("tanh_backward")
def tanh_backward(gradient: Term, y: Term) -> Term:
    return gradient * ((1 - y) * (1 + y))


@elementwise("silu")
def _silu(x: Term) -> Term:
    return x.sigmoid() * x


@elementwise("silu_backward")
def _silu_backward(gradient: Term, x: Term) -> Term:
    gate = x.sigmoid()
    return gradient * (((1 - gate) * x + 1) * gate)


def _gelu_gate(x: Term, approximate: str) -> Term:
    if approximate == "none":
        return ((x * _ROOT_HALF).erf() + 1) * 0.5
    if approximate != "tanh":
        raise ValueError(f"approximate is {approximate!r}")
    return ((x * x * _CUBIC + _LINEAR) * x).sigmoid()


@elementwise("gelu")
def _gelu(x: Term, approximate: str = "none") -> Term:
    return _gelu_gate(x, approximate) * x


@elementwise("gelu_backward")
def _gelu_backward(gradient: Term, x: Term, approximate: str = "none") -> Term:
    gate = _gelu_gate(x, approximate)
    if approximate == "none":
        slope = (x * x * -0.5).exp() * _DENSITY_AT_ZERO
    else:
        slope = (x * x * (3 * _CUBIC) + _LINEAR) * ((1 - gate) * gate)
    return gradient * (slope * x + gate)


@elementwise("softplus")
def softplus(x: Term, beta: Operand = 1, threshold: Operand = 20) -> Term:
    return where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)


@_like_gradient("softplus_backward")
def _softplus_backward(gradient: Term, x: Term, beta: Term, threshold: Term) -> Term:
    power = (x * beta).exp()
    return where(x * beta > threshold, gradient, gradient * power / (power + 1))


@elementwise("mish")
def _mish(x: Term) -> Term:
    return softplus(x).tanh() * x


@_like_gradient("mish_backward")
def _mish_backward(gradient: Term, x: Term) -> Term:
    gate = softplus(x).tanh()
    return gradient * (gate + x * x.sigmoid() * (1 - gate * gate))


@elementwise("elu")
def _elu(x: Term, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Term:
    return where(x > 0, x * scale, (x * input_scale).expm1() * (alpha * scale))


@_like_gradient("elu_backward")
def _elu_backward(gradient: Term, alpha: Term, scale: Term, input_scale: Term, is_result: bool, x: Term) -> Term:
    """After the in-place form, `x` is the result."""
    inner = gradient * input_scale
    depth = alpha * scale
    below_zero = inner * (x + depth) if is_result else inner * depth * (x * input_scale).exp()
    return where(x <= 0, below_zero, gradient * scale)


composite("celu")


def _tail(x: Term) -> Term:
    return (-x.abs()).exp()


def log_sigmoid(x: Term) -> Term:
    return x.clamp(high=0) - _tail(x).log1p()


@fused
def _log_sigmoid_and_tail(x: Term, with_tail: bool) -> tuple[Term, Term | None]:
    return log_sigmoid(x).to(x.dtype), _tail(x) if with_tail else None


@formula("log_sigmoid_forward", in_mode=False)
def _log_sigmoid_forward(x: Tensor) -> tuple[Tensor, Tensor]:
    """As in torch, only the CPU keeps the tail for the backward pass. Elsewhere that finds the same bits again."""
    y, tail = _log_sigmoid_and_tail(x, x.is_cpu)
    return y, x.new_empty(0) if tail is None else tail


@partial(promoting, result="first")
def _log_sigmoid_slopes(gradient: Term, x: Term, kept: Term | None) -> Term:
    tail = _tail(x) if kept is None else kept
    share = tail / (1 + tail)
    return gradient * where(x < 0, 1 - share, share)


@formula("log_sigmoid_backward", in_mode=False)
def _log_sigmoid_backward(gradient: Tensor, x: Tensor, tail: Tensor) -> Tensor:
    return _log_sigmoid_slopes(gradient, x, tail if tail.numel() else None)


# Functions in pieces


@elementwise("relu")
def _relu(x: Term) -> Term:
    return x.clamp(low=0)


@fused
def _between(x: Term, low: Term, high: Term) -> Term:
    return x.clamp(low.to(x.dtype), high.to(x.dtype)).to(x.dtype)


def _hardtanh(x: Tensor, low: float = -1, high: float = 1, in_place: bool = False) -> Tensor:
    return _between(x, float(low), float(high), in_place=in_place)


formula("hardtanh", in_mode=False, in_place=partial(_hardtanh, in_place=True))(_hardtanh)


@elementwise("leaky_relu", exact_if=lambda x, *_, **out: x.dtype in WIDE and is_ordinary(x))
@elementwise("_prelu_kernel", result="first")
def _leaky_relu(x: Term, slope: Operand = 0.01) -> Term:
    return where(x > 0, x, x * slope)


@_like_gradient("leaky_relu_backward")
def _leaky_relu_backward(gradient: Term, x: Term, slope: Term, is_result: bool = False) -> Term:
    return where(x > 0, gradient, gradient * slope)


@formula("_prelu_kernel_backward", in_mode=False)
@fused
def _prelu_backward(gradient: Term, x: Term, slope: Term) -> tuple[Term, Term]:
    """The slopes' gradient stays wide, for autograd to sum."""
    return _leaky_relu_backward(gradient, x, slope).to(gradient.dtype), where(x > 0, 0, x * gradient)


@_like_gradient("rrelu_with_noise_backward")
def _random_relu_backward(
    gradient: Term, x: Term, slopes: Term, lower: Term, upper: Term, training: bool, is_result: bool
) -> Term:
    return gradient * slopes if training else _leaky_relu_backward(gradient, x, (lower + upper) / 2)


@elementwise("threshold")
def _threshold(x: Term, threshold: Term, value: Term) -> Term:
    return where(x <= threshold, value, x)


def _compares_alike(gradient: Tensor, x: Tensor, threshold: float, **_: Any) -> bool:
    """Some kernels round the threshold to 16 bits, and others don't."""
    return threshold == 0 or x.dtype in WIDE


@elementwise("threshold_backward", exact_if=_compares_alike)
def _threshold_backward(gradient: Term, x: Term, threshold: Term) -> Term:
    return where(x <= threshold, 0, gradient)


@_like_gradient("hardtanh_backward")
def _hardtanh_backward(gradient: Term, x: Term, low: Term, high: Term) -> Term:
    return where((x <= low) | (x >= high), 0, gradient)


@elementwise("hardsigmoid")
def _hardsigmoid(x: Term) -> Term:
    return (x + 3).clamp(0, 6) / 6


@_like_gradient("hardsigmoid_backward")
def _hardsigmoid_backward(gradient: Term, x: Term) -> Term:
    return where(x.abs() < 3, gradient * (1 / 6), 0)


@elementwise("hardswish")
def _hardswish(x: Term) -> Term:
    return x * (x + 3).clamp(0, 6) / 6


@_like_gradient("hardswish_backward")
def _hardswish_backward(gradient: Term, x: Term) -> Term:
    return where(x <= -3, 0, where(x < 3, gradient * (x / 3 + 0.5), gradient))


@elementwise("hardshrink")
def _hardshrink(x: Term, reach: Operand = 0.5) -> Term:
    return where(x.abs() <= reach, 0, x)


@promoting
def _shrunk(x: Term, reach: Term) -> Term:
    return x - x.clamp(-reach, reach)


@formula("softshrink", in_mode=False)
def _softshrink(x: Tensor, reach: float = 0.5) -> Tensor:
    if reach < 0:
        raise ValueError(f"lambda is {reach}")
    return _shrunk(x, reach)


@elementwise("hardshrink_backward softshrink_backward")
def _shrink_backward(gradient: Term, x: Term, reach: Term) -> Term:
    return where(x.abs() <= reach, 0, gradient)


# Gated linear units


def _halves(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return x.unflatten(dim, (2, x.shape[dim] // 2)).unbind(dim % x.ndim)


@promoting
def _gated(value: Term, gate: Term) -> Term:
    return gate.sigmoid() * value


@formula("glu", in_mode=False)
def _glu(x: Tensor, dim: int = -1) -> Tensor:
    return _gated(*_halves(x, dim))


@fused
def _gated_slopes(*arguments: Term) -> tuple[Term, Term]:
    dtype, (gradient, value, gate) = promote(*arguments)
    share = gate.sigmoid()
    return (share * gradient).to(dtype), ((1 - share) * share * value * gradient).to(dtype)


@formula("glu_backward", in_mode=False)
def _glu_backward(gradient: Tensor, x: Tensor, dim: int) -> Tensor:
    return torch.cat(_gated_slopes(gradient, *_halves(x, dim)), dim)
