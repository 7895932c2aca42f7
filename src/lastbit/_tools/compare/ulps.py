"""Distances between NumPy arrays, in steps of a format's grid."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from ..._api.arguments import source_name
from ..._arithmetic.formats import FLOATS, FORMATS, Format, Integer
from ..._engines.cpu.memory import words
from ..._operations.rounding import Cast

# The distance from a NaN or an infinity to anything else.
FAR = np.uint64(2**64 - 1)
_CHUNK = 1 << 16


def chunks(a: np.ndarray, b: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Pieces of two arrays of one shape, in C order, with the index at which each starts."""
    flat = [x.reshape(-1) for x in (a, b)]
    for start in range(0, a.size, _CHUNK):
        first, second = (x[start : start + _CHUNK].astype(x.dtype.newbyteorder("="), copy=False) for x in flat)
        yield start, first, second


def real_name(dtype: np.dtype) -> str:
    """The name of a dtype, or of its parts."""
    source_name(dtype, "a comparison", True)
    return np.finfo(dtype).dtype.name if dtype.kind == "c" else dtype.name


def narrower(a: np.dtype, b: np.dtype) -> str:
    """The dtype whose grid measures a pair: a float before an integer, and then the one with fewer digits."""

    def fineness(name: str) -> tuple[int, ...]:
        format = FORMATS[name]
        return (0, format.mantissa_bits, format.exponent_bits) if isinstance(format, Format) else (1, format.bits)

    return min(sorted((real_name(a), real_name(b))), key=fineness)


def to_double(x: np.ndarray) -> np.ndarray:
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def steps_between(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For two vectors, the exact distances as uint64; for complex numbers, the larger of the parts' distances."""
    if "c" in (a.dtype.kind, b.dtype.kind):
        return np.maximum(steps_between(a.real, b.real), steps_between(a.imag, b.imag))
    name = narrower(a.dtype, b.dtype)
    if isinstance(FORMATS[name], Integer):
        (a_negative, a_size), (b_negative, b_size) = _integer(a), _integer(b)
        opposed = a_size + b_size
        opposed[opposed < a_size] = FAR
        return np.where(a_negative == b_negative, np.maximum(a_size, b_size) - np.minimum(a_size, b_size), opposed)
    (a_place, a_special), (b_place, b_special) = _place(a, name), _place(b, name)
    steps = np.maximum(a_place, b_place) - np.minimum(a_place, b_place)
    steps = words(steps).astype(np.uint64, copy=False)
    if (special := a_special | b_special).any():
        x, y = (
            to_double(a[special]),
            to_double(b[special]),
        )  # as given, so that a finite value doesn't equal its overflow
        steps[special] = np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, FAR)
    return steps


def _integer(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if x.dtype == np.uint64:
        return np.zeros(x.shape, bool), x
    x = x.astype(np.int64)
    return x < 0, np.abs(x).view(np.uint64)


def _place(x: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Each element's signed count of steps from zero, and whether it is NaN, infinite or beyond the format's range."""
    format = FLOATS[name]
    rounded = x if x.dtype.name == name else Cast(name, x.dtype.name).run(x)
    codes = words(rounded).astype(f"i{max(2, rounded.itemsize)}", copy=False)
    size = codes & ((1 << (format.bits - format.signed)) - 1)
    special = codes == format._nan_code if format.specials == "fnuz" else size > format._max_code
    if rounded is not x and format.specials == "none":
        # Such a format turns NaN and overflow into ordinary values, which must not pass for the real thing.
        special = ~(np.abs(to_double(x)) <= format.max + 2.0 ** (format._max_exponent - format.mantissa_bits - 1))
    sign = -((codes >> (format.bits - 1)) & int(format.signed))
    return (size ^ sign) - sign, special


def as_floats(steps: np.ndarray, dtype: str = "float64") -> np.ndarray:
    """Distances as floats, rounded up so that none is understated."""
    if steps.max(initial=0) <= 1 << np.finfo(dtype).nmant:
        return steps.view(np.int64).astype(dtype)
    floats = steps.astype(dtype)
    inexact = (floats < 2.0**64) & (np.minimum(floats, 2.0**64 - 2.0**40).astype(np.uint64) < steps)
    return np.where(steps == FAR, np.inf, np.where(inexact, np.nextafter(floats, np.inf), floats))


def fractional_error(actual: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """For two vectors, the error in units of the spacing of `actual`'s format at `exact`."""
    if "c" in (actual.dtype.kind, exact.dtype.kind):
        return np.maximum(fractional_error(actual.real, exact.real), fractional_error(actual.imag, exact.imag))
    format = FORMATS[source_name(actual.dtype, "ulp_error")]
    is_float = exact.dtype.name in FLOATS or exact.dtype == np.longdouble
    if not (is_float and isinstance(format, Format)):
        return np.array([_one_error(a, e, format) for a, e in zip(actual.tolist(), exact.tolist(), strict=True)], float)
    wide = np.longdouble if exact.dtype == np.longdouble else np.float64
    value, exact = to_double(actual).astype(wide), exact.astype(wide)
    binade = np.where(exact == 0, format._min_exponent, np.frexp(exact)[1] - 1)
    scale = format.mantissa_bits - np.clip(
        binade, format._min_exponent, max(format._min_exponent, format._max_exponent)
    )
    error = np.abs(np.ldexp(value, scale) - np.ldexp(exact, scale))
    # An infinity is the right answer from half a step past the largest value.
    beyond = np.abs(np.ldexp(exact, scale)) - np.ldexp(wide(format.max), scale) >= 0.5
    right = (value == exact) | (np.isnan(value) & np.isnan(exact)) | (beyond & (value == np.sign(exact) * np.inf))
    return np.where(right, 0, np.where(np.isnan(error), np.inf, error)).astype(np.float64)


def _one_error(actual: Any, exact: Any, format: Format | Integer) -> float:
    """The same for a reference that no float can hold: an integer, a Fraction or a Decimal."""
    if not hasattr(exact, "as_integer_ratio") and not isinstance(exact, np.integer):
        raise TypeError(f"exact values must be floats, integers, Fractions or Decimals, not {type(exact).__name__}")
    if exact != exact or exact in (np.inf, -np.inf):
        return 0.0 if actual == exact or (actual != actual and exact != exact) else np.inf
    exact = Fraction(int(exact)) if isinstance(exact, np.integer) else Fraction(*exact.as_integer_ratio())
    step = Fraction(1)
    if isinstance(format, Format):
        binade = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
        binade = binade - (abs(exact) < Fraction(2) ** binade) if exact else format._min_exponent
        step = Fraction(2) ** (max(min(binade, format._max_exponent), format._min_exponent) - format.mantissa_bits)
        if not np.isfinite(actual):
            overflows = abs(exact) >= Fraction(format.max) + step / 2
            return 0.0 if overflows and actual == (np.inf if exact > 0 else -np.inf) else np.inf
    error = abs(Fraction(actual) - exact) / step
    return float(error) if error < 2**1023 else np.inf
