"""Arrays seen as rows to reduce, and the two passes over them."""

import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from ..._arithmetic.cascade import SUMS
from ..._arithmetic.statistics import Total
from . import exact_pass, fast_pass, geometry
from .elements import Source
from .fast_pass import Pass, Workspace
from .geometry import LONG, Axis
from .memory import address
from .threads import split

Layout = tuple[tuple[int, ...], np.dtype]


class Plan:
    """How to walk one or two arrays of a shape. Rows are numbered in an order that follows memory."""

    def __init__(self, shape: tuple[int, ...], layouts: Sequence[Layout], axes: tuple[int, ...]) -> None:
        every = [Axis(*entry) for entry in zip(shape, layouts[0][0], layouts[-1][0], strict=True)]
        self.sources = tuple(Source.of(dtype) for _, dtype in layouts)
        # The order of a row's elements cannot matter, so walk them forwards.
        backwards = [every[i] for i in axes if every[i].x < 0]
        self.shifts = sum((a.size - 1) * a.x for a in backwards), sum((a.size - 1) * a.y for a in backwards)
        reduced = [Axis(a.size, -a.x, -a.y) if a.x < 0 else a for a in (every[i] for i in axes)]
        reduced = geometry.merged([reduced[i] for i in geometry.inner_last(reduced, LONG)])
        kept = [axis for i, axis in enumerate(every) if i - len(shape) not in axes]
        order = geometry.inner_last(kept, 0 if reduced[-1].size >= LONG else 8)
        self.shape = tuple(axis.size for axis in kept)
        self._walked = tuple(self.shape[i] for i in order)
        self._restore = None if order == sorted(order) else np.argsort(order)
        kept = geometry.merged([kept[i] for i in order])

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
        self._summers: dict[tuple[str, int], Any] = {}

    def summer(self, term: str, depth: int) -> Any:
        if (term, depth) not in self._summers:
            self._summers[term, depth] = fast_pass.summer(Pass(term, self.sources, depth, self.along, self.adjacent))
        return self._summers[term, depth]

    def arrange(self, results: np.ndarray) -> np.ndarray:
        """Results in the order of the rows, as a C-ordered array of the kept axes."""
        results = results.reshape(self._walked)
        return results if self._restore is None else np.ascontiguousarray(results.transpose(self._restore))


_plan = lru_cache(maxsize=512)(Plan)


class Rows:
    """One array, or two of one shape, to be reduced over axes that count from the end."""

    def __init__(self, arrays: Sequence[np.ndarray], axes: tuple[int, ...]) -> None:
        self._arrays = arrays  # kernels hold only their addresses
        x, y = arrays[0], arrays[-1]
        layouts = ((x.strides, x.dtype),) if len(arrays) == 1 else ((x.strides, x.dtype), (y.strides, y.dtype))
        self.plan = plan = _plan(x.shape, layouts, axes)
        first = address(x) + plan.shifts[0]
        self._where = first, first if y is x else address(y) + plan.shifts[1], plan.table

    def fast(self, term: str, depth: int, first_row: int, rows: int, work: Workspace, threads: int = 1) -> None:
        """Leave in `work` a ball around each sum of a tile of rows."""
        run = self.plan.summer(term, depth)
        if threads == 1:
            run(*self._where, work.address, first_row, rows, 0, self.plan.length)
            return

        def piece(start: int, stop: int) -> Workspace:
            own = Workspace.take() if start else work
            run(*self._where, own.address, first_row, rows, start, stop)
            return own

        for other in split(piece, self.plan.length, threads)[1:]:
            with other:
                fast_pass.merger(SUMS[term])(work.address, other.address, rows)

    def exact(self, term: str, rows: np.ndarray, threads: int = 1) -> list[Total]:
        """The exact sum of each listed row."""
        run = exact_pass.summer(term, self.plan.sources)
        rows = np.ascontiguousarray(rows, np.int64)

        def piece(start: int, stop: int) -> list[Total]:
            cells, bins = np.zeros((len(rows), exact_pass.CELLS), np.int64), np.zeros(exact_pass.BINS, np.int64)
            run(*self._where, address(rows), len(rows), start, stop, address(cells), address(bins))
            return exact_pass.to_totals(cells)

        first, *others = split(piece, self.plan.length, threads)
        return [reduce(Total.merge, parts) for parts in zip(first, *others, strict=True)] if others else first
