"""Exact sums over part of the summed axis, which merge with those of the other parts and are rounded at the end."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ...._arithmetic.summation.statistics import STATISTICS, Total, finish
from .. import long_accumulator
from ..exact_sums import ExactSums
from ..float_mode import ieee_mode
from ..memory import address
from ..reduce import reduce_rows
from ..rows import BATCH
from . import doubts, passes
from .multiply import share_blocks, starts_of
from .plan import Block, Plan
from .strips import SUMS
from .vectors import LANES, whole_vectors
from .workspace import Workspace

# A deep pass leaves an `Expansion` of each result: three floats, and then a radius.
_FLOATS = 3
_FIELDS = _FLOATS + 1
# A block is summed again, more deeply, if over one of its results in this many is inexact.
_RARE = 100


@dataclass(frozen=True)
class PartialProducts:
    """A product over some pieces of the summed axis, not yet rounded.

    Attributes:
        shape: Of the result.
        sums: In C order.
        empty: Whether there have been no products at all.
    """

    shape: tuple[int, ...]
    sums: ExactSums
    empty: bool = False

    @classmethod
    def of_nothing(cls, shape: tuple[int, ...]) -> "PartialProducts":
        return cls(shape, ExactSums(np.full((_FLOATS, math.prod(shape)), -0.0), {}), empty=True)

    def __sizeof__(self) -> int:
        return self.sums.nbytes

    def merge(self, other: "PartialProducts") -> "PartialProducts":
        return PartialProducts(self.shape, self.sums.merge(other.sums), self.empty and other.empty)

    def round(self, dtype: np.dtype) -> np.ndarray:
        if self.empty:
            return np.zeros(self.shape, dtype)
        planes = self.sums.planes
        spilled = np.fromiter(self.sums.spilled, np.int64)
        with ieee_mode():
            out = reduce_rows("sum", [planes], (-2,), dtype)
            zeros = np.flatnonzero(planes[0] == 0)
            negative_zeros = zeros[np.signbit(planes[0, zeros])]  # to which a lower part may have added +0
            out[negative_zeros] = -0.0
            for first in range(0, len(spilled), BATCH):
                batch = spilled[first : first + BATCH]
                results = [finish(STATISTICS["vecdot"], [total], 1) for total in self.sums.totals(batch)]
                out[batch] = long_accumulator.round_exact(results, dtype)
        return out.reshape(self.shape)


def partial_products(plan: Plan, x: np.ndarray, y: np.ndarray, shape: tuple[int, ...]) -> PartialProducts:
    """The exact sums, by a plan for float64 results."""
    expansions = np.empty((_FIELDS, *shape))
    starts = starts_of(plan, *map(address, (x, y, expansions)))
    x_start, y_start, out_start = starts
    strides = expansions.strides[0], *plan.strides

    def run(blocks: Iterable[Block]) -> None:
        with Workspace.take() as work:
            for block in blocks:
                place = np.ndarray((_FIELDS, *block.size), float, expansions, block.out - out_start, strides)
                _add_up(plan, work, block, place)

    share_blocks(passes.DeepRoute(plan, depth=1, only_doubts=False), starts, run)
    fields = expansions.reshape(_FIELDS, -1)
    planes = fields[:_FLOATS]
    special = ~np.isfinite(planes[0])  # nothing in the window can overflow, so these are right as they are
    planes[1:, special] = 0
    inexact = np.flatnonzero((fields[_FLOATS] != 0) & ~special)
    spilled: dict[int, Total] = {}
    for first in range(0, len(inexact), BATCH):
        batch = inexact[first : first + BATCH]
        totals = long_accumulator.to_totals(doubts.exact_cells(plan, x_start, y_start, batch, True), len(batch))
        spilled.update(zip(batch.tolist(), totals, strict=True))
    return PartialProducts(shape, ExactSums.of(planes, spilled))


def _add_up(plan: Plan, work: Workspace, block: Block, place: np.ndarray) -> None:
    """Write the expansions of one block, from the shallowest pass that leaves few of them inexact."""
    wide = any(source.wide for source in plan.sources)
    items, rows, columns = block.size
    radii = place[_FLOATS]
    for depth in (2,) if wide else (1, 2):
        if passes.deep_sums(plan, work, block, depth, False):
            place[:] = 1.0  # scaled sums may lie outside float64's range, so they count as inexact
            return
        sums = work.reals(SUMS, _FIELDS * items * rows * whole_vectors(columns))
        by_field = np.moveaxis(sums.reshape(items, rows, -1, _FIELDS, LANES), 3, 0)
        place[:] = by_field.reshape(_FIELDS, items, rows, -1)[..., :columns]
        if np.count_nonzero(radii > 0) * _RARE <= radii.size:
            return
