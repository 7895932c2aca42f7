"""Tells a dense tensor whose axes are permuted, such as one in channels-last order, even if its sizes are symbolic."""

from typing import Any

import torch


def is_permuted(x: Any) -> bool:
    """Whether `x` fills its memory without gaps, but not in C order."""
    axes = [axis for axis, length in enumerate(x.shape) if not _holds(length == 1)]
    size = 1
    permuted = False
    while axes:
        axis = next((axis for axis in reversed(axes) if _holds(x.stride(axis) == size)), None)
        if axis is None or _holds(x.shape[axis] == 0):
            return False
        size = size * x.shape[axis]
        permuted = permuted or axis != axes[-1]
        axes.remove(axis)
    return permuted


def _holds(condition: bool | torch.SymBool) -> bool:
    """False, too, if it depends on a size that the compiler cannot know."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)
