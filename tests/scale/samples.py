"""Arrays on which order and rounding show."""

from fractions import Fraction

import numpy as np


def awkward(shape, dtype, seed, finite=False):
    """By turns plain, widely scaled, far from zero, and (unless `finite`) sprinkled with special values."""
    random, info = np.random.default_rng(seed), np.finfo(dtype)
    x = random.normal(size=shape)
    if seed % 4 == 1:
        x = x * 2.0 ** random.integers(info.minexp // 3, info.maxexp // 3, shape)
    elif seed % 4 == 2:
        x = x + 1e4
    elif seed % 4 == 3 and not finite:
        specials = [np.nan, np.inf, -np.inf, -0.0, info.max, -info.max, info.smallest_subnormal]
        x = np.where(random.random(shape) < 0.1, random.choice(specials, shape), x)
    return np.asarray(x, dtype)


def rational(x):
    return Fraction(float(x))
