"""Functions of complex numbers, as fixed formulas in float64 over NumPy's real ufuncs, which are lastbit's by now.

A formula takes the real and the imaginary part of each finite argument. Where it gives NaN, NumPy's own result stands,
as it does for infinite arguments: those are special values, which stay as the platform has them.
"""

from collections.abc import Callable
from math import pi

import numpy as np

from .._arithmetic.functions.coefficients import INVERSE_LN2, INVERSE_LN10, LN2

Part = np.ndarray
Parts = tuple[Part, Part]
Formula = Callable[..., Parts]

# A size beyond which e**x may overflow, and one beyond which e**-2x is nothing beside 1.
_NEAR_OVERFLOW, _SATURATED = 700, 22
_HUGE, _TINY = 2.0**1000, 2.0**-900
_LARGEST_WHOLE_POWER = 99  # as in NumPy


def joined(x: Part, y: Part) -> np.ndarray:
    return np.stack([x, y], -1).view(complex)[:, 0]


def _where(condition: np.ndarray, rare: Callable[[], Part], usual: Part) -> Part:
    return np.where(condition, rare(), usual) if condition.any() else usual


def _mirrored(formula: Formula) -> Formula:
    """f(iz) / i, for an odd function that is real on the real axis."""
    return lambda x, y: formula(y, x)[::-1]


# Exponentials


def _times_growth(factor: Part, x: Part, growth: Part, limit: float | Part) -> Part:
    """factor * growth, for a growth that nears limit * e**x, and may overflow where the product does not."""

    def in_steps() -> Part:
        step = np.exp(np.minimum(x / 4, _NEAR_OVERFLOW))
        return factor * step * limit * step * step * step

    return _where(x > _NEAR_OVERFLOW, in_steps, factor * growth)


def _exp(x: Part, y: Part) -> Parts:
    growth = np.exp(x)
    return _times_growth(np.cos(y), x, growth, 1), _times_growth(np.sin(y), x, growth, 1)


def _expm1(x: Part, y: Part) -> Parts:
    real, imaginary = _exp(x, y)
    return np.where(x > 1, real - 1, np.expm1(x) * np.cos(y) - 2 * np.square(np.sin(y / 2))), imaginary


def _hyperbolic(x: Part, of_sinh: Part, of_cosh: Part) -> Parts:
    return (
        _times_growth(of_sinh, abs(x), np.sinh(x), np.copysign(0.5, x)),
        _times_growth(of_cosh, abs(x), np.cosh(x), 0.5),
    )


def _sinh(x: Part, y: Part) -> Parts:
    return _hyperbolic(x, np.cos(y), np.sin(y))


def _cosh(x: Part, y: Part) -> Parts:
    return _hyperbolic(x, np.sin(y), np.cos(y))[::-1]


def _tanh(x: Part, y: Part) -> Parts:
    sinh, sin, cos = np.sinh(x), np.sin(y), np.cos(y)
    below = sinh * sinh + cos * cos
    far = abs(x) > _SATURATED
    return (
        _where(far, lambda: np.sign(x), sinh * np.cosh(x) / below),
        _where(far, lambda: 4 * sin * cos * np.exp(-2 * abs(x)), sin * cos / below),
    )


# Logarithms and roots


def _balanced(x: Part, y: Part) -> tuple[Part, Part, np.ndarray]:
    """The parts, moved away from overflow and underflow, and the even power of two by which they were."""
    size = np.maximum(abs(x), abs(y))
    shift = np.where(size > _HUGE, -2, np.where(size < _TINY, 200, 0)).astype(np.intc)
    return np.ldexp(x, shift), np.ldexp(y, shift), shift


def _log_of_size(x: Part, y: Part, offset: float) -> Part:
    """log |z + offset|, for an offset of 0 or 1. Near the unit circle, it needs the square's exact distance from 1."""
    real, imaginary, shift = _balanced(x + offset, y)
    size = np.hypot(real, imaginary)
    result = np.log(size) - shift * LN2[0]
    if (near := (size > 0.7) & (size < 1.4)).any():
        x, y = x[near], y[near]
        left = np.stack([x, y, 2 * offset * x + (offset - 1)], -1)
        result[near] = np.log1p(np.vecdot(left, np.stack([x, y, np.ones_like(x)], -1))) / 2
    return result


