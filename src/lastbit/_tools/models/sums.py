"""The sums that describe a difference between two arrays, along each axis, without a copy of either."""

from math import prod
from typing import NamedTuple

import numpy as np

_BLOCK = 1 << 16  # elements at once, so that the work stays in cache
_FEWEST = 8  # elements in a slice, for its sums to be kept
MASK = -5e3  # a value below this may stand for minus infinity
LARGEST_UNMASKED = 500  # it does so only if no other value is larger than this
_LEAST_SQUARE = 1e-20  # a smaller mean square may have lost terms to underflow in float32


class Sums(NamedTuple):
    """Means over all elements, and over each slice along each axis, for a difference `d` from values `x`.

    Attributes:
        whole: The means of `d * d`, `d * x` and `x * x`.
        slices: For each axis, those three for each slice, as rows. There are no slices if they would be small.
        largest, peak: The largest magnitudes of `d` and of `x`.
        unmatched: How many elements are NaN or infinite on one side, and something else on the other.
        nans: How many are NaN on both.
    """

    whole: np.ndarray
    slices: tuple[np.ndarray, ...]
    largest: float
    peak: float
    unmatched: int = 0
    nans: int = 0


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(n for n in shape if n != 1) or (1,)


def finite_parts(x: np.ndarray, y: np.ndarray, masks: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Both in float64, with zeros wherever either is not finite, and where those places disagree.

    With `masks`, the numbers that attention masks use for minus infinity count as that.
    """
    x, y = (np.array(a, np.float64, ndmin=1) for a in (x, y))
    for a in (x, y) if masks else ():
        if (low := a < MASK).any() and not (abs(a[~low]) > LARGEST_UNMASKED).any():
            a[low] = -np.inf
    odd = ~(np.isfinite(x) & np.isfinite(y))
    unmatched = odd & (x != y) & ~(np.isnan(x) & np.isnan(y))
    x[odd] = y[odd] = 0
    return x, y, unmatched


def sums(x: np.ndarray, y: np.ndarray, masks: bool = False) -> Sums:
    """The sums for `y - x`. The arrays have one shape, but for axes of length 1."""
    shape = squeezed(x.shape)
    x, y = x.reshape(shape), y.reshape(shape)
    with np.errstate(all="ignore"):
        narrow = all(a.dtype.itemsize <= 4 and a.dtype.kind not in "iu" for a in (x, y))
        found = _sums(x, y, np.float32 if narrow else np.float64)
        may_be_masked = masks and found.peak + found.largest > -MASK and min(x.min(), y.min()) < MASK
        if np.isfinite(found.whole).all() and found.whole[2] > _LEAST_SQUARE and not may_be_masked:
            return found
        nans = int((np.isnan(x) & np.isnan(y)).sum())
        x, y, unmatched = finite_parts(x, y, masks)
        return _sums(x, y, np.float64)._replace(unmatched=int(unmatched.sum()), nans=nans)


def _sums(x: np.ndarray, y: np.ndarray, dtype: type[np.floating]) -> Sums:
    """Works on blocks that stay in the cache, as a matrix whose rows and columns are each some of the axes."""
    shape, size = x.shape, x.size
    cut = min(range(len(shape)), key=lambda axis: prod(shape[:axis]) + prod(shape[axis:]))
    sliced = len(shape) > 1 and size // min(shape) >= _FEWEST
    rows, width = (prod(shape[:cut]), prod(shape[cut:])) if sliced else (size, 1)
    x, y = x.reshape(rows, width), y.reshape(rows, width)
    by_row, by_column, largest = np.zeros((3, rows if sliced else 0)), np.zeros((3, width)), [0.0] * 3
    step = max(1, _BLOCK // width)
    across, down = np.ones(width, dtype), np.ones(min(step, rows), dtype)
    for start in range(0, rows, step):
        block = slice(start, start + step)
        values = x[block].astype(dtype, copy=False)
        change = y[block].astype(dtype, copy=False) - values
        for k, product in enumerate((change * change, change * values, values * values)):
            by_column[k] += down[: len(product)] @ product
            if sliced:
                by_row[k, block] = product @ across
            if k != 1:
                largest[k] = max(largest[k], float(product.max()))
    slices = []
    for totals, axes in ((by_row, shape[:cut]), (by_column, shape[cut:])) if sliced else ():
        for axis, length in enumerate(axes):
            kept = length if size // length >= _FEWEST else 0
            slices.append(totals.reshape(3, prod(axes[:axis]), length, -1).sum((1, 3))[:, :kept] * (length / size))
    return Sums(by_column.sum(1) / size, tuple(slices), largest[0] ** 0.5, largest[2] ** 0.5)
