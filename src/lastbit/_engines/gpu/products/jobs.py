"""Describes tensors to the routes, and runs a route on them."""

from functools import lru_cache

from ...._arithmetic.formats import Format
from ..compiler import Device, Tensor
from ..tiling import summable
from ..triton_ops import ALIGNMENT
from .blocks import Block, Lines, Operand, Results, Size
from .route import Route
from .schedule import OUT, Schedule, X, Y


class Job:
    """A product of operands of shapes (items, rows, length) and (items, columns, length)."""

    def __init__(self, device: Device, x: Tensor, y: Tensor, target: Format) -> None:
        self._x, x_format = _readable(device, x)
        self._y, y_format = _readable(device, y)
        items, rows, length = x.shape
        columns = y.shape[1]
        self.whole = Block(
            Operand(x_format, _lines(self._x, X)),
            Operand(y_format, _lines(self._y, Y)),
            Results(OUT, 0, rows, columns, rows * columns, columns),
            target,
            Size(items, rows, columns, length),
        )

    def run(self, device: Device, route: type[Route], out: Tensor) -> None:
        """`out` is contiguous."""
        device.keep([self._x, self._y])
        x, y = (operand.data_ptr() // ALIGNMENT * ALIGNMENT for operand in (self._x, self._y))
        schedule_for(route, self.whole, device.generation()).run(device, x, y, out.data_ptr())


@lru_cache(maxsize=1024)
def schedule_for(route: type[Route], whole: Block, generation: int) -> Schedule:
    schedule = Schedule(generation)
    route(schedule, whole).plan()
    return schedule


def _readable(device: Device, x: Tensor) -> tuple[Tensor, Format]:
    """It is copied if its elements are bytes, or if none are adjacent."""
    x, source = summable(device, x)
    _, number, length = x.shape
    adjacent = length == 1 or x.stride(2) == 1 or (number > 1 and x.stride(1) == 1)
    return x if adjacent else x.contiguous(), source


def _lines(x: Tensor, base: int) -> Lines:
    """torch leaves any stride on an axis of one element."""
    items, number, length = x.shape
    item_stride, line_stride, step_stride = x.stride()
    return Lines(
        base + x.data_ptr() % ALIGNMENT,
        number,
        item_stride if items > 1 else 0,
        line_stride if number > 1 else 0,
        step_stride if length > 1 else 1,
    )
