"""The kernel of the first pass: plain sums over tiles of one strip of rows and three of columns, in registers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...._arithmetic.formats import Format
from ...._arithmetic.ops import Word
from ...._arithmetic.symbolic import Value
from ..compiler import kernel
from ..llvm_ops import F64, LlvmOps
from ..records import taking
from .results import Results, plain_writer, size_of
from .strips import X_LINES, X_STRIPS, strip_size
from .vectors import LANES, VECTOR, either, filled, load, multiply_add, prefetch_far, when, whole_vectors

STRIPS = 3
WIDTH = STRIPS * LANES
_SQUARE = LANES * VECTOR  # the bytes of the sums of one strip by one
_AHEAD = 512


def plain_sums(
    ops: LlvmOps, x: Value, ys: Sequence[Value], length: Value, hint: Callable[[Value], None] | None = None
) -> list[Value]:
    """For each of the strips `ys`, and each line of the strip `x`, a vector of sums of products."""

    def step(offset: Value, *sums: Value) -> list[Value]:
        columns, updated = [load(ops, y + offset) for y in ys], list(sums)
        for row in range(LANES):
            element = ops.splat(ops.load(x + offset + 8 * row, F64), LANES)
            for strip, column in enumerate(columns):
                updated[strip * LANES + row] = multiply_add(ops, element, column, sums[strip * LANES + row])
        return updated

    def four_steps(offset: Value, *sums: Value) -> Sequence[Value]:
        if hint:
            hint(offset)
        for ahead in range(0, 4 * VECTOR, VECTOR):
            for strip in () if ahead % 64 else ys:
                ops.prefetch(strip + offset + (ahead + _AHEAD))
            sums = tuple(step(offset + ahead, *sums))
        return sums

    sums, most = [filled(ops, -0.0)] * (LANES * len(ys)), (length & (-4 if hint else 0)) * VECTOR
    if hint:
        sums = ops.loop(0, most, 4 * VECTOR, four_steps, *sums)
    return ops.loop(most, length * VECTOR, VECTOR, step, *sums)


class Job(NamedTuple):
    """The product of the packed rows and columns, over `length` steps.

    Attributes:
        strips, measures: The addresses of the first column's.
        sums: The address of the sums of earlier steps. They are added to, unless these steps are the `first`.
        additions: Zero, unless these steps are the last. Then it is the most that any product has met, and the results
            are rounded and written.
    """

    work: Word
    strips: Word
    measures: Word
    sums: Word
    out: Word
    items: Word
    rows: Word
    columns: Word
    length: Word
    item_stride: Word
    row_stride: Word
    first: Word
    additions: Word


@kernel
def multiplier(target: Format) -> Callable[..., int]:
    size = size_of(target)

    @taking(Job)
    def multiply(ops: LlvmOps, job: Job) -> None:
        work, strips, measures, sums, out, *sizes = job
        items, rows, columns, length, item_stride, row_stride, first, additions = sizes
        stride = strip_size(length)
        last = additions != 0
        advance = ops.select(last & (first != 0), first & 0, _SQUARE)

        def strip(base: Value, number: Value) -> Value:
            return base + (number >> (LANES.bit_length() - 1)) * stride

        def keep(at: Value, new: Sequence[Value]) -> None:
            def store(adding: bool) -> None:
                for index, x in enumerate(new):
                    ops.store(at + index * VECTOR, x + load(ops, at + index * VECTOR) if adding else x)

            either(ops, first != 0, lambda: store(False), lambda: store(True))

        def one_item(item: Value, sums: Value) -> list[Value]:
            def one_strip(row: Value, sums: Value) -> list[Value]:
                x_line, height = item * whole_vectors(rows) + row, ops.minimum(rows - row, LANES)
                x, corner = strip(work + X_STRIPS, x_line), out + item * item_stride + row * row_stride

                def one_tile(column: Value, sums: Value) -> list[Value]:
                    y_line, width = item * whole_vectors(columns) + column, ops.minimum(columns - column, WIDTH)
                    y = strip(strips, y_line)

                    def hint(offset: Value) -> None:
                        """Fetch this tile's sums, and a share of the next strip of rows."""
                        ops.prefetch(sums + ops.minimum(offset >> 3, STRIPS * _SQUARE - 1))
                        prefetch_far(ops, x + stride + ((column * length) >> 2) + (offset >> 3))

                    def whole() -> None:
                        keep(sums, plain_sums(ops, x, [y + stride * i for i in range(STRIPS)], length, hint))

                    def narrow(lane: Value) -> None:
                        keep(sums + lane * VECTOR, plain_sums(ops, x, [strip(strips, y_line + lane)], length))

                    def fetch_results(i: Value) -> None:
                        for offset in range(0, WIDTH * size, 64):
                            ops.prefetch(corner + i * row_stride + (column + WIDTH) * size - (offset + 1))

                    def write_strip(lane: Value) -> None:
                        write = plain_writer(ops, target, work, measures + (y_line + lane) * 8, additions)

                        def one_row(i: Value) -> None:
                            results = Results(ops, corner + i * row_stride + (column + lane) * size, width - lane, size)
                            write(load(ops, sums + (lane + i) * VECTOR), work + X_LINES + (x_line + i) * 8, results)

                        ops.loop(0, height, 1, one_row)

                    when(ops, last, lambda: ops.loop(0, height, 1, fetch_results))
                    either(ops, width > WIDTH - LANES, whole, lambda: ops.loop(0, width, LANES, narrow))
                    when(ops, last, lambda: ops.loop(0, width, LANES, write_strip))
                    return [sums + (whole_vectors(width) >> (LANES.bit_length() - 1)) * advance]

                return ops.loop(0, columns, WIDTH, one_tile, sums)

            return ops.loop(0, rows, LANES, one_strip, sums)

        ops.loop(0, items, 1, one_item, sums)

    return multiply
