"""Operands on which a product's last bit is hard to find, and what their products must be."""

import os

import ml_dtypes
import numpy as np
from oracles.bits import assert_same_bits
from oracles.grids import assert_same, random_codes
from oracles.reductions import reduced

import lastbit as lb

LONG = bool(os.environ.get("LONG_RUNS"))


def cast(x, dtype):
    with np.errstate(all="ignore"):
        return np.asarray(x).astype(dtype)


def normal(random, m, k, n, info):
    return random.standard_normal((m, k)), random.standard_normal((k, n))


def whole(random, m, k, n, info):
    """Sums a few bits too long for the dtype, so that many are ties."""
    top = 2 ** max(1, (info.nmant + 5 - k.bit_length() // 2) // 2)
    return random.integers(-top, top + 1, (m, k)) * 1.0, random.integers(-top, top + 1, (k, n)) * 1.0


def sparse(random, m, k, n, info):
    return [z * (random.random(z.shape) < k**-0.5) for z in normal(random, m, k, n, info)]


def wide_ranging(random, m, k, n, info):
    reach = info.maxexp // 2
    return [z * 2.0 ** random.integers(-reach, reach, z.shape) for z in normal(random, m, k, n, info)]


def _shuffled(random, x, y):
    order = random.permutation(len(y))
    return x[:, order], y[order]


def cancelling(random, m, k, n, info):
    """Large products that cancel in pairs, and up to two small ones that are left."""
    (x, y), half = normal(random, m, k, n, info), (k - 1) // 2
    x[:, :half] *= 2.0 ** random.integers(0, min(info.maxexp // 2, 130), (m, 1))
    x[:, half : 2 * half], y[half : 2 * half] = -x[:, :half], y[:half]
    return _shuffled(random, x, y)


def near_ties(random, m, k, n, info):
    """Each result is a tie, plus or minus a term that is zero or far smaller, among products that cancel."""
    if k < 3:
        return whole(random, m, k, n, info)
    (x, y), half = normal(random, m, k, n, info), (k - 3) // 2
    x[:, half : 2 * half], y[half : 2 * half] = -x[:, :half], y[:half]
    x[:, 2 * half :] = 0
    x[:, -3], x[:, -2] = 1 + random.integers(0, 2**info.nmant, m) * 2.0**-info.nmant, 2.0 ** -(info.nmant + 1)
    y[-3] = y[-2] = random.choice([-2, -1, 1, 2], n)
    for z in (x[:, -1], y[-1]):
        depths = random.integers(info.nmant // 2 + 1, max(min(-info.minexp, 90), info.nmant) + 1, len(z))
        z[:] = random.choice([-1, -1, 0, 1, 1], len(z)) * 2.0**-depths
    return _shuffled(random, x, y)


def a_few_near_ties(random, m, k, n, info):
    x, y = near_ties(random, m, k, n, info)
    x[1:], y[:, :-1] = random.standard_normal((m - 1, k)), random.standard_normal((k, n - 1))
    return x, y


def subnormal(random, m, k, n, info):
    x, y = normal(random, m, k, n, info)
    return x * float(info.tiny), y * 2.0 ** random.integers(-info.nmant - 4, 2, n)


def underflowing(random, m, k, n, info):
    return [z * float(info.tiny) for z in sparse(random, m, k, n, info)]


def overflowing(random, m, k, n, info):
    x, y = normal(random, m, k, n, info)
    return np.clip(x, -4, 4) * (float(info.max) / 4), y * (4 / k**0.5)


def signed_zeros(random, m, k, n, info):
    """Lines of one sign, but for an element here and there. Half the rows are all zeros."""
    x, y = (np.abs(z) * np.where(random.random(z.shape) < 0.3 / k, -1, 1) for z in sparse(random, m, k, n, info))
    return x * random.choice([-1, -0.0, 0, 1], (m, 1)), y * random.choice([-1, 1], n)


def special(random, m, k, n, info):
    values = [np.nan, np.inf, -np.inf, np.inf, 0, float(info.max), float(info.smallest_subnormal)]
    pair = normal(random, m, k, n, info)
    return [np.where(random.random(z.shape) < 0.7 / k, random.choice(values, z.shape), z) for z in pair]


def any_codes(random, m, k, n, info):
    pair = (random_codes(info.dtype.name, a * b, random.integers(99)).reshape(a, b) for a, b in ((m, k), (k, n)))
    return [np.nan_to_num(cast(z, float), posinf=0, neginf=0) for z in pair]


KINDS = [
    *(normal, whole, sparse, wide_ranging, cancelling, near_ties, a_few_near_ties),
    *(subnormal, underflowing, overflowing, signed_zeros, special, any_codes),
]


def operands(kind, m, k, n, dtype="float32", seed=0, rounded_to=None):
    """`rounded_to` is the dtype whose ties and limits matter, if it is not the operands' own."""
    info = ml_dtypes.finfo(rounded_to or dtype)
    return [np.ascontiguousarray(cast(z, dtype)) for z in kind(np.random.default_rng(seed), m, k, n, info)]


def _lines(x, y):
    return x[..., :, None, :], np.swapaxes(y, -1, -2)[..., None, :, :]


def check_by_fractions(x, y, dtype=None):
    actual = lb.matmul(x, y, dtype=dtype)
    rows, columns = np.broadcast_arrays(*_lines(x, y))
    assert_same(actual, reduced("vecdot", rows, actual.dtype.name, -1, columns))
    return actual


def by_vecdot(x, y, dtype):
    """Contiguous float64 lines hold the same values, and need the fewest of `vecdot`'s kernels."""
    return lb.vecdot(*(np.ascontiguousarray(cast(z, float)) for z in _lines(x, y)), dtype=dtype)


def check_by_vecdot(x, y, dtype=None):
    actual = lb.matmul(x, y, dtype=dtype)
    assert_same_bits(actual, by_vecdot(x, y, dtype or x.dtype.newbyteorder("=")))
    return actual
