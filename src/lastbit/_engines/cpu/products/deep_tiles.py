"""The kernels of the deeper passes, over tiles of one strip by one.

The sums of a row of a tile are an `Expansion` of four vectors. They lie in the order of (items, rows, strips).
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import or_

from ...._arithmetic.formats import Format
from ...._arithmetic.products import offset_sum
from ...._arithmetic.products.offset_sum import WINDOW, Expansion
from ...._arithmetic.products.plain_sum import is_exact, unit_of
from ...._arithmetic.symbolic import Value
from ..compiler import kernel
from ..llvm_ops import F64, U64, LlvmOps, traced
from .results import Results, size_of
from .strips import KEY, NORM, SHIFT, SUMS, X_LINES, X_SIZES, X_STRIPS, Y_LINES, Y_SIZES, Y_STRIPS, strip_size
from .tiles import plain_sums
from .vectors import LANES, VECTOR, either, filled, first_lanes, load, when, whole_vectors

# The radius of a result that is not wanted.
UNWANTED = -1.0


def _load_sums(ops: LlvmOps, at: Value) -> Expansion:
    return Expansion(*(load(ops, at + part * VECTOR) for part in range(4)))


def _store_sums(ops: LlvmOps, at: Value, sums: Sequence[Value]) -> None:
    for part, x in enumerate(sums):
        ops.store(at + part * VECTOR, x)


def _each_vector(
    ops: LlvmOps, work: Value, out: Value, sizes: Sequence[Value], size: int, body: Callable[..., None]
) -> None:
    """Do `body(results, address of their sums, their row's number, their first column's number)` over a block."""
    items, rows, columns, item_stride, row_stride, column_stride = sizes

    def one_item(item: Value) -> None:
        def one_row(row: Value) -> None:
            def one_vector(column: Value) -> None:
                at = out + item * item_stride + row * row_stride + column * column_stride
                sums = work + SUMS + ((item * rows + row) * whole_vectors(columns) + column) * 32
                lines = item * whole_vectors(rows) + row, item * whole_vectors(columns) + column
                body(Results(ops, at, columns - column, size, column_stride), sums, *lines)

            ops.loop(0, columns, LANES, one_vector)

        ops.loop(0, rows, 1, one_row)

    ops.loop(0, items, 1, one_item)


@kernel
def starter(size: int) -> Callable[..., int]:
    """Clear a block's sums. The results that are wanted are those marked as in doubt, or all if `size` is zero.

    No pass leaves a sum of nothing but −0 in doubt, so only the first need start from there.
    """

    @traced
    def start(ops: LlvmOps, work: Value, out: Value, *sizes: Value) -> None:
        def clear(results: Results, sums: Value, *lines: Value) -> None:
            wanted = results.load() == -1 if size else first_lanes(ops, results.width)
            zero = filled(ops, 0)
            _store_sums(
                ops, sums, [zero if size else filled(ops, -0.0), zero, zero, ops.select(wanted, zero, UNWANTED)]
            )

        _each_vector(ops, work, out, sizes, size, clear)

    return lambda work, out, items, rows, columns, item_stride, row_stride, column_stride: start(
        work, out, items, rows, columns, item_stride, row_stride, column_stride
    )


@kernel
def accumulator(depth: int, few_bits: bool) -> Callable[..., int]:
    """Add `length` steps to a block's sums, for the packed columns, which start at `first` of `all_columns`.

    A tile in which no wanted result has a product but zero costs only the sum of its sizes. With `few_bits`, the
    operands are so narrow that many tiles' plain sums are exact, and those cost no more than that.
    """

    @traced
    def add(ops: LlvmOps, work: Value, items: Value, rows: Value, columns: Value, length: Value, *rest: Value) -> None:
        first, all_columns, scaled = rest
        stride, count, row_stride = strip_size(length), ops.to_float(length, F64, True), whole_vectors(all_columns) * 32
        scratch = ops.scratch((depth + 2) * LANES * VECTOR)

        def strip(base: int, number: Value) -> Value:
            return work + base + (number >> (LANES.bit_length() - 1)) * stride

        def copy_sizes(source: Value, target: Value) -> None:
            ops.loop(0, length * VECTOR, VECTOR, lambda i: ops.store(target + i, ops.abs(load(ops, source + i))))

        def add_to(at: Value, total: Value) -> None:
            ops.store(at, load(ops, at) + total)

        def one_tile(x_line: Value, y_line: Value, sums: Value, height: Value) -> None:
            x, y = strip(X_STRIPS, x_line), strip(Y_STRIPS, y_line)
            places = [sums + ops.minimum(height - 1, row) * row_stride for row in range(LANES)]
            wanted = [load(ops, place + 3 * VECTOR) != UNWANTED for place in places]

            def anywhere(masks: Sequence[Value]) -> Value:
                return ops.any(reduce(or_, (mask & own for mask, own in zip(masks, wanted, strict=True))))

            def step(offset: Value, *state: Value) -> list[Value]:
                column = load(ops, y + offset)
                rows = [(state[row * (depth + 1) :][: depth + 1], x + offset + 8 * row) for row in range(LANES)]
                return [new for old, at in rows for new in offset_sum.step(ops, old, ops.load(at, F64), column)]

            def one_row(row: Value) -> None:
                *running, sizes = (load(ops, scratch + (row * (depth + 2) + i) * VECTOR) for i in range(depth + 2))
                x_unit = unit_of(ops, ops.load(work + X_LINES + KEY + (x_line + row) * 8, U64))
                y_unit = unit_of(ops, ops.load(work + Y_LINES + KEY + (first + y_line) * 8, U64, LANES))
                raised = ((y_unit <= 2.0**WINDOW.floor) | (x_unit <= 2.0**WINDOW.floor)) & (scaled != 0)
                old = _load_sums(ops, sums + row * row_stride)
                new = offset_sum.add_block(ops, old, running, sizes, count, x_unit * y_unit, raised)
                radius = ops.select(old.radius == UNWANTED, old.radius, new.radius)
                _store_sums(ops, sums + row * row_stride, new._replace(radius=radius))

            def add_products() -> None:
                sizes = plain_sums(ops, work + X_SIZES, [strip(Y_SIZES, y_line)], length)

                def in_depth() -> None:
                    for row, own in enumerate(sizes):
                        ops.store(scratch + (row * (depth + 2) + depth + 1) * VECTOR, own)
                    state = [running for own in sizes for running in offset_sum.start(ops, depth, own, count)]
                    for index, running in enumerate(ops.loop(0, length * VECTOR, VECTOR, step, *state)):
                        ops.store(scratch + (index + index // (depth + 1)) * VECTOR, running)
                    ops.loop(0, height, 1, one_row)

                def signs_of_zeros() -> None:
                    for row, total in enumerate(plain_sums(ops, x, [y], length)):
                        when(ops, height > row, partial(add_to, places[row], total))

                def only_zeros() -> None:
                    when(ops, anywhere([ops.bits_of(load(ops, at)) == 1 << 63 for at in places]), signs_of_zeros)

                ops.branch(~anywhere([own != 0 for own in sizes]), only_zeros, in_depth)

            def may_round() -> Value:
                """By the lines' norms. An infinity or NaN counts too."""
                y_at = work + Y_LINES + (first + y_line) * 8
                y_norm = load(ops, y_at + NORM)
                y_unit = unit_of(ops, ops.load(y_at + KEY, U64, LANES))
                masks = []
                for row in range(LANES):
                    x_at = work + X_LINES + (x_line + ops.minimum(height - 1, row)) * 8
                    x_unit = unit_of(ops, ops.load(x_at + KEY, U64))
                    masks.append(~is_exact(y_norm * ops.load(x_at + NORM, F64), y_unit * x_unit))
                return anywhere(masks)

            def add_plain_sums() -> None:
                for row, total in enumerate(plain_sums(ops, x, [y], length)):
                    ops.store(scratch + row * VECTOR, total)

                def add_row(row: Value) -> None:
                    old = _load_sums(ops, sums + row * row_stride)
                    new = old.add(ops, [load(ops, scratch + row * VECTOR)], filled(ops, 0))
                    radius = ops.select(old.radius == UNWANTED, old.radius, new.radius)
                    _store_sums(ops, sums + row * row_stride, new._replace(radius=radius))

                ops.loop(0, height, 1, add_row)

            def add_few_bits() -> None:
                either(ops, may_round(), add_products, add_plain_sums)

            when(ops, anywhere(wanted), add_few_bits if few_bits else add_products)

        def one_item(item: Value) -> None:
            def one_strip(row: Value) -> None:
                x_line, y_line = item * whole_vectors(rows) + row, item * whole_vectors(columns)
                sums, height = (
                    work + SUMS + (item * rows + row) * row_stride + first * 32,
                    ops.minimum(rows - row, LANES),
                )
                copy_sizes(strip(X_STRIPS, x_line), work + X_SIZES)
                ops.loop(0, columns, LANES, lambda i: one_tile(x_line, y_line + i, sums + i * 32, height))

            ops.loop(0, rows, LANES, one_strip)

        ops.loop(0, items * whole_vectors(columns), LANES, lambda i: copy_sizes(strip(Y_STRIPS, i), strip(Y_SIZES, i)))
        ops.loop(0, items, 1, one_item)

    return lambda work, items, rows, columns, length, first, all_columns, scaled: add(
        work, items, rows, columns, length, first, all_columns, scaled
    )


@kernel
def finisher(target: Format, scaled: bool) -> Callable[..., int]:
    """Round and write the wanted results of a block."""

    @traced
    def finish(ops: LlvmOps, work: Value, out: Value, *sizes: Value) -> None:
        def one(results: Results, at: Value, x_line: Value, y_line: Value) -> None:
            sums = _load_sums(ops, at)
            unwanted = sums.radius == UNWANTED

            def write() -> None:
                shifts = ops.load(work + Y_LINES + SHIFT + y_line * 8, U64, LANES)
                exponent = 0 - shifts - ops.load(work + X_LINES + SHIFT + x_line * 8, U64) if scaled else None
                codes, certain = sums.round(ops, target, exponent)
                codes = results.mark(work, codes, certain | unwanted)
                [codes] = ops.branch(
                    ops.any(unwanted), lambda: [ops.select(unwanted, results.load(), codes)], lambda: [codes]
                )
                results.store(codes)

            when(ops, ops.any(~unwanted), write)

        _each_vector(ops, work, out, sizes, size_of(target), one)

    return lambda work, out, items, rows, columns, item_stride, row_stride, column_stride: finish(
        work, out, items, rows, columns, item_stride, row_stride, column_stride
    )