def _log(x: Part, y: Part, factor: float = 1) -> Parts:
    return _log_of_size(x, y, 0) * factor, np.arctan2(y, x) * factor


def _log1p(x: Part, y: Part) -> Parts:
    return _log_of_size(x, y, 1), np.arctan2(y, x + 1)


def _sqrt(x: Part, y: Part) -> Parts:
    real, imaginary, shift = _balanced(x, y)
    long = np.ldexp(np.sqrt((abs(real) + np.hypot(real, imaginary)) / 2), -shift // 2)
    short = np.where(y == 0, 0, abs(y) / (2 * long))
    return np.where(x < 0, short, long), np.copysign(np.where(x < 0, long, short), y)


def _sign(x: Part, y: Part) -> Parts:
    x, y, _ = _balanced(x, y)
    size = np.hypot(x, y)
    return x / size, y / size


def _power(x: Part, y: Part, u: Part, v: Part) -> Parts:
    """(x + iy) ** (u + iv). A small whole power is a product, so that it is exact where it can be."""
    whole = (v == 0) & (u == np.rint(u)) & (abs(u) <= _LARGEST_WHOLE_POWER)
    result = _whole_power(joined(x, y), np.where(whole, u, 0).astype(int))
    if not whole.all():
        size, angle = _log(x, y)
        result = np.where(whole, result, joined(*_exp(u * size - v * angle, u * angle + v * size)))
    result[(x == 0) & (y == 0)] = np.nan
    return result.real, result.imag


def _whole_power(z: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    total, square = np.ones_like(z), z
    counts = np.abs(exponents)
    for bit in range(int(counts.max(initial=0)).bit_length()):
        total = np.where(counts >> bit & 1, total * square, total)
        square = square * square
    # A factor of 1 can change the sign of a zero, and NumPy's lowest powers have none.
    total = np.select([exponents == 1, exponents == 2, exponents == 3], [z, z * z, z * (z * z)], total)
    return _where(exponents < 0, lambda: 1 / total, total)


# The inverse functions, after Kahan's "Branch cuts for complex elementary functions"


def _arcs(x: Part, y: Part) -> tuple[Part, Part, Part]:
    """The real parts of asin z and of acos z, and the imaginary part of asin z. Far out, that is log |2z|."""
    huge = np.maximum(abs(x), abs(y)) > _HUGE
    x, y = np.where(huge, x / 4, x), np.where(huge, y / 4, y)
    a, b = _sqrt(1 - x, -y)
    c, d = _sqrt(1 + x, y)
    area = np.arcsinh(a * d - b * c)
    return np.arctan2(x, a * c - b * d), 2 * np.arctan2(a, c), area + np.copysign(huge * 2 * LN2[0], area)


def _asin(x: Part, y: Part) -> Parts:
    angle, _, area = _arcs(x, y)
    return angle, area


def _acos(x: Part, y: Part) -> Parts:
    _, angle, area = _arcs(x, y)
    return angle, -area


def _acosh(x: Part, y: Part) -> Parts:
    _, angle, area = _arcs(x, y)
    return abs(area), np.copysign(angle, y)


def _atanh(x: Part, y: Part) -> Parts:
    size = abs(x)
    half_distance = np.hypot((1 - size) / 2, y / 2)
    real = np.log1p(size / half_distance / half_distance) / 4
    real = _where(half_distance < 1e-100, lambda: (LN2[0] - np.log(abs(y))) / 2, real)
    run = ((1 - size) * (1 + size) - y * y) / 2
    angle = np.where(np.isinf(run), np.copysign(pi, y), np.arctan2(y, run))
    return np.copysign(real, x), angle / 2


FORMULAS: dict[str, Formula] = {
    "exp": _exp,
    "exp2": lambda x, y: _exp(x * LN2[0], y * LN2[0]),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda x, y: _log(x, y, INVERSE_LN2[0]),
    "log10": lambda x, y: _log(x, y, INVERSE_LN10[0]),
    "log1p": _log1p,
    "sqrt": _sqrt,
    "sign": _sign,
    "power": _power,
    "float_power": _power,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": _mirrored(_sinh),
    "cos": lambda x, y: _cosh(-y, x),
    "tan": _mirrored(_tanh),
    "arcsin": _asin,
    "arccos": _acos,
    "arctan": _mirrored(_atanh),
    "arcsinh": _mirrored(_asin),
    "arccosh": _acosh,
    "arctanh": _atanh,
}
