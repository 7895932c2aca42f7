"""The elementary functions and the softmax family in mpmath, rounded in exact fractions."""

import math
from fractions import Fraction

import mpmath
import numpy as np
import torch
from mpmath import mpf

from oracles.grids import grid, round_value, values

EXACT = {
    "exp": mpmath.exp,
    "expm1": mpmath.expm1,
    "log": mpmath.log,
    "log1p": mpmath.log1p,
    "sin": mpmath.sin,
    "cos": mpmath.cos,
    "tanh": mpmath.tanh,
    "erf": mpmath.erf,
    "sigmoid": lambda x: 1 / (1 + mpmath.exp(-x)),
    "sqrt": mpmath.sqrt,
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
}
NAMES = list(EXACT)
# Those that take two arguments, or that only NumPy's ufuncs reach.
MORE = {
    **{name: getattr(mpmath, name) for name in ("tan", "asin", "acos", "atan", "atan2", "hypot", "log10")},
    **{name: getattr(mpmath, name) for name in ("sinh", "cosh", "asinh", "acosh", "atanh")},
    "pow": mpmath.power,
    "exp2": lambda x: 2**x,
    "log2": lambda x: mpmath.log(x, 2),
    "cbrt": lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x)),
}
_SATURATING = ("exp", "expm1", "tanh", "erf", "sigmoid")


def fraction(x):
    """An mpmath number; or if it is beyond every format, one less far beyond."""
    sign, whole, exponent, bits = x._mpf_
    return (-1) ** sign * int(whole) * Fraction(2) ** (min(max(exponent + bits, -1200), 1200) - bits)


def _round(compute, on):
    """A result that is still in doubt at 3,000 bits is taken for a tie."""
    for bits in (200, 3000):
        with mpmath.workprec(bits + 64):
            value = fraction(compute())
        low, high = (round_value(value * (1 + side * Fraction(1, 2**bits)), on) for side in (-1, 1))
        if low == high or low != low:
            return high if low != low else low
    with mpmath.workprec(100):
        return round_value(fraction(mpf(value.numerator) / value.denominator), on)


def approximate(name, *arrays):
    """torch's float64 results, which are within a few steps, and right at special values."""
    with np.errstate(invalid="ignore"):
        return getattr(torch, name)(*(torch.from_numpy(np.array(x, np.float64)) for x in arrays)).numpy()


def function(name, x, dtype=None):
    """Each result, as a Python float."""
    on, results = grid(dtype or x.dtype.name), []
    for value, rough in zip(values(x), approximate(name, x).ravel().tolist(), strict=True):
        if value == 0 or not math.isfinite(value) or rough != rough or (name, value) == ("log1p", -1):
            results.append(round_value(rough, on))
        else:
            near = min(max(value, -1000), 1000) if name in _SATURATING else value
            results.append(_round(lambda near=near: EXACT[name](mpf(near)), on))
    return results


def quickly(name, x):
    """The same as an array, for float32 or narrower: mpmath is asked only where float64 lies near a tie."""
    rough = approximate(name, x)
    margin = 2.0**-48 if x.itemsize == 4 else 2.0**-22  # ml_dtypes rounds to float32 first
    with np.errstate(all="ignore"):
        low, high = ((rough * (1 + side * margin)).astype(x.dtype) for side in (-1, 1))
    near = np.flatnonzero(low.view(f"u{x.itemsize}") != high.view(f"u{x.itemsize}"))
    low[near] = function(name, x[near])
    return low


def power(x, y, dtype):
    on, results = grid(dtype), []
    with np.errstate(all="ignore"):
        special = np.power(np.array(x, np.float64), np.array(y, np.float64)).ravel().tolist()
    for a, b, rough in zip(values(x), values(y), special, strict=True):
        ordinary = a != 0 and b != 0 and math.isfinite(a) and math.isfinite(b) and rough == rough
        if not ordinary or abs(b * math.log2(abs(a))) > 1100:
            results.append(round_value(rough, on))
        else:
            sign = -1 if a < 0 and b % 2 else 1
            results.append(_round(lambda a=a, b=b, sign=sign: sign * mpmath.power(abs(a), b), on))
    return results


def of_row(name, row, dtype):
    """softmax, log_softmax, or a list of one logsumexp. An element far below the top counts as less far."""
    on, row = grid(dtype), [float(x) for x in row]
    top = math.nan if any(x != x for x in row) else max(row, default=-math.inf)
    if not math.isfinite(top):
        return [round_value(top, on)] if name == "logsumexp" else [round_value(math.nan, on)] * len(row)
    spread = max(abs(x) for x in row if x != -math.inf), min([abs(x) for x in row if x] or [1])
    ordinary = spread[0] < 500 and spread[1] > 1e-30
    with mpmath.workprec(2000 if ordinary else 4400):
        gaps = [mpf(x) - mpf(top) for x in row]
        # The few long rows need no more than this, and would take seconds.
        with mpmath.workprec(400 if len(row) > 200 else mpmath.mp.prec):
            terms = [mpf(0) if gap == -mpmath.inf else mpmath.exp(max(gap, -1200)) for gap in gaps]
        total = mpmath.fsum(terms)
        logarithm = mpmath.log(total)
        if name == "logsumexp":
            return [round_value(fraction(top + logarithm), on)]
        if name == "softmax":
            return [round_value(fraction(term / total), on) for term in terms]
        return [round_value(-math.inf if gap == -mpmath.inf else fraction(gap - logarithm), on) for gap in gaps]


def of_rows(name, x, dtype=None):
    """Along the last axis, as a flat list."""
    rows = np.reshape(values(x), (-1, x.shape[-1]))
    return [y for row in rows for y in of_row(name, row, dtype or x.dtype.name)]
