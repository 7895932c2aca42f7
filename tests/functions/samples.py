"""Arguments that are ordinary, extreme, or built to give results next to ties."""

import os

import ml_dtypes
import mpmath
import numpy as np
from oracles.functions import EXACT
from oracles.grids import random_codes

SCALE = 20 if os.environ.get("LONG_RUNS") else 1
_INVERSES = {
    "exp": mpmath.log,
    "expm1": mpmath.log1p,
    "log": mpmath.exp,
    "log1p": mpmath.expm1,
    "sin": mpmath.asin,
    "cos": mpmath.acos,
    "tanh": mpmath.atanh,
    "erf": mpmath.erfinv,
    "sigmoid": lambda y: mpmath.log(y / (1 - y)),
    "sqrt": lambda y: y * y,
    "rsqrt": lambda y: 1 / (y * y),
}
# Where each function is flat, so that many arguments share a result, and one of them lands very near each tie.
_FLAT = {
    "exp": [1e-12, -1e-9, 1e-5, -1e-3],
    "expm1": [-30, -12],
    "log": [1e30, 1e-30],
    "log1p": [1e30],
    "sin": [1.5707, 1.57],
    "cos": [1e-7, 1e-3],
    "tanh": [16, 7],
    "erf": [5.5, 3.4],
    "sigmoid": [1e-12, -1e-5, 30, 14],
    "sqrt": [2.0],
    "rsqrt": [2.0],
}


def cast(x, dtype):
    with np.errstate(all="ignore"):
        return np.asarray(x, np.float64).astype(dtype)


def edges(dtype):
    """Special values, and the neighbours of the numbers at which some rule changes its course."""
    info = ml_dtypes.finfo(dtype)
    limits = np.log([float(info.max), float(info.smallest_normal), float(info.smallest_subnormal)])
    marks = [0, np.inf, np.nan, info.max, info.smallest_normal, *abs(limits), 0.6931471805599453 - limits[2]]
    marks += [0.3465735902799726, 0.5**0.5, 2**0.5 - 1, 1, 2**0.5, 2, 4, 6, 30, 60, 110, 208, 900, 2.0**24]
    marks += [2.0**k for k in (-1000, -600, 900)] + [np.pi * k / 2 for k in (1, 2, 3, 29, 2**20)]
    codes = cast(marks, dtype).view(f"u{np.dtype(dtype).itemsize}")
    near = np.concatenate([codes - 1, codes, codes + 1]).view(dtype)
    return np.concatenate([near, -near])


def mixed(dtype, count, seed=0):
    rng, count = np.random.default_rng(seed), count * SCALE
    spread = rng.standard_normal(count) * 2.0 ** rng.integers(-30, 11, count)
    return np.concatenate(
        [cast(rng.standard_normal(count) * 2, dtype), cast(spread, dtype), random_codes(dtype, count, seed)]
    )


def near_ties(name, dtype):
    """Series whose second term is half a step, and the arguments nearest those of some ties."""
    step = float(np.finfo(dtype).eps)
    whole = np.arange(1, 8 * SCALE)
    series = [whole * step / 4, 1 + whole * step, 1 - whole * step / 2, whole * step**0.5, np.sqrt(whole * step * 3)]
    found = []
    with mpmath.workprec(200):
        for x in _FLAT[name]:
            y = cast(float(EXACT[name](mpmath.mpf(x))), dtype)
            for _ in range(3 * SCALE):
                y, before = np.nextafter(y, y * 0), y
                found.append(float(_INVERSES[name]((mpmath.mpf(float(y)) + float(before)) / 2)))
    # The second is the float64 nearest a multiple of pi / 2, and the third the float32.
    far = [1e22, 6381956970095103 * 2.0**797, 16367173 * 2.0**72] if name in ("sin", "cos") else []
    x = cast(np.concatenate([*series, found, far]), dtype)
    return np.concatenate([x, -x])


def rows(dtype, length, seed=0):
    """Rows of each kind that the softmax family treats apart."""
    rng, info = np.random.default_rng(seed), ml_dtypes.finfo(dtype)
    step, most = float(info.eps), float(info.max)

    def normal(scale=1.0):
        return rng.standard_normal(length) * scale

    def with_one(row, value):
        row = np.array(row, np.float64)
        row[rng.integers(length)] = value
        return row

    def log_probabilities(scale):
        x = normal(scale)
        x -= x.max()
        return x - np.log1p(np.exp(np.sort(x)[:-1]).sum())

    tails = [np.log(float(info.smallest_subnormal)) * k for k in (0.5, 0.97, 1.002, 3)]
    found = [normal(scale) for scale in (1, 5, 40, 400, step, step**0.5, float(info.smallest_normal), most / 8)]
    found += [normal() + shift for shift in (255, -257, 1e4)]
    found += [with_one(normal() + tail, top) for tail in tails for top in (0, 1.5)]
    found += [with_one(normal(), value) for value in (np.nan, np.inf, -np.inf, -most, most, 30, 70)]
    found += [np.full(length, value) for value in (0.0, -0.0, 3.0, -np.inf, -most)]
    found += [with_one(np.full(length, -np.inf), value) for value in (2.5, -0.0, np.nan)]
    found += [np.where(rng.random(length) < 0.5, normal(), mask) for mask in (-np.inf, -most)]
    found += [log_probabilities(scale) for scale in (1, 1, 30, 300)]
    found += [rng.integers(-2, 3, length) * step, 1 + rng.integers(0, 4, length) * step, rng.integers(-3, 3, length)]
    # Each difference from the top is a tie, which only the logarithm breaks.
    found += [
        with_one(-(2.0**k) * (1 + step * rng.integers(0, 8, length)), 2.0 ** (k - 1) * step) for k in (5, 7, 9, 12)
    ]
    return cast(found, dtype)
