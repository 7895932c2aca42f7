"""Correctly rounded reductions: certify a fast pass, try a deeper one, and only then sum exactly."""

import math
import struct
from collections.abc import Sequence
from functools import lru_cache, reduce

import numpy as np

from ..._arithmetic.formats import FLOAT64, FLOATS, Format
from ..._arithmetic.statistics import NOT_NEGATIVE_ZERO, STATISTICS, Exact, Total, finish, to_units
from . import exact_pass, fast_pass
from .elements import Source
from .fast_pass import TILE, Workspace
from .memory import address, new_array
from .rows import Plan, Rows
from .threads import split, thread_count

BATCH = 512
# In the time of one element of a fast pass: the cost of the fallback for each element, and for each row.
EXACT_ELEMENT, EXACT_ROW = 4, 8000
# Ties are common in rows this short, and the shallowest pass cannot settle them.
_SHORT = 64


def first_depth(sources: Sequence[Source], target: Format) -> int:
    """The shallowest cascade that usually certifies a result."""
    return int(target == FLOAT64 or any(source.wide for source in sources))


@lru_cache(maxsize=512)
def _certifier(name: str, dtype: np.dtype, plan: Plan) -> tuple:
    target = FLOATS[dtype.name]
    return STATISTICS[name], fast_pass.certifier(STATISTICS[name], target), first_depth(plan.sources, target)


def _looks_whole(x: np.ndarray) -> bool:
    """Whether a large array seems to hold whole numbers, whose sums often tie or cancel. It only picks a pass."""
    if x.size < 1 << 18:
        return False
    sample = x.flat[np.arange(16) * (x.size // 16)].tolist()
    return any(sample) and all(value % 1 == 0 for value in sample)


def reduce_rows(
    name: str, arrays: Sequence[np.ndarray], axes: tuple[int, ...], dtype: np.dtype, correction: float = 0
) -> np.ndarray:
    """A statistic of each row, rounded once to a float dtype."""
    rows = Rows(arrays, axes)
    plan = rows.plan
    length = plan.length
    statistic, certify, depth = _certifier(name, dtype, plan)
    out = new_array((plan.rows,), dtype)
    if length == 0:
        out[:] = exact_pass.rounded([finish(statistic, [Total()] * 2, 0)], dtype)
        return plan.arrange(out)
    freedom = freedom_bits(length, correction) if statistic.term == "moments" else 0
    ties = length <= _SHORT or (depth == 0 and statistic.term in ("sum", "product") and _looks_whole(arrays[0]))
    depths = (depth + 1,) if ties else (depth, depth + 1)
    start_of_out = address(out)

    def tile(first: int, count: int, threads: int) -> None:
        with Workspace.take() as work:
            for depth in depths:
                rows.fast(statistic.term, depth, first, count, work, threads)
                if not certify(work.address, count, start_of_out + first * dtype.itemsize, length, freedom):
                    return
                doubtful = np.flatnonzero(work.uncertain[:count])
                # A deeper pass cannot help a row that overflowed or holds a NaN.
                hopeful = np.count_nonzero(np.isfinite(work.planes[0, doubtful]))
                if hopeful * (length * EXACT_ELEMENT + EXACT_ROW) < count * length:
                    break
        for start in range(0, len(doubtful), BATCH):
            batch = first + doubtful[start : start + BATCH]
            sums = zip(*(rows.exact(term, batch, threads) for term in statistic.exact_terms), strict=True)
            out[batch] = exact_pass.rounded([finish(statistic, row, length, correction) for row in sums], dtype)

    threads = thread_count(plan.rows * length)
    if threads == 1 and 0 < plan.rows <= TILE:
        tile(0, plan.rows, 1)
        return plan.arrange(out)
    by_rows = plan.rows >= threads * (4 if plan.along and plan.adjacent else 1024)

    def tiles(start: int, stop: int) -> None:
        for first in range(start, stop, TILE):
            tile(first, min(TILE, stop - first), 1 if by_rows else threads)

    split(tiles, plan.rows, threads if by_rows else 1)
    return plan.arrange(out)


def freedom_bits(count: int, correction: float) -> int:
    """The bits of `count - correction`, or of NaN if the fast pass cannot divide by it."""
    freedom = count - float(correction)
    usable = 2.0**-100 < freedom < 2.0**100 and math.fsum((count, -correction, -freedom)) == 0
    return struct.unpack("q", struct.pack("d", freedom if usable else math.nan))[0]


def enclosed(high: float, low: float, radius: float) -> tuple[Total, int] | None:
    """A finite ball as a total and a bound on its error."""
    if not (math.isfinite(high) and math.isfinite(low) and math.isfinite(radius)):
        return None
    negative_zero = high == 0 and math.copysign(1, high) < 0
    return Total(to_units(high) + to_units(low), 0 if negative_zero else NOT_NEGATIVE_ZERO), 2 * to_units(radius)


def total_rows(term: str, arrays: Sequence[np.ndarray], axes: tuple[int, ...]) -> np.ndarray:
    """The exact sum of each row's terms, as an array of `Total` objects: a partial result that merges with others."""
    rows = Rows(arrays, axes)
    plan = rows.plan
    out = np.empty(plan.rows, object)
    out.fill(Total())
    threads = thread_count(plan.rows * plan.length)
    depths = (1, 2) if term == "sum" and not plan.sources[0].wide else (2,)
    for first in range(0, plan.rows if plan.length else 0, BATCH):
        count, doubtful = min(BATCH, plan.rows - first), []
        with Workspace.take() as work:
            for depth in depths:
                rows.fast(term, depth, first, count, work, threads)
                if not (work.planes[2, :count] > 0).any():
                    break
            for row, ball in enumerate(work.planes[:3, :count].T.tolist(), first):
                found = enclosed(*ball)
                if found and not found[1]:
                    out[row] = found[0]
                else:
                    doubtful.append(row)
        if doubtful:
            for row, total in zip(doubtful, rows.exact(term, np.array(doubtful), threads), strict=True):
                out[row] = total
    return plan.arrange(out)


def joint_norm(arrays: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """The 2-norm of all the arrays' elements together."""
    norm, count = STATISTICS["norm"], sum(x.size for x in arrays)
    leaves = [(x, tuple(range(-x.ndim, 0))) for x in arrays if x.size]

    def estimate(x: np.ndarray, axes: tuple[int, ...]) -> tuple[Total, int]:
        rows, threads = Rows([x], axes), thread_count(x.size)
        with Workspace.take() as work:
            rows.fast("square", first_depth(rows.plan.sources, FLOATS[dtype.name]), 0, 1, work, threads)
            return enclosed(*work.planes[:3, 0].tolist()) or (rows.exact("square", np.zeros(1), threads)[0], 0)

    def root(total: Total, shift: int = 0) -> Exact:
        return finish(norm, [Total(max(total.units + shift, 0), total.flags)], count)

    estimates = [estimate(*leaf) for leaf in leaves]
    centre, radius = reduce(Total.merge, (t for t, _ in estimates), Total()), sum(r for _, r in estimates)
    ends = exact_pass.rounded([root(centre, -radius), root(centre, radius)], dtype)
    if ends[:1].tobytes() != ends[1:].tobytes():
        totals = (total_rows("square", [x], axes).item() for x, axes in leaves)
        ends = exact_pass.rounded([root(reduce(Total.merge, totals))], dtype)
    return ends[:1].reshape(())
