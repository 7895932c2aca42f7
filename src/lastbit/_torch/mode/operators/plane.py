"""Formulas on the points of the plane, and how they run on the parts of complex tensors."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...._arithmetic.complex_numbers import Complex
from ...._arithmetic.formulas.graph import FLOAT64
from .. import compat
from ..fusion import Term, fused, where
from .common import as_real

# Beyond this size, or below its reciprocal, a square could leave float64's range.
_FAR = 2.0**500
_RESCALE = 2.0**600


def is_negative(x: Term) -> Term:
    """−0 is."""
    return (x < 0) | (1 / x < 0)


def with_sign_of(size: Term, x: Term) -> Term:
    return where(is_negative(x), -size, size)


def into_range(z: Complex) -> Term:
    """A power of four that brings a float64 point to where its parts can be squared."""
    size = z.real.abs().clamp(low=z.imag.abs())
    return where(size > _FAR, 1 / _RESCALE, where(size < 1 / _FAR, _RESCALE, 1))


def modulus(z: Complex) -> Term:
    """In float64."""
    scale = into_range(z)
    near = z.scaled(scale)
    size = (near.real * near.real + near.imag * near.imag).sqrt() / scale
    return where((z.real.abs() == math.inf) | (z.imag.abs() == math.inf), math.inf, size)


def argument(z: Complex) -> Term:
    """In float64. Halving an angle of up to π/4 three times leaves a tangent under 0.1, for the Taylor series."""
    across, up = z.real.abs(), z.imag.abs()
    low, high = across.clamp(high=up), across.clamp(low=up)
    tangent = where(high == 0, 0, where(low == high, 1, low / high))
    for _ in range(3):
        tangent = tangent / ((tangent * tangent + 1).sqrt() + 1)
    series: Term | float = 8 / 17
    for k in reversed(range(8)):
        series = tangent * tangent * series + 8 * (-1) ** k / (2 * k + 1)
    angle = tangent * series
    angle = where(up > across, math.pi / 2 - angle, angle)
    return with_sign_of(where(is_negative(z.real), math.pi - angle, angle), z.imag)


def quotient(top: Complex, bottom: Complex) -> Complex:
    """Of terms or of tensors. As in torch, a divisor with one infinite part gives zeros, and a divisor of zero divides
    each part by +0."""
    choose: Callable[..., Any] = where if isinstance(bottom.real, Term) else torch.where
    across, up = bottom.real.abs(), bottom.imag.abs()
    size = choose((across > up) | across.isnan(), across, up)

    def shrunk(part: Any, other: Any) -> Any:
        return choose((part.abs() == math.inf) & (other.abs() != math.inf), part.clamp(-1, 1), part / size)

    c, d = shrunk(bottom.real, bottom.imag), shrunk(bottom.imag, bottom.real)
    divisor = (c * c + d * d) * size
    real = choose(size == 0, top.real / size, (top.real * c + top.imag * d) / divisor)
    return Complex(real, choose(size == 0, top.imag / size, (top.imag * c - top.real * d) / divisor))


def widened(z: Complex) -> Complex:
    return Complex(z.real.to(FLOAT64), z.imag.to(FLOAT64))


def as_complex(x: Tensor | complex, dtype: torch.dtype, device: torch.device) -> Tensor:
    """One of an operator's operands. A number is filled in on the device, since a copy would wait for a GPU."""
    if isinstance(x, Tensor):
        return x.to(device, dtype)
    return torch.full((), x, dtype=torch.complex128, device=device).to(dtype)


def on_parts(function: Callable[..., Complex | Term]) -> Callable[..., Tensor]:
    """Make a function of `Complex` terms into one of complex tensors, which have one dtype and device. Its result is
    rounded to that dtype's precision."""

    @fused
    def of_parts(*parts: Term) -> tuple[Term, ...]:
        result = function(*map(Complex, parts[::2], parts[1::2]))
        terms = (result.real, result.imag) if isinstance(result, Complex) else (result,)
        return tuple(term.to(parts[0].dtype) for term in terms)

    def run(*tensors: Tensor) -> Tensor:
        parts = of_parts(*(part for x in tensors for part in as_real(x).unbind(-1)))
        return torch.complex(*parts) if parts[1:] else parts[0]

    return lambda *tensors: compat.outside_modes(run, *tensors)


def in_own_dtype(function: Callable[[Complex, Complex], Complex]) -> Callable[[Tensor, Tensor], Tensor]:
    """Each step is rounded to the parts' dtype, which a kernel does not do for 16 bits."""
    at_once = on_parts(function)

    def run(x: Tensor, y: Tensor) -> Tensor:
        if x.dtype is not torch.complex32:
            return at_once(x, y)
        result = function(Complex(*as_real(x).unbind(-1)), Complex(*as_real(y).unbind(-1)))
        return torch.complex(result.real, result.imag)

    return run
