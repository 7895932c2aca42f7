"""Block formats in exact fractions, from their definitions in the manual."""

import math
from fractions import Fraction
from itertools import product

import numpy as np

from oracles.grids import grid, round_value, values

ELEMENTS = {
    "mxfp8_e4m3": "float8_e4m3fn",
    "mxfp8_e5m2": "float8_e5m2",
    "mxfp6_e2m3": "float6_e2m3fn",
    "mxfp6_e3m2": "float6_e3m2fn",
    "mxfp4": "float4_e2m1fn",
    "mxint8": "int8",
    "nvfp4": "float4_e2m1fn",
}
TWO = Fraction(2)


def floor_log2(x):
    guess = x.numerator.bit_length() - x.denominator.bit_length()
    return guess - (x < TWO**guess)


def ceil_log2(x):
    return -floor_log2(1 / x)


def tensor_scale(x, up):
    wanted = Fraction(max((abs(v) for v in values(x) if math.isfinite(v)), default=0)) / (448 * 6)
    if up and wanted:
        wanted = TWO ** min(ceil_log2(wanted), 127)
    return max(round_value(wanted, grid("float32"), saturate=True), 2.0**-149)


def block_scale(name, numbers, top, outer, up, saturate):
    """None for NaN."""
    if not all(map(math.isfinite, numbers)):
        return None
    largest = Fraction(max(map(abs, numbers)))
    if name == "nvfp4":
        wanted = max(largest / (top * outer), TWO**-6)
        scale = round_value(wanted, grid("float8_e4m3fn"), "up" if up else "nearest_even", saturate)
        return None if math.isnan(scale) else Fraction(scale)
    exponent = -127 if not largest else ceil_log2(largest / top) if up else floor_log2(largest) - floor_log2(top)
    return None if exponent > 127 and not saturate else TWO ** min(max(exponent, -127), 127)


def quantize(x, name, lengths, mode="nearest_even", outer=1, up=False, saturate=False, quotient=Fraction):
    """The scales, the elements and the results, in float64. `lengths` has a block's along each axis.

    `mode` may be a function that gives each flat position's. `quotient` is applied to each value over its scale.
    """
    on, unit = grid(ELEMENTS[name]), Fraction(1, 64 if name == "mxint8" else 1)
    saturate, outer, result_grid = saturate or not up, Fraction(float(outer)), grid(x.dtype.name)
    scales = np.full([-(-n // length) for n, length in zip(x.shape, lengths, strict=True)], np.nan)
    elements, results, positions = np.zeros(x.size), np.full(x.size, np.nan), np.arange(x.size).reshape(x.shape)
    for block in product(*map(range, scales.shape)):
        box = tuple(slice(i * length, (i + 1) * length) for i, length in zip(block, lengths, strict=True))
        if (scale := block_scale(name, values(x[box]), on.highest * unit, outer, up, saturate)) is None:
            continue
        scales[block], factor = scale, scale * outer * unit
        for i, v in zip(positions[box].ravel().tolist(), values(x[box]), strict=True):
            element = round_value(v and quotient(Fraction(v) / factor), on, mode(i) if callable(mode) else mode, True)
            elements[i] = element * float(unit)
            results[i] = round_value(element and Fraction(element) * factor, result_grid, saturate=saturate)
    return scales, elements.reshape(x.shape), results.reshape(x.shape)


def sample(dtype, shape, seed=0):
    """Rows of ordinary values, ties, the dtype's largest and smallest, any bits, and zeros; then NaN and infinity."""
    rng, on = np.random.default_rng(seed), grid(dtype)
    length, tiny = shape[-1], 2.0 ** (on.min_exponent - on.digits + 1)
    kinds = [
        lambda: rng.standard_normal(length) * 2.0 ** rng.integers(-12, 12),
        lambda: rng.integers(-48, 49, length) / 8 * 2.0 ** rng.integers(-3, 3),
        lambda: rng.uniform(-1, 1, length) * float(on.highest),
        lambda: rng.standard_normal(length) * 2.0 ** rng.integers(-8, 2, length),
        lambda: rng.integers(-99, 99, length) * tiny,
        lambda: np.frombuffer(rng.bytes(length * np.dtype(dtype).itemsize), dtype),
        lambda: rng.choice([0.0, -0.0], length),
    ]
    with np.errstate(all="ignore"):
        x = np.stack([kinds[row % len(kinds)]().astype(dtype) for row in range(math.prod(shape[:-1]))])
    x[-1, 0], x[0, -1] = np.nan, -np.inf
    return x.reshape(shape)
