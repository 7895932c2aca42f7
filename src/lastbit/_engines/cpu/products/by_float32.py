"""bfloat16 products that are rounded as convolutions are: to float32 first, a segment of the sum at a time.

Each segment's sum is rounded to float32. Those are added in order, then a term for the row, and then comes the rounding
to bfloat16. Most results are far enough from a tie for the chains to settle them with no float32 value found.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...._arithmetic.products.axes import Axis
from ...._arithmetic.products.short_chains import MOST_SEGMENTS
from ..elements import Source
from ..float_mode import ieee_mode
from ..memory import address, new_array
from .chains.route import ChainRoute
from .multiply import share_blocks
from .plan import Block, Plan
from .workspace import Workspace


class Attempt(NamedTuple):
    """Results, with NaN for any that are still to be found."""

    results: np.ndarray
    complete: bool


@lru_cache(maxsize=256)
def _route(
    shape: tuple[int, ...], columns: int, x: tuple[int, ...], y: tuple[int, ...], dtype: np.dtype
) -> ChainRoute | None:
    items, rows, segments, length = shape
    if min(rows, columns) <= 1 or segments > MOST_SEGMENTS:
        return None
    row_size = columns * dtype.itemsize
    kept = [Axis(items, x[0], y[0], rows * row_size)] * (items > 1)
    kept += [Axis(rows, x[1], 0, row_size), Axis(columns, 0, y[3], dtype.itemsize)]
    summed = [Axis(segments, x[2], y[1], 0), Axis(length, x[3], y[2], 0)]
    plan = Plan(kept, summed, (Source.of(dtype), Source.of(dtype)), dtype)
    as_given = (plan.rows, plan.columns) == tuple(kept[-2:])  # with a broadcast operand, the axes may change roles
    return ChainRoute(plan, by_float32=True) if as_given and ChainRoute.suits(plan) else None


def multiply_by_float32(x: np.ndarray, y: np.ndarray, terms: np.ndarray) -> Attempt | None:
    """None if the chains do not suit these shapes.

    Args:
        x: Of shape (items, rows, segments, length).
        y: Of shape (items, segments, length, columns).
        terms: float32, of shape (items, rows).
    """
    columns = y.shape[-1]
    if not x.size * y.size or (route := _route(x.shape, columns, x.strides, y.strides, x.dtype)) is None:
        return None
    out = new_array((*terms.shape, columns), x.dtype)
    terms = np.add(terms, np.float32(0), order="C")  # so that a result of zero is +0
    unsettled: list[Block] = []

    def run(blocks: Iterable[Block]) -> None:
        with Workspace.take() as work:
            for block in blocks:
                first_row = (block.out - address(out)) // out.strides[1]
                for part in route.run(work, block, terms=address(terms) + first_row * terms.itemsize):
                    np.ndarray(part.size, out.dtype, out, part.out - address(out), route.plan.strides).fill(np.nan)
                    unsettled.append(part)
                if work.doubts[0]:
                    work.doubts[0] = 0
                    unsettled.append(block)

    with ieee_mode():
        share_blocks(route, (address(x), address(y), address(out)), run)
    return Attempt(out, complete=not unsettled)
