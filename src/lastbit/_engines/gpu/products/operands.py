"""Describes tensors to the routes."""

from ...._arithmetic.formats import Format
from ..compiler import Device, Tensor
from ..tiling import summable
from .blocks import Block, Lines, Operand, Results, Size


def as_block(device: Device, x: Tensor, y: Tensor, out: Tensor, target: Format) -> Block:
    """The operands have shapes (items, rows, length) and (items, columns, length). `out` is contiguous."""
    items, rows, length = x.shape
    columns = y.shape[1]
    results = Results(out.data_ptr(), 0, rows, columns, rows * columns, columns)
    return Block(_operand(device, x), _operand(device, y), results, target, Size(items, rows, columns, length))


def _operand(device: Device, x: Tensor) -> Operand:
    """It is copied if its elements are bytes, or if none are adjacent."""
    x, source = summable(device, x)
    items, number, length = x.shape
    if not (length == 1 or x.stride(2) == 1 or (number > 1 and x.stride(1) == 1)):
        x = x.contiguous()
    device.keep([x])
    # torch leaves any stride on an axis of one element.
    item_stride = x.stride(0) if items > 1 else 0
    line_stride = x.stride(1) if number > 1 else 0
    step_stride = x.stride(2) if length > 1 else 1
    return Operand(source, Lines(x.data_ptr(), number, item_stride, line_stride, step_stride))
