"""Describes arrays of any layout to the reduction kernels, so that none is ever copied."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .numba_compat import carray, intrinsic, register_jitable, types

# A run shorter than this is not worth a loop of its own.
LONG = 32


class Axis(NamedTuple):
    """A length, and the strides in bytes of two arrays that share it."""

    size: int
    x: int
    y: int


def merge_axes(axes: Sequence[Axis]) -> list[Axis]:
    """The same elements in the same order, on as few axes as possible, and at least one."""
    result: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if result and result[-1][1:] == (axis.size * axis.x, axis.size * axis.y):
            axis = axis._replace(size=result.pop().size * axis.size)
        result.append(axis)
    return result or [Axis(1, 0, 0)]


def inner_last(axes: Sequence[Axis], short: int) -> list[int]:
    """An order for the axes that follows memory, but ends with the longest if the innermost run would be short."""
    order = sorted(range(len(axes)), key=lambda i: -(abs(axes[i].x) or 1 << 62))
    if order and merge_axes([axes[i] for i in order])[-1].size < short:
        longest = max(order, key=lambda i: axes[i].size)
        if axes[longest].size >= short:
            order.remove(longest)
            order.append(longest)
    return order


def table(kept: Sequence[Axis], reduced: Sequence[Axis]) -> np.ndarray:
    """The form that kernels read."""
    return np.array([(len(kept), len(reduced), 0), *kept, *reduced], np.int64)


@intrinsic
def _pointer(typing_context: Any, address: Any) -> Any:
    pointer = types.CPointer(types.int64)
    return pointer(types.int64), lambda context, builder, _, raw: builder.inttoptr(
        raw[0], context.get_value_type(pointer)
    )


@register_jitable
def integers_at(address: int, count: int) -> Any:
    return carray(_pointer(address), count)


@register_jitable
def locate(address: int, reduced: bool, index: int) -> tuple[int, int, int, int, int]:
    """For a flat index among a table's kept or reduced axes: its offsets in x and y, how many elements are left in its
    innermost run, and that run's strides."""
    counts = integers_at(address, 2)
    cells = integers_at(address, 3 * (1 + counts[0] + counts[1]))
    first = 3 + 3 * counts[0] * reduced
    last = 3 * (counts[0] + counts[1] * reduced)
    x = y = 0
    left = cells[last] - index % cells[last]
    for cell in range(last, first - 1, -3):
        position = index % cells[cell]
        index //= cells[cell]
        x += position * cells[cell + 1]
        y += position * cells[cell + 2]
    return x, y, left, cells[last + 1], cells[last + 2]
