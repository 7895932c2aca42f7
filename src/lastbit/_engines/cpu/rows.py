"""Arrays seen as rows to reduce, and the two passes over them."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np

from ..._arithmetic.formats import FLOAT64, FLOATS, Integer
from ..._arithmetic.summation.compensated_sum import SUMS
from ..._arithmetic.summation.statistics import Statistic, Total
from . import fast_pass, geometry, long_accumulator
from .elements import Source
from .fast_pass import Pass, Workspace
from .geometry import LONG, Axis
from .memory import address
from .threads import split

BATCH = 512  # rows of the exact pass

Layout = tuple[tuple[int, ...], np.dtype]


class Plan:
    """How to walk one or two arrays of a shape. Rows are numbered in an order that follows memory, unless the
    innermost run of them would be under `shortest` long."""

    def __init__(
        self, shape: tuple[int, ...], layouts: Sequence[Layout], axes: tuple[int, ...], shortest: int | None
    ) -> None:
        every = [Axis(*entry) for entry in zip(shape, layouts[0][0], layouts[-1][0], strict=True)]
        self.sources = tuple(Source.of(dtype) for _, dtype in layouts)
        # The order of a row's elements cannot matter, so walk them forwards.
        backwards = [every[i] for i in axes if every[i].x < 0]
        self.shifts = sum((a.size - 1) * a.x for a in backwards), sum((a.size - 1) * a.y for a in backwards)
        reduced = [Axis(a.size, -a.x, -a.y) if a.x < 0 else a for a in (every[i] for i in axes)]
        reduced = geometry.merge_axes([reduced[i] for i in geometry.inner_last(reduced, LONG)])
        kept = [axis for i, axis in enumerate(every) if i - len(shape) not in axes]
        self.order = order = geometry.inner_last(kept, shortest or (0 if reduced[-1].size >= LONG else 8))
        self.shape = tuple(axis.size for axis in kept)
        self._walked = tuple(self.shape[i] for i in order)
        self._restore = None if order == sorted(order) else np.argsort(order)
        kept = geometry.merge_axes([kept[i] for i in order])

        self.rows = math.prod(self.shape)
        self.length = math.prod(axis.size for axis in reduced)
        self._table = geometry.table(kept, reduced)
        self.table = address(self._table)
        sizes = self.sources[0].size, self.sources[-1].size
        inner, outer = reduced[-1], kept[-1]
        if outer.size < 8 or inner.size < LONG:
            self.along = inner.size > outer.size
        else:
            self.along = inner[1:] == sizes or (outer[1:] != sizes and inner.x < abs(outer.x))
        self.adjacent = (inner if self.along else outer)[1:] == sizes
        self._summers: dict[tuple[str, int, bool], Any] = {}
        self.wide = any(source.wide for source in self.sources)
        formats = [source.format for source in self.sources]
        loads_exactly = not any(isinstance(format, Integer) and format.bits == 64 for format in formats)
        # Only float64 can leave the range of the fast pass.
        self.scalable, self.reliable = loads_exactly and FLOAT64 in formats, loads_exactly and FLOAT64 not in formats

    def summer(self, term: str, depth: int, scaled: bool = False) -> Any:
        key = term, depth, scaled
        if key not in self._summers:
            self._summers[key] = fast_pass.summer(Pass(term, self.sources, depth, self.along, self.adjacent, scaled))
        return self._summers[key]

    def arrange(self, results: np.ndarray) -> np.ndarray:
        """Results in the order of the rows, as a C-ordered array of the kept axes."""
        results = results.reshape(self._walked)
        return results if self._restore is None else np.ascontiguousarray(results.transpose(self._restore))


_plan = lru_cache(maxsize=512)(Plan)


class Rows:
    """One array, or two of one shape, to be reduced over axes that count from the end."""

    def __init__(self, arrays: Sequence[np.ndarray], axes: tuple[int, ...], shortest: int | None = None) -> None:
        self._arrays = arrays  # kernels hold only their addresses
        x, y = arrays[0], arrays[-1]
        if x.shape != y.shape:
            raise ValueError(
                f"arrays of shapes {x.shape} and {y.shape} cannot be reduced together; broadcast them first"
            )
        layouts = ((x.strides, x.dtype),) if len(arrays) == 1 else ((x.strides, x.dtype), (y.strides, y.dtype))
        self.plan = plan = _plan(x.shape, layouts, axes, shortest)
        first = address(x) + plan.shifts[0]
        self.where = first, first if y is x else address(y) + plan.shifts[1], plan.table

    def fast(
        self, term: str, depth: int, first_row: int, rows: int, work: Workspace, threads: int = 1, shifts: int = 0
    ) -> None:
        """Leave in `work` a ball around each sum of a tile of rows, scaled if `shifts` is the address of some."""
        run = self.plan.summer(term, depth, shifts != 0)
        if threads == 1:
            run(*self.where, work.address, shifts, first_row, rows, 0, self.plan.length)
            return

        def piece(start: int, stop: int) -> Workspace:
            own = Workspace.take() if start else work
            run(*self.where, own.address, shifts, first_row, rows, start, stop)
            return own

        for other in split(piece, self.plan.length, threads)[1:]:
            with other:
                fast_pass.merger(SUMS[term])(work.address, other.address, rows)

    def extremes(self, first_row: int, rows: int, threads: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """For each array and each row of a tile: the largest finite size, and the smallest that is not zero."""
        run = self.plan.summer("extremes", 0)

        def piece(start: int, stop: int) -> np.ndarray:
            with Workspace.take() as work:
                run(*self.where, work.address, 0, first_row, rows, start, stop)
                return work.planes[: 2 * len(self.plan.sources), :rows].copy()

        found = split(piece, self.plan.length, threads)
        return reduce(np.maximum, (x[::2] for x in found)), reduce(np.minimum, (x[1::2] for x in found))

    def _accumulate(self, term: str, rows: np.ndarray, cells: np.ndarray, start: int, stop: int, carried: bool) -> None:
        rows, bins = np.ascontiguousarray(rows, np.int64), np.zeros(min(stop - start, long_accumulator.BINS), np.int64)
        run = long_accumulator.summer(term, self.plan.sources)
        run(*self.where, address(rows), len(rows), start, stop, address(cells), address(bins), carried)

    def exact(self, term: str, rows: np.ndarray, threads: int = 1, length: int | None = None) -> list[Total]:
        """The exact sum of each listed row, or of its first `length` elements. At most BATCH are listed."""

        def piece(start: int, stop: int) -> list[Total]:
            cells = long_accumulator.new_cells(len(rows))
            self._accumulate(term, rows, cells, start, stop, True)
            return long_accumulator.to_totals(cells, len(rows))

        first, *others = split(piece, length or self.plan.length, threads)
        return [reduce(Total.merge, parts) for parts in zip(first, *others, strict=True)] if others else first

    def exact_results(
        self, statistic: Statistic, rows: np.ndarray, counts: np.ndarray, dtype: np.dtype, threads: int = 1
    ) -> np.ndarray:
        """The statistic, which is of one sum, of each listed row. `counts` are what a mean divides by."""
        finish = long_accumulator.finisher(statistic, FLOATS[dtype.name])
        out, counts = np.empty(len(rows), dtype), np.ascontiguousarray(counts, np.int64)
        cells = long_accumulator.new_cells(min(len(rows), BATCH))

        def piece(batch: np.ndarray, start: int, stop: int) -> np.ndarray:
            own = long_accumulator.new_cells(min(len(rows), BATCH)) if start else cells
            self._accumulate(statistic.term, batch, own, start, stop, False)
            return own

        for first in range(0, len(rows), BATCH):
            batch = rows[first : first + BATCH]
            reduce(long_accumulator.merge_cells, split(partial(piece, batch), self.plan.length, threads))
            finish(address(cells), len(batch), address(counts) + 8 * first, address(out) + first * out.itemsize)
        return out
