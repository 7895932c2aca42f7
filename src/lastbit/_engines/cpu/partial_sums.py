"""Sums of part of each row, which merge with those of the other parts and are rounded only at the end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..._arithmetic.formats import FLOATS
from ..._arithmetic.summation import error_bounds
from ..._arithmetic.summation.compensated_sum import exact_depth, first_depth
from ..._arithmetic.summation.error_bounds import Ball
from ..._arithmetic.summation.statistics import (
    INFINITY,
    NAN,
    NEGATIVE_INFINITY,
    NOT_NEGATIVE_ZERO,
    UNIT,
    Statistic,
    Total,
    finish,
    to_units,
)
from . import fast_pass, long_accumulator
from .fast_pass import TILE, Workspace
from .float32_block_sum import LANES, LONGEST, stretch_sums
from .float_mode import ieee_mode
from .memory import address, new_array
from .reduce import Counts, worth_going_deeper
from .rows import BATCH, Rows
from .threads import thread_count
from .tile import Tile

_NUMPY: Any = np  # as the operations that balls need
_NOTHING = np.array([[-0.0], [0.0], [0.0]])


class Sums(NamedTuple):
    """Each row's sum is its ball plus its spilled total. Few rows spill, so few cost a Python object.

    In exact sums each radius is zero, and `high` may be a true infinity or NaN. Rough sums are quicker to
    find, but may not settle the result.
    """

    planes: np.ndarray  # the balls: high, low and radius, each with the rows in C order
    spilled: dict[int, Total]
    exact: bool

    def totals(self, rows: np.ndarray) -> list[Total]:
        """The listed rows of exact sums."""
        return [
            total.merge(self.spilled[row]) if row in self.spilled else total
            for row, total in zip(rows.tolist(), map(centre, *self.planes[:2, rows].tolist()), strict=True)
        ]

    def whole_numbers(self) -> np.ndarray:
        """Each row of exact sums of integers."""
        parts = self.planes[:2]
        if not self.spilled and (np.abs(parts) < 2.0**62).all():
            return np.asarray(parts.astype(np.int64).sum(0))
        return np.array([total.units >> UNIT for total in self.totals(np.arange(parts.shape[1]))], object)

    def merge(self, other: "Sums") -> "Sums":
        with np.errstate(all="ignore"):
            planes = np.stack(error_bounds.merge(_NUMPY, Ball(*self.planes), Ball(*other.planes)))
            special = ~(np.isfinite(self.planes[0]) & np.isfinite(other.planes[0]))
        if not self.exact:
            return Sums(planes, {}, False)
        planes[1:, special] = 0
        spilled = self.spilled | other.spilled
        for row in self.spilled.keys() & other.spilled.keys():
            spilled[row] = self.spilled[row].merge(other.spilled[row])
        lost = _inexact(planes)
        for row, a, b in zip(lost.tolist(), self.totals(lost), other.totals(lost), strict=True):
            spilled[row] = a.merge(b)
        planes[:, lost] = _NOTHING
        return Sums(planes, spilled, True)


@dataclass(frozen=True)
class PartialRows:
    """A reduction of some pieces of each row, not yet rounded."""

    shape: tuple[int, ...]  # of the kept axes
    lengths: int | np.ndarray  # how many elements each row has had
    sums: tuple[Sums, ...]  # of the statistic's `exact_terms`

    def __sizeof__(self) -> int:
        """About right, so that a scheduler can budget memory."""
        return sum(one.planes.nbytes + 500 * len(one.spilled) for one in self.sums)

    def merge(self, other: "PartialRows") -> "PartialRows":
        with ieee_mode():
            sums = tuple(a.merge(b) for a, b in zip(self.sums, other.sums, strict=True))
        return PartialRows(self.shape, self.lengths + other.lengths, sums)

    def round(self, statistic: Statistic, dtype: np.dtype, correction: float) -> np.ndarray | None:
        """Each row's statistic; or None if rough sums leave a doubt."""
        sums, lengths = self.sums, self.lengths
        size, counts = sums[0].planes.shape[1], Counts(statistic, lengths, correction)
        out, doubt = new_array((size,), dtype), np.zeros(size, bool)
        certify = fast_pass.certifier(statistic, FLOATS[dtype.name], False, counts.ragged)
        with Workspace.take() as work:
            for first in range(0, 0 if counts.all_empty else size, TILE):
                count = min(TILE, size - first)
                for which, one in enumerate(sums):
                    work.planes[3 * which : 3 * which + 3, :count] = one.planes[:, first : first + count]
                certify(
                    work.address, count, address(out) + first * dtype.itemsize, *counts.words(first), 0, sums[0].exact
                )
                doubt[first : first + count] = work.uncertain[:count]
        for one in sums:
            doubt[list(one.spilled)] = True
        doubtful = np.flatnonzero(doubt)
        if doubtful.size and not sums[0].exact:
            return None
        for start in range(0, len(doubtful), BATCH):
            batch = doubtful[start : start + BATCH]
            rows = zip(counts.of(batch).tolist(), *(one.totals(batch) for one in sums), strict=True)
            out[batch] = long_accumulator.round_exact(
                [finish(statistic, totals, n, correction) for n, *totals in rows], dtype
            )
        counts.finish_empty(statistic, out)
        return out


