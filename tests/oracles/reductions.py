"""Reductions of lists of Python numbers, in exact fractions."""

import math
from fractions import Fraction

import numpy as np

from .grids import grid, round_value, values


def _total(terms):
    odd = [t for t in terms if isinstance(t, float) and not math.isfinite(t)]
    if odd:
        return sum(odd)
    if terms and all(t == 0 and math.copysign(1, t) < 0 for t in terms):
        return -0.0
    return sum(map(Fraction, terms), Fraction(0))


def _times(a, b):
    if a == 0 or b == 0 or not (math.isfinite(a) and math.isfinite(b)):
        return float(a) * float(b)
    return Fraction(a) * Fraction(b)


def _root(x):
    """The root, or a number so near it that no rounding boundary lies between."""
    if isinstance(x, float):
        return math.sqrt(x)
    scaled = x * 4**1300
    whole = math.isqrt(math.floor(scaled))
    return (whole + Fraction(whole * whole != scaled, 2)) / 2**1300


def exact(name, xs, ys=None, correction=0):
    if name in ("vecdot", "norm"):
        total = _total([_times(a, b) for a, b in zip(xs, xs if ys is None else ys, strict=True)])
        return _root(total) if name == "norm" else total
    total = _total(xs)
    if name == "sum":
        return total
    if not xs:
        return math.nan
    if name == "mean":
        return total / len(xs)
    if not all(map(math.isfinite, xs)) or len(xs) <= correction:
        return math.nan
    centre = Fraction(total) / len(xs)
    variance = sum((Fraction(x) - centre) ** 2 for x in xs) / (len(xs) - Fraction(correction))
    return _root(variance) if name == "std" else variance


def reduced(name, x, dtype, axes=None, y=None, correction=0):
    """The correctly rounded results, as float64."""
    axes = range(x.ndim) if axes is None else np.atleast_1d(axes)
    moved = [np.moveaxis(a, axes, range(-len(axes), 0)) for a in (x, x if y is None else y)]
    out, on = np.empty(moved[0].shape[: x.ndim - len(axes)]), grid(dtype)
    for index in np.ndindex(out.shape):
        out[index] = round_value(exact(name, values(moved[0][index]), values(moved[1][index]), correction), on)
    return out


def prefixes(x, dtype, axis=-1):
    moved, on = np.moveaxis(x, axis, -1), grid(dtype)
    out = np.empty(moved.shape)
    for index in np.ndindex(moved.shape[:-1]):
        total = -0.0
        for i, term in enumerate(values(moved[index])):
            total = _total([total, term])
            out[(*index, i)] = round_value(total, on)
    return np.moveaxis(out, -1, axis)


def segment_sums(x, ids, count, dtype):
    """For each id below `count`, the correctly rounded sum of the rows that have it, as float64."""
    out = np.zeros((count, *x.shape[1:]))
    for segment in np.unique(ids):
        out[segment] = reduced("sum", x[np.equal(ids, segment)], dtype, 0)
    return out


def shares_of(row, dtype):
    """The rule that the manual states for `normalize`, in fractions."""
    on, xs = grid(dtype), values(row)
    total = sum(map(Fraction, xs))
    quotients = [Fraction(x) / total for x in xs]
    result = [round_value(q, on) for q in quotients]
    reached = sum(map(Fraction, result))
    direction = "up" if reached < 1 else "down"
    for i in sorted(range(len(xs)), key=lambda i: -xs[i]):
        if round_value(reached, on) == 1:
            break
        if (quotients[i] > result[i]) == (direction == "up"):
            other = round_value(quotients[i], on, direction)
            reached, result[i] = reached + Fraction(other) - Fraction(result[i]), other
    return result
