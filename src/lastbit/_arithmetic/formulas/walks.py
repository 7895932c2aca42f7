"""Sorts and merges the axes of a formula's inputs, into the order in which a kernel walks them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .graph import Graph

Lengths = tuple[int, ...]


class Layout(NamedTuple):
    """Of an array. Strides count elements."""

    shape: Lengths
    strides: Lengths


class Axis(NamedTuple):
    """
    Attributes:
        strides: In each input, then in each output, and last in `Walk.rows`.
    """

    size: int
    summed: bool
    strides: Lengths


class Walk(NamedTuple):
    """
    Attributes:
        shape: That to which the inputs broadcast.
        order: Its axes, from the outermost in memory to the innermost.
        axes: In that order, and merged. There is at least one.
        outputs: Each is dense, in that order. One that has a value for each row has the layout `rows`.
        rows: It keeps the summed axes, at length 1. A row's number is its offset in this.
    """

    shape: Lengths
    order: Sequence[int]
    axes: list[Axis]
    outputs: list[Layout]
    rows: Layout


def broadcast_shape(inputs: Sequence[Layout]) -> Lengths:
    rank = max(len(x.shape) for x in inputs)
    shape = []
    for axis in range(-rank, 0):
        lengths = {x.shape[axis] for x in inputs if len(x.shape) >= -axis} - {1}
        if len(lengths) > 1:
            raise ValueError(f"the shapes {[tuple(x.shape) for x in inputs]} do not broadcast")
        shape.append(lengths.pop() if lengths else 1)
    return tuple(shape)


def _broadcast_strides(x: Layout, rank: int) -> Lengths:
    own = (stride if length > 1 else 0 for length, stride in zip(x.shape, x.strides, strict=True))
    return (0,) * (rank - len(x.shape)) + tuple(own)


def _memory_order(shape: Lengths, inputs: Sequence[Lengths]) -> list[int]:
    """That of the first of the largest inputs. An axis that it lacks keeps its place."""
    leader = max(inputs, key=lambda strides: math.prod(n for n, stride in zip(shape, strides, strict=True) if stride))
    own = [axis for axis, stride in enumerate(leader) if stride]
    by_stride = iter(sorted(own, key=lambda axis: -leader[axis]))
    return [next(by_stride) if stride else axis for axis, stride in enumerate(leader)]


def dense(shape: Lengths, order: Sequence[int]) -> Layout:
    """With its axes in this order in memory, from the outermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return Layout(shape, tuple(strides))


def _merged(axes: Sequence[Axis]) -> list[Axis]:
    merged: list[Axis] = []
    for axis in axes:
        last = merged[-1] if merged else None
        if last and last.summed == axis.summed and last.strides == tuple(axis.size * step for step in axis.strides):
            merged[-1] = axis._replace(size=last.size * axis.size)
        else:
            merged.append(axis)
    return merged


def walk(graph: Graph, inputs: Sequence[Layout], summed: Sequence[int], order: Sequence[int] = ()) -> Walk:
    """`summed` counts from the end. By default, the order follows the inputs' own."""
    shape = broadcast_shape(inputs)
    rank = len(shape)
    is_summed = [axis - rank in summed for axis in range(rank)]
    strides = [_broadcast_strides(x, rank) for x in inputs]
    order = order or _memory_order(shape, strides)

    rows = dense(tuple(1 if flag else n for flag, n in zip(is_summed, shape, strict=True)), order)
    by_element = graph.by_element()
    outputs = [dense(shape, order) if by_element[n] else rows for n in graph.outputs]
    strides += [_broadcast_strides(x, rank) for x in (*outputs, rows)]

    axes = [Axis(shape[n], is_summed[n], tuple(own[n] for own in strides)) for n in order if shape[n] != 1]
    return Walk(shape, order, _merged(axes) or [Axis(1, False, (0,) * len(strides))], outputs, rows)
