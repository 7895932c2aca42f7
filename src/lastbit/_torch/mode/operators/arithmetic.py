"""The four operations, where torch does more than one IEEE operation for them, and their fused and whole-number forms.

torch fuses `alpha` into an addition on some processors. CUDA divides by a number through its reciprocal. Beside a
16-bit tensor, some kernels round a number to 16 bits first, and others don't.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...._arithmetic.complex_numbers import Complex
from ..arguments import is_ordinary, require_ordinary
from ..fusion import Term, where
from ..table import NotCovered, enter, formula
from .common import WIDE, as_real, is_complex, pointwise, promoted
from .complex_products import complex_product
from .elementwise import elementwise, like, promoting
from .plane import argument, as_complex, in_own_dtype, modulus, on_parts, quotient, widened

Operand: TypeAlias = Tensor | float
# With this exponent any fraction overflows float64, and with its negative it rounds to zero.
_BEYOND_RANGE = 1100
# Three such factors span float64, from its least subnormal number to its largest.
_THIRD_OF_THE_RANGE = 2.0**700


def _narrows(x: Tensor, out: Tensor | None) -> bool:
    """Whether torch's kernel would take float64 to 16 bits, which only some do by way of float32."""
    return out is not None and out.itemsize < 4 and x.dtype is torch.float64


def _is_one_operation(x: Operand, y: Operand, alpha: float = 1, out: Tensor | None = None, **_: Any) -> bool:
    if alpha != 1 or not isinstance(x, Tensor) or not is_ordinary(x) or (out is not None and _narrows(x, out)):
        return False
    if not isinstance(y, Tensor):
        return x.dtype in WIDE and type(y) is not complex
    if x.dtype is y.dtype:
        return not x.is_complex() and is_ordinary(y)
    if _narrows(y, out) or (x.is_floating_point() and _narrows(y, x)):  # the second may be in place
        return False
    return torch.result_type(x, y) in WIDE and is_ordinary(y)


def _is_one_wide_operation(x: Tensor, *args: Any, **kwargs: Any) -> bool:
    return x.dtype in WIDE and _is_one_operation(x, *args, **kwargs)


def _is_one_division(x: Operand, y: Operand, rounding_mode: str | None = None, out: Tensor | None = None) -> bool:
    if rounding_mode or not _is_one_operation(x, y, 1, out):
        return False
    assert isinstance(x, Tensor)
    return bool(x.is_cpu or (isinstance(y, Tensor) and y.is_cuda))


def as_tensor(value: Operand, other: Any) -> Tensor:
    """One of two operands, at least one of which is a tensor."""
    if isinstance(value, Tensor):
        return value
    return other.new_full((), value) if abs(value) < 3e38 else other.new_full((), value, dtype=torch.float64).to(other)


def _real_or_complex(
    real: Callable[..., Tensor], of_complex: Callable[..., Tensor], x: Operand, y: Operand, *args: Any, **kwargs: Any
) -> Tensor:
    """`of_complex` takes two tensors of one complex dtype."""
    tensors = [value for value in (x, y) if isinstance(value, Tensor)]
    for tensor in tensors:
        require_ordinary(tensor, True)
    if not (is_complex(x) or is_complex(y)):
        return real(x, y, *args, **kwargs)
    dtype = torch.result_type(x, y)
    if kwargs.pop("rounding_mode", None):
        raise NotCovered("on complex tensors")
    device = max(tensors, key=lambda tensor: not tensor.is_cpu).device
    return of_complex(as_complex(x, dtype, device), as_complex(y, dtype, device), *args, **kwargs)


def _binary(
    name: str, exact_if: Callable[..., bool], real: Callable[..., Callable[..., Tensor]], of_complex: Callable[..., Any]
) -> None:
    """`real(in_place=)` gives the form for real numbers."""
    plain, in_place = (partial(_real_or_complex, real(in_place=flag), of_complex) for flag in (False, True))
    formula(name, exact_if=exact_if, in_place=in_place, complex=True)(plain)


def _sum(x: Term, y: Term, factor: Term) -> Term:
    return x + y * factor


def _adding(sign: float, in_place: bool) -> Callable[..., Tensor]:
    """One kernel adds and subtracts, as a product's sign changes no rounding."""
    add = promoting(_sum, in_place=in_place)

    def run(x: Operand, y: Operand, alpha: float = 1) -> Tensor:
        return add(x, y, sign * alpha) if isinstance(y, Tensor) else add(x, y * alpha, sign)

    return run


def _subtracting_from(in_place: bool) -> Callable[..., Tensor]:
    subtract = _adding(-1.0, False)
    return lambda x, y, alpha=1: subtract(y, x, alpha)


def _dividing(in_place: bool) -> Callable[..., Tensor]:
    divide = promoting(lambda x, y: x / y, in_place=in_place)

    def run(x: Operand, y: Operand, rounding_mode: str | None = None) -> Tensor:
        return _whole_quotient(x, y, rounding_mode) if rounding_mode else divide(x, y)

    return run


def _complex_sum(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor, alpha: complex = 1) -> Tensor:
    parts = as_real(y * alpha) if isinstance(alpha, complex) else as_real(y) if alpha == 1 else as_real(y) * alpha
    return torch.view_as_complex(combine(as_real(x), parts))


def _complex_difference_from(x: Tensor, y: Tensor, alpha: complex = 1) -> Tensor:
    return _complex_sum(operator.sub, y, x, alpha)


@promoted
def _whole_quotient(x: Operand, y: Operand, rounding_mode: str) -> Tensor:
    return _floor_divide(x, y) if rounding_mode == "floor" else (as_tensor(x, y) / as_tensor(y, x)).trunc()


