"""The other functions of one or two arguments, as formulas in float64 over the correctly rounded ones.

A float32 result is nearly always the nearest, and a float64 one is good to about 14 digits.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ...._arithmetic.complex_numbers import Complex
from ...._arithmetic.functions.coefficients import LN2 as LN2_WORDS
from ..fusion import Term, fused, where
from ..table import NotCovered
from .common import composite, pointwise
from .elementwise import elementwise, like
from .plane import argument, modulus

in_float64 = partial(pointwise, least=torch.float64)

LN2 = LN2_WORDS[0]
LN10 = 2.302585092994046
_DECADES = range(-324, 309)  # the logarithms of finite float64s, rounded
_LN_ROOT_TAU = 0.9189385332046728
_ROOT_PI = math.sqrt(math.pi)
_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510  # B2, B4 and so on
# The gamma family steps its argument up by this much, to where Stirling's series is good to float64.
_STEPS = 10


def _polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    total = torch.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total.mul_(x).add_(coefficient)
    return total


# Logarithms


@in_float64("log2")
def _log2(x: Tensor) -> Tensor:
    fraction, exponent = x.frexp()
    low = fraction < 0.75
    return torch.where(low, fraction * 2, fraction).log() / LN2 + (exponent - low.int())


@in_float64("log10")
def _log10(x: Tensor) -> Tensor:
    """A power of ten gives its whole exponent."""
    result = x.log() / LN10
    whole = result.round()
    if x.numel() > len(_DECADES):  # then it is quicker to find each power once
        table = torch.pow(10, torch.arange(_DECADES.start, _DECADES.stop, device=x.device).double())
        powers = table.take(whole.nan_to_num(0, 0, 0).sub_(_DECADES.start).long())
    else:
        powers = torch.pow(10, whole)
    return torch.where(powers == x, whole, result)


@in_float64("logit")
def _logit(x: Tensor, eps: float | None = None) -> Tensor:
    x = x if eps is None else torch.where(x < eps, eps, torch.where(x > 1 - eps, 1 - eps, x))
    return torch.where((x - 0.5).abs() < 0.25, ((2 * x - 1) / (1 - x)).log1p(), (x / (1 - x)).log())


@elementwise("logit_backward", "first")
def _logit_backward(gradient: Term, x: Term, eps: Term | None = None) -> Term:
    slopes = gradient / (x * (1 - x))
    if eps is None:
        return where((x < 0) | (x > 1), math.nan, slopes)
    return where((x < eps) | (x > 1 - eps), 0, slopes)


def _times_logarithm(x: Term, y: Term, logarithm: Term) -> Term:
    return where((x == 0) & ~y.isnan(), 0, x * logarithm)


@elementwise("xlogy")
def _x_log_y(x: Term, y: Term) -> Term:
    x, y = like(x, y), like(y, x)
    return _times_logarithm(x, y, y.log())


@elementwise("special_xlog1py")
def _x_log1p_y(x: Term, y: Term) -> Term:
    x, y = like(x, y), like(y, x)
    return _times_logarithm(x, y, y.log1p())


@elementwise("special_entr")
def _entropy(x: Term) -> Term:
    return where(x < 0, -math.inf, 0 - _x_log_y(x, x))


def _log_of_sum(x: Term, y: Term, log_base: float) -> Term:
    gap = where(x == y, 0, (x - y).abs())
    return x.clamp(low=y) + (gap * -log_base).exp().log1p() / log_base


elementwise("logaddexp")(lambda x, y: _log_of_sum(x, y, 1))
elementwise("logaddexp2")(lambda x, y: _log_of_sum(x, y, LN2))


# Circular and hyperbolic functions


@in_float64("tan")
def _tan(x: Tensor) -> Tensor:
    return x.sin() / x.cos()


def _sin_pi(x: Tensor) -> Tensor:
    whole = x.round()
    return ((x - whole) * math.pi).sin() * (1 - 2 * whole.fmod(2).abs())


@in_float64("sinc")
def _sinc(x: Tensor) -> Tensor:
    return (_sin_pi(x) / (x * math.pi)).masked_fill_(x == 0, 1)


@fused
def _atan2(y: Term, x: Term) -> Term:
    return argument(Complex(x, y))


in_float64("atan2")(lambda y, x: _atan2(y, x))


@in_float64("atan")
def _atan(x: Tensor) -> Tensor:
    return _atan2(x, x.new_ones(()))


@in_float64("asin")
def _asin(x: Tensor) -> Tensor:
    return _atan2(x, ((1 - x) * (1 + x)).sqrt())


@in_float64("acos")
def _acos(x: Tensor) -> Tensor:
    return _atan2(((1 - x) * (1 + x)).sqrt(), x)


@fused
def _hypot(x: Term, y: Term) -> Term:
    return modulus(Complex(x, y))


in_float64("hypot")(lambda x, y: _hypot(x, y))


def _half_exp(size: Tensor) -> Tensor:
    root = (size / 2).exp()
    return root / 2 * root


@in_float64("sinh")
def _sinh(x: Tensor) -> Tensor:
    growth = x.abs().expm1()
    return torch.where(x.abs() > 700, _half_exp(x.abs()), (growth + growth / (growth + 1)) / 2).copysign(x)


@in_float64("cosh")
def _cosh(x: Tensor) -> Tensor:
    power = x.abs().exp()
    return torch.where(x.abs() > 700, _half_exp(x.abs()), (power + 1 / power) / 2)


@in_float64("asinh")
def _asinh(x: Tensor) -> Tensor:
    size = x.abs()
    near = (size + x * x / ((x * x + 1).sqrt() + 1)).log1p()
    return torch.where(size > 1e9, size.log() + LN2, near).copysign(x)


@in_float64("acosh")
def _acosh(x: Tensor) -> Tensor:
    near = (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p()
    return torch.where(x > 1e9, x.log() + LN2, near)


@in_float64("atanh")
def _atanh(x: Tensor) -> Tensor:
    return ((2 * x.abs() / (1 - x.abs())).log1p() / 2).copysign(x)


# The error function's relatives


def _scaled_tail(arguments: Tensor) -> Tensor:
    """exp(x²) erfc(x) where x is 1.5 or more, by Laplace's continued fraction with its steps taken in pairs."""
    x = arguments[far := arguments >= 1.5]
    square = (x * x).clamp(max=1e300)
    rest = square.clone()
    for k in range(48, 0, -1):
        rest = square + (2 * k - 1.5) - rest.new_full((), k * (k - 0.5)) / rest
    return arguments.masked_scatter(far, torch.where(x > 1e9, 1 / (x * _ROOT_PI), x / (rest * _ROOT_PI)))


