"""Correctly rounded reductions: certify a fast pass, try a deeper one, and only then sum exactly."""

import math
import struct
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ..._arithmetic.formats import FLOATS
from ..._arithmetic.summation.compensated_sum import SHORT, first_depth
from ..._arithmetic.summation.statistics import STATISTICS, UNIT, Statistic, Total, finish
from . import fast_pass, long_accumulator
from .fast_pass import PLANE, TILE, Workspace
from .memory import address, new_array
from .rows import BATCH, Plan, Rows
from .threads import split, thread_count
from .tile import WORTH_SAMPLING, Tile

# In the time of one element of a fast pass: the cost of the fallback for each element, and for each row, in compiled
# code and with Python's integers.
_EXACT_ELEMENT, _EXACT_ROW, _PYTHON_ROW = 4, 200, 8000


def worth_going_deeper(doubtful: int, rows: int, length: int, compiled: bool = False) -> bool:
    """Whether another fast pass over all the rows costs less than the exact one over those in doubt."""
    return doubtful * (length * _EXACT_ELEMENT + (_EXACT_ROW if compiled else _PYTHON_ROW)) > rows * length


@lru_cache(maxsize=512)
def _first_steps(name: str, dtype: np.dtype, plan: Plan, ragged: bool) -> tuple:
    statistic, target = STATISTICS[name], FLOATS[dtype.name]
    return statistic, fast_pass.certifier(statistic, target, False, ragged), first_depth(plan.wide, target)


