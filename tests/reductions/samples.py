"""Rows that are hard to reduce."""

import math

import numpy as np
from oracles.grids import grid, random_codes


def hard_rows(dtype, length):
    """Rows of each kind that can defeat a fast pass."""
    rng, on = np.random.default_rng(length), grid(dtype)
    top, tiny, half_ulp = float(on.highest), 2.0 ** (on.min_exponent - on.digits + 1), 2.0**-on.digits
    with np.errstate(all="ignore"):
        anything = np.nan_to_num(random_codes(dtype, length, length).astype(float), nan=1, posinf=2, neginf=3)
        normal = rng.standard_normal(length)
        mirrored = np.concatenate([anything[: length // 2], -anything[: length // 2], [tiny]])
        starts = [
            [1, half_ulp],  # ties, and their neighbours
            [1 + 2 * half_ulp, half_ulp],
            [1, half_ulp, tiny],
            [tiny, -1, -half_ulp],
            [top, top, -top],  # overflow on the way, and at the end
            [top, top * half_ulp / 2, tiny],
            [top, 2.0 ** (math.frexp(top)[1] - 1) * half_ulp],
            [1, -1],
            [3, 4],
            [np.inf, 1],
            [-np.inf, -np.inf],
            [np.inf, -np.inf],
            [1, np.nan, np.inf],
        ]
        rows = [np.resize(np.append(start, np.zeros(length)), length) for start in starts]
        rows += [
            anything,
            rng.permutation(mirrored)[:length],
            mirrored[:length],
            normal,
            normal + 1000,
            normal * tiny * 9,
        ]
        rows += [normal * math.sqrt(tiny), normal * math.sqrt(top), rng.integers(-9, 300, length), rng.random(length)]
        rows += [np.full(length, v) for v in (0.1, 0.0, -0.0, top, -tiny)]
        return np.array(rows).astype(dtype)


def hard_segments(dtype, length):
    """The elements of the hard rows, taken from each in turn, and the number of each element's row."""
    rows = hard_rows(dtype, length)
    return rows.T.ravel(), np.tile(np.arange(len(rows)), length)


def extreme_rows(count, length):
    """Kinds of float64 matrix, by name, whose rows leave the range of the fast pass or hold special values."""
    rng = np.random.default_rng(length)
    normal = rng.standard_normal((count, length))

    def with_one(value):
        x = normal.copy()
        x[np.arange(count), rng.integers(0, length, count)] = value
        return x

    kinds = {f"near {size:g}": normal * size for size in (1e-70, 1e-160, 1e-200, 1e-305, 1e-320, 1e160, 3e307)}
    kinds |= {f"one {value:g}": with_one(value) for value in (np.nan, np.inf, 1e-200, 5e-324, 1e300)}
    kinds["each row its own size"] = normal * 10.0 ** rng.integers(-320, 307, (count, 1))
    kinds["each element its own size"] = normal * 10.0 ** rng.integers(-320, 307, normal.shape)
    kinds["huge, and one infinity"] = with_one(-np.inf) * 3e307
    kinds["tiny whole numbers"] = rng.integers(-3, 4, normal.shape) * 2.0**-1074
    return kinds
