"""Arranges a product's operands as batches of lines, and picks its route."""

import math
from functools import lru_cache
from typing import NamedTuple

from ...._arithmetic.formats import FLOAT64, FLOATS
from ...._arithmetic.products.axes import Labels
from ..compiler import Device, Tensor
from ..reduce import Reducer, Reduction, of_nothing
from .blocks import Block, Size
from .by_expansions import ExpansionRoute
from .by_streaming import MOST_ROWS, StreamRoute
from .jobs import Job
from .route import Route
from .trial import quicker_route

# A longer sum could overflow a limb.
_LONGEST = 1 << 28


class _Arrangement(NamedTuple):
    """The axes of a product, sorted into items, rows, columns and steps."""

    size: Size
    swapped: bool  # whether the second operand has the rows
    x_axes: list[int]
    y_axes: list[int]
    shape: list[int]  # of the result, as the routes write it
    out_axes: list[int] | None  # the order that its axes must then take, if it is another


@lru_cache(maxsize=1024)
def _arrange(labels: Labels, x_shape: tuple[int, ...], y_shape: tuple[int, ...]) -> _Arrangement:
    sizes = dict(zip(labels.x + labels.y, (*x_shape, *y_shape), strict=True))
    batch = "".join(label for label in labels.out if label in labels.x and label in labels.y)
    rows = "".join(label for label in labels.out if label not in labels.y)
    columns = "".join(label for label in labels.out if label not in labels.x)
    size = Size(*(math.prod(sizes[label] for label in part) for part in (batch, rows, columns, labels.summed)))
    # The operands change places to put a few lines first, or else to spare a copy of the result.
    few = min(size.rows, size.columns) <= MOST_ROWS
    swapped = size.columns < size.rows if few else batch + rows + columns != labels.out
    order = batch + columns + rows if swapped else batch + rows + columns
    return _Arrangement(
        size,
        swapped,
        [labels.x.index(label) for label in batch + rows + labels.summed],
        [labels.y.index(label) for label in batch + columns + labels.summed],
        [sizes[label] for label in order],
        None if order == labels.out else [order.index(label) for label in labels.out],
    )


def multiply(device: Device, labels: Labels, x: Tensor, y: Tensor, dtype: str) -> Tensor | None:
    """The product, contiguous; or None if there is no kernel for it."""
    arranged = _arrange(labels, x.shape, y.shape)
    size = arranged.size
    if not all(name in FLOATS for name in (device.dtype(x), device.dtype(y), dtype)) or size.length > _LONGEST:
        return None
    out: Tensor | None
    if 0 in size:
        out = of_nothing(device, "sum", arranged.shape, dtype)
    else:
        # These are views, unless the axes cannot be merged.
        x = x.permute(arranged.x_axes).reshape(size.items, size.rows, size.length)
        y = y.permute(arranged.y_axes).reshape(size.items, size.columns, size.length)
        first, second = (y, x) if arranged.swapped else (x, y)
        out = _of_lines(device, first, second, arranged.shape, dtype)
    return out if out is None or arranged.out_axes is None else out.permute(arranged.out_axes).contiguous()


def _of_lines(device: Device, x: Tensor, y: Tensor, shape: list[int], dtype: str) -> Tensor | None:
    if x.shape[1] == y.shape[1] == 1:
        return Reducer(Reduction("vecdot", dtype), (-1,), shape)(device, [x, y])
    job = Job(device, x, y, FLOATS[dtype])
    if (route := route_for(device, job.whole)) is None:
        return None
    out = device.empty(shape, dtype)
    job.run(device, route, out)
    return out


def route_for(device: Device, whole: Block) -> type[Route] | None:
    if FLOAT64 in (whole.x.format, whole.y.format, whole.target):
        return ExpansionRoute
    return StreamRoute if whole.size.rows <= MOST_ROWS else quicker_route(device, whole)
