"""The fast pass over a tile of rows, with the care that float64 needs near the ends of its range."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._arithmetic.summation import scaling
from ..._arithmetic.summation.compensated_sum import SUMS
from ..._arithmetic.symbolic import Value
from .compiler import kernel
from .elements import Source, load_reals
from .fast_pass import PLANE, Workspace
from .geometry import locate
from .llvm_ops import LlvmOps, traced
from .memory import address
from .rows import Rows

_SAMPLES = 8
WORTH_SAMPLING = 2048
# Sums of these sizes, and sums and products of elements of these, are well inside the range where balls work.
_USUAL_SUMS, _USUAL_ELEMENTS = (2.0**-250, 2.0**800), (2.0**-100, 2.0**350)


@kernel
def _sampler(sources: tuple[Source, ...], linear: bool) -> Callable[..., int]:
    """Score some samples from a tile. A score of `_SAMPLES` says that a pass without scales would be wasted, or would
    meet many subnormals, which are slow."""
    small, tiny, huge, weight = (2.0**-380, 2.0**-900, 2.0**1000, 2) if linear else (2.0**-150, 2.0**-440, 2.0**500, 8)

    def scorer(source: Source) -> Callable[[int], int]:
        def score(ops: LlvmOps, at: Value) -> Value:
            size = ops.abs(load_reals(ops, source, at))
            extreme = (size < tiny) | ((size > huge) & (size < float("inf")))
            return ops.select(size == 0, 0, ops.select(extreme, weight, ops.resize(size < small, 64)))

        return traced(score)

    x_score, y_score = scorer(sources[0]), scorer(sources[-1])

    def run(x: int, y: int, table: int, first_row: int, rows: int, length: int) -> int:
        found = 0
        for n in range(_SAMPLES):
            x_at, y_at, _, _, _ = locate(table, False, first_row + rows * n // _SAMPLES)
            x_in, y_in, _, _, _ = locate(table, True, (n * 0x9E3779B1 + length // 2) % length)
            found += max(x_score(x + x_at + x_in), y_score(y + y_at + y_in))
        return found

    return run


class Scales(NamedTuple):
    """The powers of two that bring a tile's rows into a window. Any further rows are scaled as the last is."""

    shifts: np.ndarray  # a plane for each array
    error: np.ndarray  # a bound, for each row, on the change in a term whose elements were raised to the floor

    @classmethod
    def of(cls, term: str, largest: np.ndarray, smallest: np.ndarray) -> "Scales":
        window, count = scaling.window(term), largest.shape[1]
        # Exponent fields stand for exponents. That of a subnormal is too high, by at most 51.
        top, bottom = (x.view(np.int64) >> 52 for x in (largest, smallest))
        shifts = np.empty((len(largest), PLANE), np.int64)
        shifts[:, :count] = window.top + 1023 - top
        shifts[:, count:] = shifts[:, count - 1 : count]
        raised = (top - bottom + 51 >= window.top - window.floor).any(axis=0)
        return cls(shifts, np.where(raised, window.error(term != "sum"), 0.0))

    def exponents(self, power: int) -> np.ndarray:
        """The power of two that undoes the scaling of each row's result, which is of this degree in the elements."""
        return self.shifts[0] * -power if len(self.shifts) == 1 else -(self.shifts[0] + self.shifts[1])


class Tile:
    """Some consecutive rows, whose sums `add_up` leaves in a workspace.

    Attributes:
        scales: How the elements are scaled, if they are.
        reliable: Whether only an element that is not finite can make a sum so.
    """

    __slots__ = ("count", "first", "reliable", "rows", "scales", "term", "threads", "work")

    def __init__(self, rows: Rows, term: str, first: int, count: int, work: Workspace, threads: int = 1) -> None:
        self.rows, self.term, self.first, self.count, self.work, self.threads = rows, term, first, count, work, threads
        self.scales: Scales | None = None
        self.reliable = rows.plan.reliable

    def scale_if_extreme(self) -> None:
        """Scale from the start if a sample says so."""
        plan = self.rows.plan
        if plan.scalable and self.count * plan.length >= WORTH_SAMPLING:
            score = _sampler(plan.sources, self.term == "sum")(*self.rows.where, self.first, self.count, plan.length)
            if score >= _SAMPLES:
                self.scales, self.reliable = Scales.of(self.term, *self.extremes()), True

    def extremes(self) -> tuple[np.ndarray, np.ndarray]:
        return self.rows.extremes(self.first, self.count, self.threads)

    def add_up(self, depth: int) -> None:
        shifts = 0 if self.scales is None else address(self.scales.shifts)
        self.rows.fast(self.term, depth, self.first, self.count, self.work, self.threads, shifts)
        if self.scales is not None:
            error = self.scales.error * self.rows.plan.length
            self.work.planes[3 * SUMS[self.term] - 1, : self.count] += error
            if self.term == "moments":
                self.work.planes[2, : self.count] += error * 2.0**-scaling.QUADRATIC.top

    def add_up_in_range(self, depth: int) -> None:
        """Add up, with scales if any row needs them."""
        self.scale_if_extreme()
        self.add_up(depth)
        if self.examine() and self.scales is not None:
            self.add_up(depth)

    def examine(self, suspects: np.ndarray | bool = True) -> bool:
        """Look at the elements if the sum of a suspected row is unusual, and make the tile reliable, by scaling if
        need be. Says whether anything changed. With `scales`, the sums in the workspace are out of date."""
        if self.reliable or not self.rows.plan.scalable:
            return False
        high, _, radius = self.work.planes[3 * SUMS[self.term] - 3 :][:3, : self.count]
        if self.count == 1 and _USUAL_SUMS[0] < abs(high[0]) < _USUAL_SUMS[1]:  # many small calls come this way
            return False
        unusual = _outside(np.abs(high), _USUAL_SUMS)
        if self.term != "sum":
            unusual |= (high == 0) & (radius != 0)  # products that underflowed
        unusual &= suspects
        if not unusual.any():
            return False
        largest, smallest = self.extremes()
        # Any row with a huge element could overflow in a later pass, which adds in another order.
        if (_outside(largest, _USUAL_ELEMENTS) & (unusual | (largest > 1))).any():
            self.scales = Scales.of(self.term, largest, smallest)
        self.reliable = True
        return True


def _outside(sizes: np.ndarray, bounds: tuple[float, float]) -> np.ndarray:
    return ~(sizes < bounds[1]) | ((sizes < bounds[0]) & (sizes != 0))
