"""What element-wise operators do with complex numbers.

Each is a formula in float64 over the correctly rounded real functions, whose two parts are rounded at the end. As in
torch, its error is small beside the result's modulus, and may not be beside a much smaller part. Where one part of a
result is NaN, the other may be too, though C keeps a zero or an infinity there.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from ...._arithmetic.complex_numbers import Complex
from ..fusion import Term, where
from . import activations, arithmetic, functions, special  # noqa: F401  (their entries take the real numbers)
from .common import result_dtype, with_complex
from .plane import argument, as_complex, into_range, modulus, on_parts, quotient, widened, with_sign_of

_ONE = Complex(1.0, 0.0)
# The exponential of a little more than this overflows float64.
_LARGEST_EXPONENT = 709
# Up to here, a whole number's power is found by products, so that (1j) ** 2 is −1.
_MOST_FACTORS = 16


def _in_float64(function: Callable[..., Complex]) -> Callable[..., Tensor]:
    """For tensors and numbers, which are first converted to the result's dtype."""
    of_tensors = on_parts(lambda *operands: function(*map(widened, operands)))

    def run(*operands: Any) -> Tensor:
        tensors = [x for x in operands if isinstance(x, Tensor)]
        dtype = torch.result_type(*operands) if len(operands) == 2 else result_dtype(tensors)
        device = max(tensors, key=lambda x: not x.is_cpu).device
        return of_tensors(*(as_complex(x, dtype, device) for x in operands))

    return run


def _entered(name: str) -> Callable[[Callable[..., Complex]], Callable[..., Complex]]:
    """The function is returned as it is, for other formulas to call."""

    def register(function: Callable[..., Complex]) -> Callable[..., Complex]:
        with_complex(name, _in_float64(function))
        return function

    return register


def _angle(z: Complex, is_lost: Term) -> Term:
    """The imaginary part. Where the result is the same at any angle, zero stands for one that is not finite."""
    return where(is_lost & ~(z.imag.abs() < math.inf), 0, z.imag)


def _chosen(condition: Term, if_true: Complex, if_false: Complex) -> Complex:
    return Complex(where(condition, if_true.real, if_false.real), where(condition, if_true.imag, if_false.imag))


def _times_exp(z: Complex, exponent: Term) -> Complex:
    """In two steps where one would overflow. A part of zero stays zero."""
    large = exponent > _LARGEST_EXPONENT
    factor = where(large, exponent / 2, exponent).exp()
    return Complex(*(where(x == 0, x, x * factor * where(large, factor, 1)) for x in (z.real, z.imag)))


# Exponentials and logarithms


@_entered("exp")
def _exp(z: Complex) -> Complex:
    angle = _angle(z, is_lost=z.real == -math.inf)
    return _times_exp(Complex(angle.cos(), angle.sin()), z.real)


@_entered("expm1")
def _expm1(z: Complex) -> Complex:
    power = _exp(z)
    sine = (z.imag / 2).sin()
    near = z.real.expm1() * z.imag.cos() - 2 * sine * sine
    return Complex(where(z.real.abs() < 1, near, power.real - 1), power.imag)


@_entered("log")
def _log(z: Complex) -> Complex:
    across, up = z.real.abs(), z.imag.abs()
    low, high = across.clamp(high=up), across.clamp(low=up)
    ratio = where(low == high, 1, low / high)
    near_circle = (high > 0.5) & (high < 2)
    excess = where(near_circle, (high - 1) * (high + 1) + low * low, ratio * ratio)
    return Complex(where(near_circle, 0, high.log()) + excess.log1p() / 2, argument(z))


@_entered("log1p")
def _log1p(z: Complex) -> Complex:
    far = _log(Complex(z.real + 1, z.imag))
    near = (z.real * (z.real + 2) + z.imag * z.imag).log1p() / 2
    return Complex(where(modulus(z) < 0.5, near, far.real), far.imag)


_entered("exp2")(lambda z: _exp(z.scaled(special.LN2)))
_entered("log2")(lambda z: _log(z).scaled(1 / special.LN2))
_entered("log10")(lambda z: _log(z).scaled(1 / special.LN10))


# Powers