def _looks_whole(x: np.ndarray) -> bool:
    """Whether a large array seems to hold whole numbers, whose sums often tie or cancel. It only picks a pass."""
    if x.size < 1 << 18:
        return False
    sample = x.flat[np.arange(16) * (x.size // 16)].tolist()
    return any(sample) and all(value % 1 == 0 for value in sample)


class Counts:
    """How many elements each row stands for, as the certifier reads it. Rows too short to have a result count as
    just long enough, and `finish_empty` then overwrites them."""

    __slots__ = ("_correction", "_counts", "_least", "_planes", "ragged")

    def __init__(self, statistic: Statistic, counts: int | np.ndarray, correction: float) -> None:
        self._counts, self._correction, self.ragged = counts, correction, not isinstance(counts, int)
        self._least = min(max(math.floor(correction) + 1, 1), 1 << 62) if statistic.term == "moments" else 1
        if self.ragged:
            self._planes = np.ones((2, np.size(counts) + PLANE - TILE))
            count = self._planes[0, : np.size(counts)] = np.maximum(counts, float(self._least))
            freedom = count - correction
            exact = (count - freedom == correction) & (freedom + correction == count)
            self._planes[1, : len(count)] = np.where(
                exact & (freedom > 2.0**-100) & (freedom < 2.0**100), freedom, np.nan
            )

    @property
    def all_empty(self) -> bool:
        return bool(np.all(self._counts < self._least)) if self.ragged else bool(self._counts < self._least)

    def words(self, first: int) -> tuple[int, ...]:
        """The certifier's `count` and `freedom`, for a tile that starts at this row."""
        if isinstance(self._counts, int):
            return _count_and_freedom(self._counts, self._correction)
        return address(self._planes[0, first:]), address(self._planes[1, first:])

    def of(self, rows: np.ndarray) -> np.ndarray:
        return np.maximum(np.take(self._counts, rows) if self.ragged else np.full(len(rows), self._counts), self._least)

    def finish_empty(self, statistic: Statistic, out: np.ndarray) -> None:
        if np.any(empty := self._counts < self._least):
            out[empty] = long_accumulator.round_exact([finish(statistic, [Total()] * 2, 0)], out.dtype)[0]


@lru_cache(maxsize=512)
def _count_and_freedom(count: int, correction: float) -> tuple[int, ...]:
    """The bits of the count, and of `count - correction` or of NaN if the fast pass cannot divide by that."""
    freedom = count - float(correction)
    usable = 2.0**-100 < freedom < 2.0**100 and math.fsum((count, -correction, -freedom)) == 0
    return struct.unpack("2q", struct.pack("2d", count, freedom if usable else math.nan))


def reduce_rows(
    name: str,
    arrays: Sequence[np.ndarray],
    axes: tuple[int, ...],
    dtype: np.dtype,
    correction: float = 0,
    lengths: np.ndarray | None = None,
) -> np.ndarray:
    """A statistic of each row, rounded once to a float dtype.

    If `lengths` is given, a row has only that many elements that count. The others are −0, or for a variance, copies
    of the row's first element, which then is one that counts.
    """
    rows = Rows(arrays, axes)
    plan = rows.plan
    out = new_array((plan.rows,), dtype)
    if lengths is None and (steps := _steps_if_small(name, dtype, plan, correction)):
        add_up, certify, words = steps
        with Workspace.take() as work:
            add_up(*rows.where, work.address, 0, 0, plan.rows, 0, plan.length)
            if not certify(work.address, plan.rows, address(out), *words):
                return plan.arrange(out)
    _fill(out, name, arrays[0], rows, correction, lengths)
    return plan.arrange(out)


@lru_cache(maxsize=512)
def _steps_if_small(name: str, dtype: np.dtype, plan: Plan, correction: float) -> tuple | None:
    """The first pass of `_fill`, ready to run, for an input so small that preparing would take most of the time."""
    if not 0 < plan.rows * plan.length < min(WORTH_SAMPLING, TILE) or plan.length <= correction:
        return None
    statistic, certify, depth = _first_steps(name, dtype, plan, False)
    words = *_count_and_freedom(plan.length, correction), 0, plan.reliable
    return plan.summer(statistic.term, depth + (plan.length <= SHORT)), certify, words


def _fill(out: np.ndarray, name: str, x: np.ndarray, rows: Rows, correction: float, lengths: np.ndarray | None) -> None:
    plan, dtype = rows.plan, out.dtype
    length = plan.length
    statistic, certify, depth = _first_steps(name, dtype, plan, lengths is not None)
    counts = Counts(statistic, length if lengths is None else lengths.transpose(plan.order).ravel(), correction)
    ties = length <= SHORT or (depth == 0 and statistic.term in ("sum", "product") and _looks_whole(x))
    depths = (depth + 1,) if ties else (depth, depth + 1)
    start_of_out = address(out)

    def in_doubt(tile: Tile) -> bool:
        place = tile.work.address, tile.count, start_of_out + tile.first * dtype.itemsize, *counts.words(tile.first)
        if tile.scales is None:
            return certify(*place, 0, tile.reliable)
        exponents = tile.scales.exponents(2 if name == "var" else 1)
        return bool(
            fast_pass.certifier(statistic, FLOATS[dtype.name], True, counts.ragged)(*place, address(exponents), 1)
        )

    def one_tile(first: int, count: int, threads: int) -> None:
        with Workspace.take() as work:
            tile = Tile(rows, statistic.term, first, count, work, threads)
            tile.scale_if_extreme()
            for depth in depths:
                tile.add_up(depth)
                if not in_doubt(tile):
                    return
                if tile.examine(work.uncertain[:count]):
                    if tile.scales is not None:
                        tile.add_up(depth)
                    if not in_doubt(tile):
                        return
                doubtful = np.flatnonzero(work.uncertain[:count])
                hopeful = int(np.isfinite(work.planes[0, doubtful]).sum())
                if not worth_going_deeper(hopeful, count, length, statistic.term != "moments"):
                    break
        doubtful += first
        if statistic.term != "moments":
            out[doubtful] = rows.exact_results(statistic, doubtful, counts.of(doubtful), dtype, threads)
            return
        for start in range(0, len(doubtful), BATCH):
            batch = doubtful[start : start + BATCH]
            out[batch] = _exact_spreads(statistic, rows, batch, counts.of(batch), correction, dtype, threads)

    threads = thread_count(plan.rows * length)
    if counts.all_empty:
        counts.finish_empty(statistic, out)
    elif threads == 1 and 0 < plan.rows <= TILE:
        one_tile(0, plan.rows, 1)
    else:
        by_rows = plan.rows >= threads * (4 if plan.along and plan.adjacent else 1024)

        def tiles(start: int, stop: int) -> None:
            for first in range(start, stop, TILE):
                one_tile(first, min(TILE, stop - first), 1 if by_rows else threads)

        split(tiles, plan.rows, threads if by_rows else 1)
    if counts.ragged:
        counts.finish_empty(statistic, out)


def _exact_spreads(
    statistic: Statistic,
    rows: Rows,
    batch: np.ndarray,
    counts: np.ndarray,
    correction: float,
    dtype: np.dtype,
    threads: int,
) -> np.ndarray:
    """Variances or their roots, in Python's integers, after taking out any padding."""
    results = []
    sums, squares = (rows.exact(term, batch, threads) for term in statistic.exact_terms)
    paddings = rows.exact("sum", batch, length=1)
    for total, square, padding, count in zip(sums, squares, paddings, counts.tolist(), strict=True):
        excess = (rows.plan.length - count) * padding.units
        total = total._replace(units=total.units - excess)
        square = square._replace(units=square.units - (excess * padding.units >> UNIT))
        results.append(finish(statistic, [total, square], count, correction))
    return long_accumulator.round_exact(results, dtype)
