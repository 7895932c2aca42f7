"""Multiplies complex arrays element by element, where they lie. A formula's kernel would need each part copied out."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ..._arithmetic.complex_numbers import Complex
from ..._arithmetic.formulas.walks import Axis
from ..._arithmetic.symbolic import Value
from .compiler import kernel
from .llvm_ops import F32, F64, U64, LlvmOps
from .memory import address
from .products.vectors import LANES
from .records import taking_words
from .threads import split, thread_count

_RECORD = 24  # the bytes of an axis's length and its two strides


@kernel
def _multiplier(size: int) -> Callable[..., int]:
    """Of the results from `start` to `stop`, in complex numbers of this many bytes. Axes come innermost first."""
    element = F32 if size == 8 else F64

    @taking_words(7)
    def run(ops: LlvmOps, x: Value, y: Value, out: Value, axes: Value, end: Value, start: Value, stop: Value) -> None:
        def axis_at(record: Value) -> list[Value]:
            return [ops.load(record + 8 * field, U64) for field in range(3)]

        def load(place: Value, stride: Value, count: Value) -> Complex:
            def apart() -> list[Value]:
                return [ops.load(place + part * size // 2, element, LANES, stride * size, count) for part in (0, 1)]

            def adjoining() -> list[Value]:
                pairs = ops.load(place, element, 2 * LANES)
                return [ops.shuffle(pairs, range(part, 2 * LANES, 2)) for part in (0, 1)]

            return Complex(*ops.branch((stride != 1) | (count < LANES), apart, adjoining))

        def outward(record: Value, rest: Value, x_row: Value, y_row: Value) -> list[Value]:
            length, x_stride, y_stride = axis_at(record)
            further = rest / length
            offset = (rest - further * length) * size
            return [further, x_row + offset * x_stride, y_row + offset * y_stride]

        width, x_step, y_step = axis_at(axes)

        def multiply_row(row: Value) -> None:
            _, x_row, y_row = ops.loop(axes + _RECORD, end, _RECORD, outward, row, x, y)
            first = row * width
            last = ops.minimum(stop - first, width)

            def multiply_vector(column: Value) -> None:
                count = ops.minimum(last - column, LANES)
                offset = column * size
                z = load(x_row + offset * x_step, x_step, count) * load(y_row + offset * y_step, y_step, count)
                pairs = ops.shuffle(z.real, [k // 2 + k % 2 * LANES for k in range(2 * LANES)], z.imag)
                ops.store_some(out + first * size + offset, pairs, count * 2)

            ops.loop(ops.maximum(start, first) - first, last, LANES, multiply_vector)

        ops.count(start / width, (stop - 1) / width + 1, multiply_row)

    return run


def multiplier(size: int, axes: Sequence[Axis]) -> Callable[[int, int, int], None]:
    """What takes the addresses of two operands, and then of a result that is dense in the order of a walk's axes."""
    run = _multiplier(size)
    table = np.array([(axis.size, *axis.strides[:2]) for axis in reversed(axes)], np.int64)
    total = int(table[:, 0].prod())

    def some(addresses: tuple[int, ...], start: int, stop: int) -> None:
        run((*addresses, address(table), address(table) + table.nbytes, start, stop))

    def multiply(*addresses: int) -> None:
        split(partial(some, addresses), total, thread_count(total))

    return multiply
