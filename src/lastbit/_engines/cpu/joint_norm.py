"""One 2-norm over the elements of several arrays."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

import numpy as np

from ..._arithmetic.formats import FLOATS, Format
from ..._arithmetic.summation.compensated_sum import first_depth
from ..._arithmetic.summation.statistics import STATISTICS, Total, finish, to_units
from . import long_accumulator
from .exact_sums import total_of
from .fast_pass import Workspace
from .partial_sums import total_rows
from .rows import Rows
from .threads import thread_count
from .tile import Tile

# Copying fewer elements than this takes less time than setting out to sum them.
_SMALL = 1 << 13


def _squares(x: np.ndarray, target: Format) -> tuple[Total, int]:
    """About the sum of the squares, and a bound on its error."""
    rows = Rows([x], tuple(range(-x.ndim, 0)))
    threads = thread_count(x.size)
    depth = first_depth(rows.plan.wide, target)
    with Workspace.take() as work:
        tile = Tile(rows, "square", 0, 1, work, threads)
        tile.add_up_in_range(depth)
        high, low, radius = work.planes[:3, 0].tolist()
    if not math.isfinite(high + low + radius):
        true = tile.reliable and not math.isfinite(high)
        return total_of(high, low) if true else rows.exact("square", np.zeros(1), threads)[0], 0
    total = total_of(high, low)
    error = 2 * to_units(radius)
    if tile.scales is None:
        return total, error
    exponent = int(tile.scales.exponents(2)[0])
    units, error = (n << exponent if exponent >= 0 else n >> -exponent for n in (total.units, error))
    return total._replace(units=units), error + 2


def _gathered(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The same elements, with the small arrays of each dtype joined into one."""
    small: dict[np.dtype, list[np.ndarray]] = defaultdict(list)
    for x in arrays:
        if x.size < _SMALL:
            small[x.dtype].append(x)
    return [*(x for x in arrays if x.size >= _SMALL), *(np.concatenate(group, axis=None) for group in small.values())]


def joint_norm(arrays: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """The norm, rounded once to a float dtype."""
    arrays = _gathered(arrays)
    count = sum(x.size for x in arrays)
    estimates = [_squares(x, FLOATS[dtype.name]) for x in arrays if x.size]

    def roots(totals: Sequence[Total], errors: Sequence[int]) -> np.ndarray:
        units, flags = reduce(Total.merge, totals, Total())
        exact = [finish(STATISTICS["norm"], [Total(max(units + error, 0), flags)], count) for error in errors]
        return long_accumulator.round_exact(exact, dtype)

    radius = sum(error for _, error in estimates)
    ends = roots([total for total, _ in estimates], [-radius, radius])
    if ends[:1].tobytes() != ends[1:].tobytes():
        ends = roots([total_rows("square", [x], tuple(range(-x.ndim, 0)))[0] for x in arrays], [0])
    return ends[:1].reshape(())
