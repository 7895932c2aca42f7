"""Each element divided by the exact sum of its row: the nearest float, and which way that erred."""

from collections.abc import Callable

import numpy as np

from ..._arithmetic import balls
from ..._arithmetic.balls import Ball
from ..._arithmetic.formats import FLOATS, Format, storage_bits
from ..._arithmetic.statistics import ratio, to_units
from ..symbolic import Value
from .compiler import kernel
from .elements import certify, reals_of
from .exact_pass import rounded
from .fast_pass import TILE, Workspace, load_ball
from .memory import address, new_array
from .rows import Rows
from .vectors import F64, Vectors, traced

_LANES = 4
_UNCERTAIN = 2


@kernel
def _divider(target: Format) -> Callable[..., None]:
    @traced
    def divide(ops: Vectors, x: Value, out: Value, sides: Value, work: Value, rows: Value, length: Value) -> None:
        zero = ops.constant(0, F64, _LANES)

        def one_row(row: Value) -> None:
            total = balls.tidy(ops, load_ball(ops, work, row, 0))

            def step(i: Value) -> None:
                at, count = row * length + i, length - i
                value = ops.load(x + at * 8, F64, _LANES, count=count)

                def excess(quotient: Value) -> Ball:
                    product = balls.multiply(ops, Ball(quotient, zero, zero), total)
                    return balls.merge(ops, Ball(value, zero, zero), balls.negative(product))

                # x / S = q + (x - qS) / S, and dividing by `high` for S errs by at most this share of the last term.
                guess = value / total.high
                rest = balls.divide(ops, excess(guess), total.high)
                share = (ops.abs(total.low) + total.radius) / total.high * 4
                rest = rest._replace(radius=rest.radius + (ops.abs(rest.high) + rest.radius) * share)
                code, certain = certify(ops, balls.merge(ops, Ball(guess, zero, zero), rest), target)
                high, below, above, finite = balls.ends(ops, excess(reals_of(ops, target, code)))
                low_end, high_end = high + below, high + above
                certain = certain & finite & ((low_end > 0) | (high_end < 0) | (low_end == high_end))
                certain = certain & (total.high > 2.0**-100) & (total.high < 2.0**100) & (share < 2.0**-40)
                side = ops.resize(low_end > 0, 8) - ops.resize(high_end < 0, 8)
                ops.store(out + at * (storage_bits(target) // 8), code, count=count)
                ops.store(sides + at, ops.select(certain, side, _UNCERTAIN), count=count)

            ops.loop(0, length, _LANES, step)

        ops.loop(0, rows, 1, one_row)

    return lambda x, out, sides, work, rows, length: divide(x, out, sides, work, rows, length)


def quotients(x: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """For a contiguous float64 matrix whose rows are finite, non-negative and not all zero: the nearest floats, and
    the signs of the true quotients less those."""
    out, sides = new_array(x.shape, dtype), np.empty(x.shape, np.int8)
    rows, divide = Rows([x], (-1,)), _divider(FLOATS[dtype.name])
    with Workspace.take() as work:
        for first in range(0, len(x), TILE):
            count = min(TILE, len(x) - first)
            rows.fast("sum", 2, first, count, work)
            divide(*(address(a[first:]) for a in (x, out, sides)), work.address, count, x.shape[1])
    zeros = x == 0
    out[zeros], sides[zeros] = x[zeros], 0
    for row in np.flatnonzero((sides == _UNCERTAIN).any(axis=1)):
        total = rows.exact("sum", np.array([row]))[0].units
        places = np.flatnonzero(sides[row] == _UNCERTAIN)
        units = [to_units(value) for value in x[row, places].tolist()]
        out[row, places] = nearest = rounded([ratio(part, total) for part in units], dtype)
        gaps = (part * to_units(1.0) - to_units(q) * total for part, q in zip(units, nearest.tolist(), strict=True))
        sides[row, places] = [(gap > 0) - (gap < 0) for gap in gaps]
    return out, sides
