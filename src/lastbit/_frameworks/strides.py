"""Whether strided arrays share memory, judged from their shapes and strides. Nothing here reads that memory."""

from array import array
from collections.abc import Sequence

import numpy as np


def overlaps_itself(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> bool:
    """Whether two elements of an array share a byte. Strides count bytes."""
    if 0 in shape:
        return False
    axes = sorted((abs(stride), length) for stride, length in zip(strides, shape, strict=True) if length > 1)
    extent, nested = itemsize, 0
    for count, (stride, length) in enumerate(axes, 1):
        if stride < itemsize:
            return True
        if stride < extent:
            nested = count
        extent += stride * (length - 1)
    if not nested:
        return False
    # An axis that steps within the extent of those before it may still fall into their gaps.
    offsets = np.zeros(1, np.int64)
    for stride, length in axes[:nested]:
        offsets = np.add.outer(np.arange(length) * stride, offsets).ravel()
        offsets.sort()
        if (np.diff(offsets) < itemsize).any():
            return True
    return False


def overlapping(ends: Sequence[int]) -> list[int]:
    """The indices of the ranges that meet another, from each one's start and stop in turn. None of them is empty."""
    low, high = np.frombuffer(array("Q", ends), np.uint64).reshape(-1, 2).T
    order = low.argsort()
    meets_earlier = low[order[1:]] < np.maximum.accumulate(high[order[:-1]])
    return sorted({*order[1:][meets_earlier].tolist(), *order[:-1][meets_earlier].tolist()})
