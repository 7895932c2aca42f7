"""Exact sums over part of the summed axis, which merge with those of the other parts and are rounded at the end."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from ...._arithmetic.products.offset_sum import Expansion
from ...._arithmetic.summation.statistics import STATISTICS, Total, finish
from .. import long_accumulator
from ..float_mode import ieee_mode
from ..partial_sums import centre
from ..reduce import reduce_rows
from ..rows import BATCH
from . import doubts, passes
from .multiply import share_blocks, starts_of
from .plan import Block, Plan
from .strips import SUMS
from .vectors import LANES, whole_vectors
from .workspace import Workspace

_NUMPY: Any = np  # as the operations that expansions need


@dataclass(frozen=True)
class PartialProducts:
    """Each result is the sum of three floats, or else is spilled, which costs a Python object and is rare.

    Attributes:
        planes: The three floats of each result, as in an `Expansion`.
        spilled: By index in C order.
        empty: Whether there have been no products at all.
    """

    planes: np.ndarray
    spilled: dict[int, Total]
    empty: bool = False

    @classmethod
    def of_nothing(cls, shape: tuple[int, ...]) -> "PartialProducts":
        return cls(np.full((3, *shape), -0.0), {}, True)

    def __sizeof__(self) -> int:
        """About right, so that a scheduler can budget memory."""
        return self.planes.nbytes + 500 * len(self.spilled)

    def _total(self, index: int) -> Total:
        if index in self.spilled:
            return self.spilled[index]
        return reduce(Total.merge, (centre(part, 0.0) for part in self.planes.reshape(3, -1)[:, index].tolist()))

    def merge(self, other: "PartialProducts") -> "PartialProducts":
        with ieee_mode(), np.errstate(all="ignore"):
            high, middle, low = self.planes.reshape(3, -1)
            merged = Expansion(high, middle, low, 0.0).add(_NUMPY, list(other.planes.reshape(3, -1)), 0.0)
            planes, inexact = _exact_planes(np.stack(merged))
            spilled = {*self.spilled, *other.spilled, *inexact.tolist()}
            totals = {index: self._total(index).merge(other._total(index)) for index in spilled}
        return PartialProducts(planes.reshape(self.planes.shape), totals, self.empty and other.empty)

    def round(self, dtype: np.dtype) -> np.ndarray:
        with ieee_mode():
            out = reduce_rows("sum", [self.planes[: 0 if self.empty else 3]], (-self.planes.ndim,), dtype)
            if self.spilled:
                exact = [finish(STATISTICS["vecdot"], [total], 1) for total in self.spilled.values()]
                out.reshape(-1)[list(self.spilled)] = long_accumulator.round_exact(exact, dtype)
        return out


def _exact_planes(expansions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Three floats whose sum has even the right sign of zero, and the indices at which they are not exact.
    Nothing in the window can overflow, so a sum that is not finite is right as it is."""
    special, lower = ~np.isfinite(expansions[0]), expansions[1:3]
    lower[special | (lower == 0)] = -0.0
    return expansions[:3], np.flatnonzero((expansions[3] != 0) & ~special)


def partial_products(plan: Plan, x: np.ndarray, y: np.ndarray, shape: tuple[int, ...]) -> PartialProducts:
    """The exact sums, by a plan for float64 results."""
    expansions = np.empty((4, *shape))
    starts, wide = starts_of(plan, x, y, expansions), any(source.wide for source in plan.sources)

    def add_up(work: Workspace, block: Block) -> None:
        place = np.ndarray(
            (4, *block[3:]), float, expansions, block.out - starts[2], (expansions.strides[0], *plan.strides)
        )
        for depth in range(1 + wide, 3):
            if passes.deep_sums(plan, work, block, depth, False):
                place[:] = 1.0  # scaled sums may lie outside float64's range, so they count as inexact
                return
            sums = work.reals(SUMS, 4 * block.items * block.rows * whole_vectors(block.columns))
            by_plane = np.moveaxis(sums.reshape(block.items, block.rows, -1, 4, LANES), 3, 0)
            place[:] = by_plane.reshape(4, block.items, block.rows, -1)[..., : block.columns]
            if np.count_nonzero(place[3] > 0) * 100 <= place[3].size:
                return

    def run(blocks: Any) -> None:
        work = Workspace.take()
        for block in blocks:
            add_up(work, block)
        work.give_back()

    share_blocks(passes.DeepRoute(plan, depth=1, only_doubts=False), starts, run)
    planes, inexact = _exact_planes(expansions.reshape(4, -1))
    spilled: dict[int, Total] = {}
    for first in range(0, len(inexact), BATCH):
        batch = inexact[first : first + BATCH]
        totals = long_accumulator.to_totals(doubts.exact_cells(plan, *starts[:2], batch, True), len(batch))
        spilled.update(zip(batch.tolist(), totals, strict=True))
    return PartialProducts(planes.reshape(3, *shape), spilled)
