"""Rounding in exact fractions, on grids whose facts come from ml_dtypes and NumPy."""

import math
from fractions import Fraction
from typing import NamedTuple

import ml_dtypes
import numpy as np

from oracles.bits import assert_same_bits

WIDE = ["float64", "float32", "float16", "bfloat16"]
NARROW = [
    "float8_e3m4",
    "float8_e4m3",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e4m3b11fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "float4_e2m1fn",
]
INTEGERS = [f"{kind}{bits}" for bits in (4, 8, 16, 32, 64) for kind in ("int", "uint")]
MODES = ["nearest_even", "nearest_away", "toward_zero", "up", "down", "to_odd"]


class Grid(NamedTuple):
    digits: int | None  # None for integers
    min_exponent: int
    lowest: Fraction
    highest: Fraction
    infinity: bool = False
    nan: bool = False
    negative_zero: bool = False
    subnormals: bool = True


def grid(name):
    if "int" in name:
        info = ml_dtypes.iinfo(name)
        return Grid(None, 0, Fraction(int(info.min)), Fraction(int(info.max)))
    info = ml_dtypes.finfo(name)
    with np.errstate(all="ignore"):
        infinity, nan, zero = np.array([np.inf, np.nan, -0.0]).astype(name).astype(float)
    top = Fraction(float(info.max))
    return Grid(info.nmant + 1, info.minexp, -top, top, np.isinf(infinity), np.isnan(nan), np.signbit(zero))


def step_at(size, on):
    if on.digits is None:
        return Fraction(1)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    if size == 0 or exponent < on.min_exponent:
        return Fraction(2) ** (on.min_exponent - (on.digits - 1 if on.subnormals else 0))
    return Fraction(2) ** (exponent - on.digits + 1)


def round_value(x, on, mode="nearest_even", saturate=False):
    """`x` on the grid, as a Python number. `mode` may be a function of f that says whether to round up."""
    saturate = saturate or not (on.infinity or on.nan)
    number = int if on.digits is None else float
    if x != x:
        return math.nan if on.nan else number(0)
    negative = x < 0 or (x == 0 and math.copysign(1, x) < 0)
    largest = number(on.lowest if negative else on.highest)
    beyond = largest if saturate else (-math.inf if negative else math.inf) if on.infinity else math.nan
    if x in (math.inf, -math.inf):
        return beyond
    size = abs(Fraction(x))
    step = step_at(size, on)
    count, rest = divmod(size, step)
    f = rest / step
    outward = {"toward_zero": False, "up": not negative, "down": negative, "to_odd": count % 2 == 0}
    if callable(mode):
        up = mode(f)
    elif mode in outward:
        up = f > 0 and outward[mode]
    else:
        up = 2 * f > 1 or (2 * f == 1 and (mode == "nearest_away" or count % 2 == 1))
    size = (count + up) * step
    if size > abs(on.lowest if negative else on.highest):
        return largest if mode == "to_odd" or outward.get(mode) is False else beyond
    if size == 0:
        return -0.0 if negative and on.negative_zero else number(0)
    return number(-size if negative else size)


def values(array):
    """An array's elements as exact Python numbers."""
    array = np.asarray(array)
    with np.errstate(invalid="ignore"):
        whole = "int" in array.dtype.name or array.dtype == bool
        return array.astype(object if whole else np.float64).ravel().tolist()


def every_value(name):
    """Each code of a dtype of up to 16 bits."""
    bits = (ml_dtypes.iinfo if "int" in name else ml_dtypes.finfo)(name).bits
    return np.arange(2**bits).astype(f"u{np.dtype(name).itemsize}").view(name)


def random_codes(name, count, seed=0):
    """Random bit patterns: every exponent, NaNs and all."""
    dtype = np.dtype(name)
    if dtype.itemsize == 1:
        return np.random.default_rng(seed).choice(every_value(name), count)
    return np.frombuffer(np.random.default_rng(seed).bytes(count * dtype.itemsize), dtype)


def assert_same(actual, expected, inputs=None):
    """`assert_same_bits` for values of any dtype, such as a list of exact results."""
    actual = np.asarray(actual)
    if isinstance(expected, np.ndarray | np.generic):
        assert actual.shape == expected.shape
    if "int" in actual.dtype.name:
        a, e = (np.array(values(x) if hasattr(x, "dtype") else x, object).ravel() for x in (actual, expected))
        np.testing.assert_array_equal(a, e)
    else:
        with np.errstate(invalid="ignore"):
            assert_same_bits(*(np.asarray(x).astype(np.float64).ravel() for x in (actual, expected)), inputs)