def centre(high: float, low: float) -> Total:
    """The centre of a ball that did not overflow."""
    if not math.isfinite(high):
        return Total(0, INFINITY if high > 0 else NEGATIVE_INFINITY if high < 0 else NAN)
    negative_zero = high == 0 and math.copysign(1, high) < 0
    return Total(to_units(high) + to_units(low), 0 if negative_zero else NOT_NEGATIVE_ZERO)


def _inexact(planes: np.ndarray) -> np.ndarray:
    """The rows whose balls are not exact. Overflow, like any special value, leaves a NaN in `low`."""
    return np.flatnonzero((planes[2] != 0) | ~np.isfinite(planes[1]))


def partial_sums(term: str, arrays: Sequence[np.ndarray], axes: tuple[int, ...], rough_for: str | None = None) -> Sums:
    """The sum of each row's terms: exact, or just good enough for most results of the float dtype `rough_for`."""
    rows = Rows(arrays, axes)
    plan = rows.plan
    if rough_for is not None:
        return Sums(_balls(term, rows, first_depth(plan.wide, FLOATS[rough_for])), {}, False)
    if plan.rows == 1 and plan.length >= 64 * LONGEST and not plan.wide:
        return _long_row(term, arrays)
    return _exact(term, rows)


def _balls(term: str, rows: Rows, depth: int) -> np.ndarray:
    plan = rows.plan
    planes = np.repeat(_NOTHING, plan.rows, axis=1)
    with Workspace.take() as work:
        for first in range(0, plan.rows if plan.length else 0, TILE):
            count = min(TILE, plan.rows - first)
            tile = Tile(rows, term, first, count, work, thread_count(count * plan.length))
            tile.add_up(depth)
            if (special := ~np.isfinite(work.planes[0, :count])).any():
                tile.examine(special)
                work.planes[1:3, :count][:, special] = 0 if tile.reliable and tile.scales is None else np.nan
            planes[:, first : first + count] = work.planes[:3, :count]
    return planes if len(plan.shape) < 2 else np.stack([plan.arrange(plane).reshape(-1) for plane in planes])


def _exact(term: str, rows: Rows) -> Sums:
    plan = rows.plan
    for depth in range(exact_depth(plan.wide, term), 3):
        planes = _balls(term, rows, depth)
        lost = _inexact(planes)
        if not worth_going_deeper(len(lost), plan.rows, plan.length):
            break
    planes[:, lost] = _NOTHING
    walked = plan.arrange(np.arange(plan.rows)).reshape(-1)
    spilled: dict[int, Total] = {}
    for start in range(0, len(lost), BATCH):
        batch = lost[start : start + BATCH]
        totals = rows.exact(term, walked[batch], thread_count(len(batch) * plan.length))
        spilled.update(zip(batch.tolist(), totals, strict=True))
    return Sums(planes, spilled, True)


def _long_row(term: str, arrays: Sequence[np.ndarray]) -> Sums:
    """Somewhere in a long row is a term too small for the fast pass. So sum it in stretches, and redo only a few."""
    order = np.argsort([-abs(stride) for stride in arrays[0].strides])
    arrays = [x.transpose(order) for x in arrays]
    if arrays[0].shape[-1] < LONGEST // 4:
        arrays = [x.ravel() for x in arrays]
    *outer, inner = arrays[0].shape
    count = -(-inner // LONGEST)
    end = inner - inner % (count * LANES)
    stretches = [x[..., :end].reshape(*outer, count, -1) for x in arrays]
    plain = term == "sum" and stretches[0].dtype == np.float32 and stretches[0].strides[-1] == 4
    if not plain or 8 * len(_inexact(planes := stretch_sums(stretches[0]))) > planes.shape[1]:
        planes = _balls(term, Rows(stretches, (-1,)), exact_depth(False, term))
    lost = _inexact(planes)
    planes[:, lost] = _NOTHING
    planes[1, planes[1] == 0] = -0.0  # which leaves the sign of a zero alone
    again = np.unravel_index(lost, (*outer, count))
    rest = [np.append(cut[again], x[..., end:]) for cut, x in zip(stretches, arrays, strict=True)]
    return _exact("sum", Rows([planes[:2]], (-2, -1))).merge(_exact(term, Rows(rest, (-1,))))


def total_rows(term: str, arrays: Sequence[np.ndarray], axes: tuple[int, ...]) -> list[Total]:
    """The exact sum of each row's terms, with the rows in C order."""
    sums = partial_sums(term, arrays, axes)
    return sums.totals(np.arange(sums.planes.shape[1]))
