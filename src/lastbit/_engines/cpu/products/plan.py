"""Cuts a product into blocks that fit a workspace."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from ...._arithmetic.formats import FLOAT64, FLOATS
from ...._arithmetic.products.axes import SINGLE, Axis, Matrices, as_matrices
from .. import geometry
from ..elements import Source
from .packing import layout_of
from .vectors import LANES

FEW_ROWS = 4


class Size(NamedTuple):
    """Of a block."""

    items: int
    rows: int
    columns: int


class Block(NamedTuple):
    """Some consecutive items, rows and columns, and the addresses of their first elements."""

    x: int
    y: int
    out: int
    items: int
    rows: int
    columns: int

    @property
    def size(self) -> Size:
        return Size(self.items, self.rows, self.columns)


class Piece(NamedTuple):
    """Some consecutive steps along the summed axis, and the offsets of the first in each operand."""

    x: int
    y: int
    length: int


def _offsets(axes: Sequence[Axis]) -> Iterator[list[int]]:
    """For each index along some axes, its offsets in the operands and the result."""
    for index in product(*(range(axis.size) for axis in axes)):
        yield [sum(i * axis[n] for i, axis in zip(index, axes, strict=True)) for n in (1, 2, 3)]


def even_part(total: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal parts that are at most `most` long, rounded up to a multiple."""
    parts = -(-total // most)
    return min(-(-total // (parts * multiple)) * multiple, total)


class Plan:
    """How to multiply two operands of some layouts.

    Attributes:
        swapped: Whether the operands change places. All else describes them after that.
        wide: Whether plain float64 sums are too coarse for it.
        streams: Whether it has so few rows that the columns are best read where they lie.
        summed: The summed axis that kernels walk along. A gradient may have more, which are `outer_summed`.
        length: The number of products in each result.
        table: The result's axes and the summed ones, as the reductions' kernels read them.
    """

    def __init__(self, kept: list[Axis], summed: list[Axis], sources: tuple[Source, Source], dtype: np.dtype) -> None:
        self.dtype, self.target = dtype, FLOATS[dtype.name]
        self.wide = self.target == FLOAT64 or any(source.wide for source in sources)
        matrices = as_matrices(kept, summed[-1])
        streamed = [self._can_stream(matrices, sources[1]), self._can_stream(matrices.swap(), sources[0])]
        self.streams = any(streamed)
        self.swapped = not streamed[0] if self.streams else matrices.rows.out == dtype.itemsize
        if self.swapped:
            matrices, sources = matrices.swap(), (sources[1], sources[0])
            kept, summed = ([axis.swap() for axis in own] for own in (kept, summed))
        (*self.outer, self.items), self.rows, self.columns, self.summed = matrices
        self.sources, self.outer_summed, self.length = sources, summed[:-1], math.prod(axis.size for axis in summed)
        self.layouts = (
            layout_of(sources[0], self.rows.x, self.summed.x),
            layout_of(sources[1], self.columns.y, self.summed.y),
        )
        self.size = Size(self.items.size, self.rows.size, self.columns.size)
        self.strides = self.items.out, self.rows.out, self.columns.out
        self.table = geometry.table(*([geometry.Axis(*axis[:3]) for axis in own] for own in (kept or [SINGLE], summed)))
        # Tiles write adjacent results, and waste most of their work on a deep pass over one or two lines.
        thin = min(self.rows.size, self.columns.size) <= 2 * self.wide or self.rows.size == self.columns.size == 1
        self.suits_kernels = not thin and (self.streams or self.columns.out == dtype.itemsize)
        # In the time that a reduction takes over one element.
        lines = self.rows.size + self.columns.size
        results = self.rows.size * self.columns.size
        step = (lines + results) // 8 if self.streams else lines + results * (1 + 4 * self.wide) // 12
        self.work = math.prod(axis.size for axis in matrices.batch) * (self.length * step + results)

    def _can_stream(self, matrices: Matrices, source: Source) -> bool:
        _, rows, columns, summed = matrices
        few = rows.size <= min(FEW_ROWS, columns.size) and columns.size * summed.size >= 256
        return few and not self.wide and layout_of(source, columns.y, summed.y) != "strided"

    def for_threads(self, largest: Size, threads: int) -> Size:
        """Cut the blocks further, until the threads can have about equal shares."""
        shape = list(largest)
        outer = math.prod(axis.size for axis in self.outer)
        while True:
            parts = [-(-total // size) for total, size in zip(self.size, shape, strict=True)]
            count = outer * math.prod(parts)
            axis = 0 if shape[0] > 1 else 1 if shape[1] > shape[2] else 2
            multiple = 1 if axis == 0 else LANES
            if -count % threads <= count // 8 or shape[axis] <= multiple:
                return Size(*shape)
            shape[axis] = even_part(self.size[axis], (shape[axis] - 1) // multiple * multiple, multiple)

    def piece_count(self, steps: int) -> int:
        return self.length // self.summed.size * -(-self.summed.size // steps)

    def pieces(self, steps: int) -> Iterator[Piece]:
        """All the products of a result, at most `steps` at a time."""
        size, x_stride, y_stride, _ = self.summed
        for x, y, _ in _offsets(self.outer_summed):
            for start in range(0, size, steps):
                yield Piece(x + start * x_stride, y + start * y_stride, min(steps, size - start))

    def blocks(self, x: int, y: int, out: int, largest: Size) -> Iterator[Block]:
        """The whole product."""
        for x_at, y_at, out_at in _offsets(self.outer):
            yield from self.cut(Block(x + x_at, y + y_at, out + out_at, *self.size), largest)

    def cut(self, block: Block, largest: Size) -> Iterator[Block]:
        for item in range(0, block.items, largest.items):
            for row in range(0, block.rows, largest.rows):
                for column in range(0, block.columns, largest.columns):
                    yield self.part(block, item, row, column, largest)

    def part(self, block: Block, item: int, row: int, column: int, largest: Size) -> Block:
        """The largest part of a block that starts at this item, row and column."""
        items, rows, columns = self.items, self.rows, self.columns
        return Block(
            block.x + item * items.x + row * rows.x,
            block.y + item * items.y + column * columns.y,
            block.out + item * items.out + row * rows.out + column * columns.out,
            min(largest.items, block.items - item),
            min(largest.rows, block.rows - row),
            min(largest.columns, block.columns - column),
        )
