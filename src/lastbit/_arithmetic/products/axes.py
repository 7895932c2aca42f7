"""Sorts the axes of a product, which are labelled as in `einsum`, into a batch of matrix products."""

from collections.abc import Sequence
from typing import NamedTuple


class Labels(NamedTuple):
    """A letter for each axis of the two operands and of the result. Each letter is in at least two of them."""

    x: str
    y: str
    out: str

    @property
    def summed(self) -> str:
        return "".join(label for label in self.x if label not in self.out)


class Axis(NamedTuple):
    """A length, and its stride in each array. The stride is zero in an array that lacks the axis."""

    size: int
    x: int
    y: int
    out: int

    def swap(self) -> "Axis":
        return Axis(self.size, self.y, self.x, self.out)


SINGLE = Axis(1, 0, 0, 0)
# Adjacent elements are worth more than a longer run, if there are this many.
_LONG = 64


def merge(axes: Sequence[Axis]) -> list[Axis]:
    """The same elements in the same order, on as few axes as possible."""
    merged: list[Axis] = []
    for axis in axes:
        if merged and merged[-1][1:] == tuple(axis.size * stride for stride in axis[1:]):
            merged[-1] = axis._replace(size=merged[-1].size * axis.size)
        elif axis.size != 1:
            merged.append(axis)
    return merged


class Matrices(NamedTuple):
    """The product of `x`, of shape (*batch, rows, summed), and `y`, of shape (*batch, summed, columns)."""

    batch: tuple[Axis, ...]  # the longest is last
    rows: Axis
    columns: Axis
    summed: Axis

    def swap(self) -> "Matrices":
        """The same results, with the operands exchanged."""
        return Matrices(tuple(map(Axis.swap, self.batch)), self.columns.swap(), self.rows.swap(), self.summed.swap())


def kept_and_summed(
    labels: Labels, shapes: Sequence[Sequence[int]], strides: Sequence[Sequence[int]], out_stride: int
) -> tuple[list[Axis], list[Axis]]:
    """The merged axes of a result in C order, whose last stride is given; and at least one that is summed, of which
    the last is the best to walk along."""
    sizes = dict(zip(labels.x + labels.y, (*shapes[0], *shapes[1]), strict=True))
    x, y = (dict(zip(own, steps, strict=True)) for own, steps in zip(labels[:2], strides, strict=True))
    kept: list[Axis] = []
    for label in reversed(labels.out):
        kept.insert(0, Axis(sizes[label], x.get(label, 0), y.get(label, 0), out_stride))
        out_stride *= sizes[label]
    summed = [Axis(sizes[label], x[label], y[label], 0) for label in labels.summed]
    summed = merge(sorted(summed, key=lambda axis: -abs(axis.x))) or [SINGLE]
    return merge(kept), summed if summed[-1].size >= _LONG else sorted(summed)


def as_matrices(kept: Sequence[Axis], summed: Axis) -> Matrices:
    """Any axis along which `y` stays the same can serve as the rows, so a shared weight is read once for a batch.
    The result's last axis is the rows or the columns, if it can be."""
    batch = sorted(kept, key=lambda axis: (axis is kept[-1], axis.size))

    def take(constant: str) -> Axis:
        found = [index for index, axis in enumerate(batch) if getattr(axis, constant) == 0]
        return batch.pop(found[-1]) if found else SINGLE

    columns, rows = take("x"), take("y")
    return Matrices(tuple(sorted(batch)) or (SINGLE,), rows, columns, summed)
