"""Sums of part of each row, which merge with those of the other parts and are rounded only at the end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ..._arithmetic.formats import FLOATS
from ..._arithmetic.summation import error_bounds
from ..._arithmetic.summation.compensated_sum import exact_depth, first_depth
from ..._arithmetic.summation.error_bounds import Ball
from ..._arithmetic.summation.statistics import Statistic, Total, finish
from . import fast_pass, long_accumulator
from .exact_sums import ExactSums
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


class RoughSums(NamedTuple):
    """A ball around each row's sum. These are quicker to find than `ExactSums`, but may not settle the result."""

    planes: np.ndarray  # high, low and radius

    @property
    def size(self) -> int:
        return self.planes.shape[1]

    @property
    def nbytes(self) -> int:
        return self.planes.nbytes

    def merge(self, other: "RoughSums") -> "RoughSums":
        with ieee_mode(), np.errstate(all="ignore"):
            return RoughSums(np.stack(error_bounds.merge(_NUMPY, Ball(*self.planes), Ball(*other.planes))))


Sums = TypeVar("Sums", ExactSums, RoughSums)


@dataclass(frozen=True)
class PartialRows(Generic[Sums]):
    """A reduction of some pieces of each row, not yet rounded. The rows are in C order."""

    shape: tuple[int, ...]  # of the kept axes
    lengths: int | np.ndarray  # how many elements each row has had
    sums: tuple[Sums, ...]  # of the statistic's `exact_terms`

    def __sizeof__(self) -> int:
        return sum(one.nbytes for one in self.sums)

    def merge(self, other: "PartialRows[Sums]") -> "PartialRows[Sums]":
        sums = tuple(a.merge(b) for a, b in zip(self.sums, other.sums, strict=True))
        return PartialRows(self.shape, self.lengths + other.lengths, sums)

    def round(self, statistic: Statistic, dtype: np.dtype, correction: float) -> np.ndarray | None:
        """Each row's statistic; or None if rough sums leave a doubt."""
        counts = Counts(statistic, self.lengths, correction)
        sums: Sequence[ExactSums | RoughSums] = self.sums
        exact = [one for one in sums if isinstance(one, ExactSums)]
        out = new_array((self.sums[0].size,), dtype)
        doubt = self._certify(statistic, counts, bool(exact), out)
        for one in exact:
            doubt[list(one.spilled)] = True
        doubtful = np.flatnonzero(doubt)
        if doubtful.size and not exact:
            return None
        for start in range(0, len(doubtful), BATCH):
            batch = doubtful[start : start + BATCH]
            rows = zip(counts.of(batch).tolist(), *(one.totals(batch) for one in exact), strict=True)
            results = [finish(statistic, totals, count, correction) for count, *totals in rows]
            out[batch] = long_accumulator.round_exact(results, dtype)
        counts.finish_empty(statistic, out)
        return out

    def _certify(self, statistic: Statistic, counts: Counts, exact: bool, out: np.ndarray) -> np.ndarray:
        """Write what the planes alone give, and return which of those results are in doubt."""
        doubt = np.zeros(len(out), bool)
        if counts.all_empty:
            return doubt
        certify = fast_pass.certifier(statistic, FLOATS[out.dtype.name], False, counts.ragged)
        with Workspace.take() as work:
            for first in range(0, len(out), TILE):
                count = min(TILE, len(out) - first)
                for which, one in enumerate(self.sums):
                    balls = work.planes[3 * which : 3 * which + 3, :count]
                    balls[: len(one.planes)] = one.planes[:, first : first + count]
                    balls[len(one.planes) :] = 0  # the radius, which exact sums lack
                certify(work.address, count, address(out) + first * out.itemsize, *counts.words(first), 0, exact)
                doubt[first : first + count] = work.uncertain[:count]
        return doubt


def _inexact(planes: np.ndarray) -> np.ndarray:
    """The rows whose balls are not exact. Overflow, like any special value, leaves a NaN in `low`."""
    return np.flatnonzero((planes[2] != 0) | ~np.isfinite(planes[1]))


def rough_sums(term: str, arrays: Sequence[np.ndarray], axes: tuple[int, ...], dtype: str) -> RoughSums:
    """The sum of each row's terms, just good enough for most results of a float dtype."""
    rows = Rows(arrays, axes)
    return RoughSums(_balls(term, rows, first_depth(rows.plan.wide, FLOATS[dtype])))


def exact_sums(term: str, arrays: Sequence[np.ndarray], axes: tuple[int, ...]) -> ExactSums:
    """The sum of each row's terms."""
    rows = Rows(arrays, axes)
    plan = rows.plan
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


def _exact(term: str, rows: Rows) -> ExactSums:
    plan = rows.plan
    for depth in range(exact_depth(plan.wide, term), 3):
        planes = _balls(term, rows, depth)
        lost = _inexact(planes)
        if not worth_going_deeper(len(lost), plan.rows, plan.length):
            break
    walked = plan.arrange(np.arange(plan.rows)).reshape(-1)
    spilled: dict[int, Total] = {}
    for start in range(0, len(lost), BATCH):
        batch = lost[start : start + BATCH]
        totals = rows.exact(term, walked[batch], thread_count(len(batch) * plan.length))
        spilled.update(zip(batch.tolist(), totals, strict=True))
    return ExactSums.of(planes[:2], spilled)


def _long_row(term: str, arrays: Sequence[np.ndarray]) -> ExactSums:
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
    planes = stretch_sums(stretches[0]) if plain else None
    if planes is None or 8 * len(_inexact(planes)) > planes.shape[1]:
        planes = _balls(term, Rows(stretches, (-1,)), exact_depth(False, term))
    lost = _inexact(planes)
    planes[:, lost] = _NOTHING
    planes[1, planes[1] == 0] = -0.0  # which leaves the sign of a zero alone
    again = np.unravel_index(lost, (*outer, count))
    rest = [np.append(cut[again], x[..., end:]) for cut, x in zip(stretches, arrays, strict=True)]
    return _exact("sum", Rows([planes[:2]], (-2, -1))).merge(_exact(term, Rows(rest, (-1,))))


def total_rows(term: str, arrays: Sequence[np.ndarray], axes: tuple[int, ...]) -> list[Total]:
    """The exact sum of each row's terms, with the rows in C order."""
    sums = exact_sums(term, arrays, axes)
    return sums.totals(np.arange(sums.size))
