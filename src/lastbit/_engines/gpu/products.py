"""Correctly rounded matrix products: arranges the operands as batches of lines, and queues the passes."""

import math
from collections.abc import Iterator

from ..._arithmetic.formats import FLOAT64, FLOATS, Format
from ..._arithmetic.products.axes import Labels
from . import product_passes as passes
from .compiler import Device, Kernel, Tensor, ceiling
from .product_passes import PACK_TILES, SIDE, SINGLES, STEPS, line_size
from .reduce import of_nothing
from .tiling import summable

# The most results in one launch, which bounds their scratch memory.
_RESULTS = 1 << 26
# A longer sum could overflow a limb.
_LONGEST = 1 << 28
# About this many programs of plain sums fill a large GPU.
_PROGRAMS = 100


def multiply(device: Device, labels: Labels, x: Tensor, y: Tensor, dtype: str) -> Tensor | None:
    """The product, contiguous; or None if there is no kernel for it."""
    sizes = dict(zip(labels.x + labels.y, (*x.shape, *y.shape), strict=True))
    batch = "".join(label for label in labels.out if label in labels.x and label in labels.y)
    own = ["".join(label for label in labels.out if label not in other) for other in (labels.y, labels.x)]
    items, rows, columns, length = (math.prod(sizes[label] for label in part) for part in (batch, *own, labels.summed))
    if not all(name in FLOATS for name in (device.dtype(x), device.dtype(y), dtype)) or length > _LONGEST:
        return None
    if not x.numel() * y.numel():
        return of_nothing(device, "sum", [sizes[label] for label in labels.out], dtype)

    def pack(operand: Tensor, axes: str, lines: str, sign: int) -> int:
        orders = batch + lines + labels.summed, batch + labels.summed + lines
        views = [operand.permute([axes.index(label) for label in order]) for order in orders]
        along = views[0].is_contiguous() or not views[1].is_contiguous()
        (view, source), count = summable(device, views[not along]), operand.numel() // length
        packed, programs = device.scratch(count * line_bytes), ceiling(count, PACK_TILES[along][0])
        words = device.hold(view), packed, count, count // items, length, sign
        device.launch(passes.pack(source, along, wide), programs, *words)
        return packed

    wide, padded = FLOAT64.name in (device.dtype(x), device.dtype(y), dtype), ceiling(length, STEPS) * STEPS
    line_bytes, side, order = 8 * line_size(padded, wide), _side(items, rows, columns), batch + own[0] + own[1]
    packed_x, packed_y = pack(x, labels.x, own[0], 1), pack(y, labels.y, own[1], 0)
    out, lines = device.empty([sizes[label] for label in order], dtype), min(items * rows, ceiling(_RESULTS, columns))
    scratch = [device.scratch(lines * size) for size in (8 * columns * (not wide), 8 * ceiling(columns, side), columns)]
    for item, row, count, height in _parts(items, rows, lines):
        line = item * rows + row
        operands = packed_x + line * line_bytes, packed_y + item * columns * line_bytes
        words = *operands, out.data_ptr() + line * columns * out.itemsize, *scratch, height, columns, padded
        for kernel, shape in _passes(FLOATS[dtype], wide, side):
            device.launch(kernel, count * ceiling(height, shape[0]) * ceiling(columns, shape[1]), *words)
    return out if order == labels.out else out.permute([order.index(label) for label in labels.out]).contiguous()


def _side(items: int, rows: int, columns: int) -> int:
    """That of the largest tile of plain sums that is mostly full, and of which there are enough."""
    for side in (128, 64):
        if min(rows, columns) > side // 2 and items * ceiling(rows, side) * ceiling(columns, side) >= _PROGRAMS:
            return side
    return SIDE


def _parts(items: int, rows: int, lines: int) -> Iterator[tuple[int, int, int, int]]:
    """The first item and row of each part that has at most so many lines, and its numbers of items and rows."""
    together = max(lines // rows, 1)
    for item in range(0, items, together):
        for row in range(0, rows, lines):
            yield item, row, min(together, items - item), min(lines, rows - row)


def _passes(target: Format, wide: bool, side: int) -> list[tuple[Kernel, tuple[int, int]]]:
    """Each kernel, and the shape of its tiles."""
    first = [] if wide else [(passes.plain(side), (side, side)), (passes.finish(target, side), (SIDE // 2, SIDE))]
    deeper = [(passes.deep(target, depth, wide), (SIDE, SIDE)) for depth in range(1, 2 + wide)]
    return [*first, *deeper, (passes.singles(target, wide), (1, SINGLES))]
