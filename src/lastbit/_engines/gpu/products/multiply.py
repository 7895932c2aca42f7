"""Arranges a product's operands as batches of lines, and picks its route."""

import math

from ...._arithmetic.formats import FLOAT64, FLOATS
from ...._arithmetic.products.axes import Labels
from ..compiler import Device, Tensor
from ..reduce import Reducer, Reduction, of_nothing
from .blocks import Block, Size
from .by_expansions import ExpansionRoute
from .by_streaming import MOST_ROWS, StreamRoute
from .operands import as_block
from .route import Route
from .trial import quicker_route

# A longer sum could overflow a limb.
_LONGEST = 1 << 28


def multiply(device: Device, labels: Labels, x: Tensor, y: Tensor, dtype: str) -> Tensor | None:
    """The product, contiguous; or None if there is no kernel for it."""
    sizes = dict(zip(labels.x + labels.y, (*x.shape, *y.shape), strict=True))
    batch = "".join(label for label in labels.out if label in labels.x and label in labels.y)
    rows = "".join(label for label in labels.out if label not in labels.y)
    columns = "".join(label for label in labels.out if label not in labels.x)
    size = Size(*(math.prod(sizes[label] for label in part) for part in (batch, rows, columns, labels.summed)))
    if not all(name in FLOATS for name in (device.dtype(x), device.dtype(y), dtype)) or size.length > _LONGEST:
        return None
    if not x.numel() * y.numel():
        return of_nothing(device, "sum", [sizes[label] for label in labels.out], dtype)

    def lines(operand: Tensor, axes: str, own: str) -> Tensor:
        """A view, unless the axes cannot be merged."""
        view = operand.permute([axes.index(label) for label in batch + own + labels.summed])
        return view.reshape(size.items, -1, size.length)

    x, y = lines(x, labels.x, rows), lines(y, labels.y, columns)
    if size.rows == size.columns == 1:
        return Reducer(Reduction("vecdot", dtype), (-1,), [sizes[label] for label in labels.out])(device, [x, y])
    order = batch + rows + columns
    # The operands change places to put a few lines first, or to spare a copy of the result.
    few = min(size.rows, size.columns) <= MOST_ROWS
    if size.columns < size.rows if few else order != labels.out:
        x, y = y, x
        order = batch + columns + rows
    out = device.empty([sizes[label] for label in order], dtype)
    whole = as_block(device, x, y, out, FLOATS[dtype])
    if (route := route_for(device, whole)) is None:
        return None
    route(device, whole).run()
    return out if order == labels.out else out.permute([order.index(label) for label in labels.out]).contiguous()


def route_for(device: Device, whole: Block) -> type[Route] | None:
    if FLOAT64 in (whole.x.format, whole.y.format, whole.target):
        return ExpansionRoute
    return StreamRoute if whole.size.rows <= MOST_ROWS else quicker_route(device, whole)