_binary("add", _is_one_operation, partial(_adding, 1.0), partial(_complex_sum, operator.add))
_binary("sub", _is_one_operation, partial(_adding, -1.0), partial(_complex_sum, operator.sub))
_binary("rsub", _is_one_wide_operation, _subtracting_from, _complex_difference_from)
_binary("mul", _is_one_operation, partial(promoting, lambda x, y: x * y), complex_product)
_binary("div", _is_one_division, _dividing, in_own_dtype(quotient))


@enter(
    "reciprocal",
    "exact",
    exact_if=lambda x, out=None: not (x.is_complex() or _narrows(x, out)),
    in_mode=True,
    complex=True,
)
def _reciprocal(x: Tensor) -> Tensor:
    return torch.ones_like(x) / x


absolute = on_parts(lambda z: modulus(widened(z)))
_argument = on_parts(lambda z: argument(widened(z)))
enter("abs", "exact", exact_if=lambda x, **_: not x.is_complex(), complex=True)(absolute)


@on_parts
def _over_modulus(z: Complex) -> Complex:
    size = modulus(widened(z)).to(z.real.dtype)
    direction = quotient(z, Complex(size, like(0, size)))
    return Complex(where(size == 0, 0, direction.real), where(size == 0, 0, direction.imag))


@enter("sgn", "exact", exact_if=lambda x, **_: not x.is_complex(), in_mode=True, complex=True)
def _direction(x: Tensor) -> Tensor:
    return (x / x.abs()).masked_fill_(x == 0, 0) if x.dtype is torch.complex32 else _over_modulus(x)


@formula("angle", complex=True)
def _angle(x: Tensor) -> Tensor:
    if x.is_complex():
        return _argument(x)
    return torch.where(x != x, x, torch.zeros_like(x).masked_fill_(x < 0, torch.pi))


@formula("polar")
def _polar(size: Tensor, angle: Tensor) -> Tensor:
    return torch.complex(size * angle.cos(), size * angle.sin())


@pointwise("fmod", torch.float64, in_mode=False)
def _exact_remainder(x: Operand, y: Operand) -> Tensor:
    """It is exact, but torch's vector code gives NaN for a quotient that overflows the dtype.

    Multiples of `y` are then taken off first, which leaves the same remainder.
    """
    x = as_tensor(x, y)
    rest = torch.fmod(x, y)
    if rest.is_cpu and rest.isnan().any():
        multiple = as_tensor(y, x) * _THIRD_OF_THE_RANGE
        rest = x.fmod(multiple * _THIRD_OF_THE_RANGE).fmod(multiple).fmod(y)
    return rest


@pointwise("remainder")
def _remainder(x: Operand, y: Operand) -> Tensor:
    x, y = as_tensor(x, y), as_tensor(y, x)
    rest = torch.fmod(x, y)
    return torch.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


@pointwise("floor_divide")
def _floor_divide(x: Operand, y: Operand) -> Tensor:
    """As Python's: the whole number nearest what is left once the remainder has gone."""
    x, y = as_tensor(x, y), as_tensor(y, x)
    rest = torch.fmod(x, y)
    quotient = ((x - rest) / y).round() - ((rest != 0) & ((rest < 0) != (y < 0))).to(x.dtype)
    return torch.where(y == 0, x / y, quotient.copysign(x / y))


@pointwise("round.decimals")
def _round_to_decimals(x: Tensor, decimals: int) -> Tensor:
    power = float(f"1e{abs(decimals)}")
    return (x * power).round() / power if decimals >= 0 else (x / power).round() * power


@elementwise("addcmul")
def _add_product(x: Term, a: Term, b: Term, value: Term | float = 1) -> Term:
    return a * value * b + x


@elementwise("addcdiv")
def _add_quotient(x: Term, a: Term, b: Term, value: Term | float = 1) -> Term:
    return a * value / b + x


@elementwise("lerp")
def _interpolate(start: Term, end: Term, weight: Term) -> Term:
    """From the nearer end."""
    weight = start.tracer.term(weight)  # a bool comes as it is
    gap = end - start
    near_start = weight.abs() < 0.5
    if weight.is_number:
        return gap * where(near_start, weight, weight - 1) + where(near_start, start, end)
    return where(near_start, start + gap * weight, end - gap * (1 - weight))


def _power_of_two(exponent: Tensor) -> Tensor:
    """For whole exponents of normal float64s."""
    return ((exponent.long() + 1023) << 52).view(torch.float64)


def times_power_of_two(x: Tensor, exponent: Tensor) -> Tensor:
    """In float64, for whole exponents of any size. Only the last multiplication rounds."""
    fraction, own = x.frexp()
    total = (exponent + own).clamp(-_BEYOND_RANGE, _BEYOND_RANGE)
    half = (total / 2).trunc()
    return fraction * _power_of_two(half) * _power_of_two(total - half)


def _times_any_power(x: Tensor, exponent: Tensor) -> Tensor:
    half = (exponent.clamp(-2000, 2000) / 2).trunc()
    return x * half.exp2() * (exponent - half).exp2()


@formula("ldexp", integers=True)
def _ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    """As in torch, a float for the exponent need not be whole, and a power of it that overflows makes NaN of 0."""
    if exponent.is_floating_point():
        return promoted(_times_any_power, torch.float64)(x, exponent)
    x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    return promoted(times_power_of_two, torch.float64)(x, exponent)


elementwise("deg2rad")(lambda x: x * (torch.pi / 180))
elementwise("rad2deg")(lambda x: x * (180 / torch.pi))