@in_float64("erfc")
def _erfc(x: Tensor) -> Tensor:
    return torch.where(x < 1.5, 1 - x.erf(), (-x * x).exp() * _scaled_tail(x))


@in_float64("special_erfcx")
def _erfcx(x: Tensor) -> Tensor:
    return torch.where(x < 1.5, (x * x).exp() * (1 - x.erf()), _scaled_tail(x))


@in_float64("special_log_ndtr")
def _log_normal_cdf(x: Tensor) -> Tensor:
    tail = _erfcx(x.abs() * math.sqrt(0.5)) / 2
    return torch.where(x < 0, tail.log() - x * x / 2, (-(x * x / -2).exp() * tail).log1p())


def _inverse_erf(size: Tensor, rest: Tensor) -> Tensor:
    """For a size from 0 to 1, whose distance from 1 is `rest`. Winitzki's estimate, and then Halley's method."""
    logarithm = torch.where(size < 0.5, (-size * size).log1p(), (rest * (1 + size)).log())
    middle = logarithm / 2 + 2 / (math.pi * 0.147)
    x = ((middle * middle - logarithm / 0.147).sqrt() - middle).sqrt()
    for _ in range(3):
        step = torch.where(size < 0.5, x.erf() - size, rest - _erfc(x)) * (x * x).exp() * (_ROOT_PI / 2)
        x = x - step / (1 + x * step)
    return x.masked_fill_(rest == 0, math.inf)


@in_float64("erfinv")
def _erfinv(x: Tensor) -> Tensor:
    return _inverse_erf(x.abs(), 1 - x.abs()).copysign(x)


def _inverse_of_a_subnormal_erfc(rest: Tensor) -> Tensor:
    """Halley's step overflows here. Each round of x² = log(erfcx(x)) - log(rest) gains three digits."""
    logarithm = rest.log()
    x = (-logarithm).sqrt()
    for _ in range(5):
        x = (_scaled_tail(x).log() - logarithm).sqrt()
    return x


@in_float64("special_ndtri")
def _normal_quantile(p: Tensor) -> Tensor:
    rest = 2 * torch.minimum(p, 1 - p)
    x = _inverse_erf((2 * p - 1).abs(), rest)
    if (overflowed := x.isnan() & (rest > 0)).any():
        x = x.masked_scatter(overflowed, _inverse_of_a_subnormal_erfc(rest[overflowed]))
    return (x * math.sqrt(2)).copysign(p - 0.5)


# The gamma function's relatives, which reflect a negative argument


def _stepped(x: Tensor) -> tuple[list[Tensor], Tensor]:
    """The arguments that are stepped over, and the one that is reached."""
    start = torch.where(x < 0, 1 - x, x)
    return [start + k for k in range(_STEPS)], start + _STEPS


def _is_pole(x: Tensor) -> Tensor:
    return (x <= 0) & (x == x.round())


@in_float64("lgamma")
def _lgamma(x: Tensor) -> Tensor:
    steps, z = _stepped(x)
    series = _polynomial([b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)], 1 / (z * z)) / z
    result = (z - 0.5) * z.log() - z + _LN_ROOT_TAU + series - torch.stack(steps).log().sum(0)
    result = torch.where(x < 0, -(_sin_pi(x).abs() / math.pi).log() - result, result)
    return result.masked_fill_((x == 1) | (x == 2), 0).masked_fill_(_is_pole(x) | x.isinf(), math.inf)


@in_float64("digamma")
def _digamma(x: Tensor) -> Tensor:
    steps, z = _stepped(x)
    series = _polynomial([0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))], 1 / (z * z))
    result = z.log() - 0.5 / z - series - torch.stack(steps).reciprocal().sum(0)
    result = torch.where(x < 0, result - math.pi / _tan((x - x.round()) * math.pi), result)
    return torch.where(x == 0, -1 / x, result.masked_fill_(_is_pole(x), math.nan))


@in_float64("polygamma")
def _polygamma(order: int, x: Tensor) -> Tensor:
    if order > 1:
        raise NotCovered("of an order above 1")
    if order == 0:
        return _digamma(x)
    steps, z = _stepped(x)
    series = _polynomial([1, *_BERNOULLI], 1 / (z * z))
    result = (series + 0.5 / z) / z + torch.stack(steps).square().reciprocal().sum(0)
    return torch.where(x < 0, (math.pi / _sin_pi(x)).square() - result, result)


composite("mvlgamma")