@_entered("sqrt")
def _sqrt(z: Complex) -> Complex:
    scale = into_range(z)
    near = z.scaled(scale)
    larger = ((near.real.abs() + modulus(near)) / 2).sqrt() / scale.sqrt()
    smaller = where(larger == 0, 0, z.imag.abs() / (2 * larger))
    root = _chosen(z.real < 0, Complex(smaller, larger), Complex(larger, smaller))
    root = _chosen(z.imag.abs() == math.inf, Complex(math.inf, math.inf), root)
    return Complex(root.real, with_sign_of(root.imag, z.imag))


@_entered("rsqrt")
def _rsqrt(z: Complex) -> Complex:
    return quotient(_ONE, _sqrt(z))


@_in_float64
def _any_power(base: Complex, exponent: Complex) -> Complex:
    return _chosen((exponent.real == 0) & (exponent.imag == 0), _ONE, _exp(_log(base) * exponent))


def _whole_power(count: int, z: Complex) -> Complex:
    return reduce(operator.mul, [z if count > 0 else quotient(_ONE, z)] * abs(count))


_BY_EXPONENT: dict[complex, Callable[..., Tensor]] = {
    0.5: _in_float64(_sqrt),
    -0.5: _in_float64(_rsqrt),
    **{n: _in_float64(partial(_whole_power, n)) for n in range(-_MOST_FACTORS, _MOST_FACTORS + 1) if n},
}


def _power(base: Tensor | complex, exponent: Tensor | complex) -> Tensor:
    if isinstance(base, Tensor) and not isinstance(exponent, Tensor) and exponent in _BY_EXPONENT:
        return _BY_EXPONENT[exponent](base.to(torch.result_type(base, exponent)))
    return _any_power(base, exponent)


with_complex("pow", _power)


# Circular and hyperbolic functions


def _hyperbolic_halves(x: Term) -> tuple[Term, Term]:
    """sinh x and cosh x, each over exp |x|."""
    half_gap = (x.abs() * -2).expm1().abs() / 2
    return with_sign_of(half_gap, x), 1 - half_gap


@_entered("sinh")
def _sinh(z: Complex) -> Complex:
    odd, even = _hyperbolic_halves(z.real)
    return _times_exp(Complex(odd * z.imag.cos(), even * z.imag.sin()), z.real.abs())


@_entered("cosh")
def _cosh(z: Complex) -> Complex:
    odd, even = _hyperbolic_halves(z.real)
    return _times_exp(Complex(even * z.imag.cos(), odd * z.imag.sin()), z.real.abs())


@_entered("tanh")
def _tanh(z: Complex) -> Complex:
    odd, even = _hyperbolic_halves(z.real)
    angle = _angle(z, is_lost=z.real.abs() == math.inf)
    cosine = angle.cos()
    faded = (z.real.abs() * -2).exp() * cosine
    divisor = odd * odd + faded * cosine
    return Complex(odd * even / divisor, faded * angle.sin() / divisor)


_entered("sin")(lambda z: -_sinh(z.turned()).turned())
_entered("cos")(lambda z: _cosh(z.turned()))
_entered("tan")(lambda z: -_tanh(z.turned()).turned())


@_entered("sigmoid")
def _sigmoid(z: Complex) -> Complex:
    small = _exp(_chosen(z.real < 0, z, -z))
    return quotient(_chosen(z.real < 0, small, _ONE), _ONE + small)


_entered("tanh_backward")(lambda gradient, y: gradient * ((_ONE - y) * (_ONE + y)).conjugate())
_entered("sigmoid_backward")(lambda gradient, y: gradient * ((_ONE - y) * y).conjugate())


# Several operations at once


def _with_value(function: Callable[..., Complex]) -> Callable[..., Tensor]:
    run = _in_float64(function)
    return lambda x, a, b, value=1: run(x, a, b, value)


with_complex("addcmul", _with_value(lambda x, a, b, value: a * value * b + x))
with_complex("addcdiv", _with_value(lambda x, a, b, value: quotient(a * value, b) + x))


@_entered("lerp")
def _interpolate(start: Complex, end: Complex, weight: Complex) -> Complex:
    """From the nearer end."""
    gap = end - start
    return _chosen(modulus(weight) < 0.5, start + gap * weight, end - gap * (_ONE - weight))
