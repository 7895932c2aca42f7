"""The first pass for a few rows, which reads each element of the other operand once, where it lies.

The rows lie at X_STRIPS as float64, each padded with −0. The sums lie in the order of (items, rows, columns).
"""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...._arithmetic.formats import Format
from ...._arithmetic.products.plain_sum import unit_key, unit_of
from ...._arithmetic.symbolic import Value
from ..compiler import kernel
from ..elements import Source, load_codes, reals_of
from ..llvm_ops import F64, U64, LlvmOps, lanes_of, traced
from .packing import measure
from .results import Results, plain_writer, size_of
from .strips import KEY, NORM, SIZE, SUMS, X_LINES, X_STRIPS, Y_LINES
from .vectors import LANES, filled, first_lanes, fold_each, load, load_words, multiply_add, whole_vectors

STEPS_ACROSS = 8
_AHEAD = 512


def _row_size(length: Value) -> Value:
    return (whole_vectors(length) + 8) * 8


@kernel
def widener(source: Source) -> Callable[..., int]:
    """Copy and measure `length` elements of each row. Each item gets `height` rows, of which the last may be repeats.

    Returns the fewest bits from a row's unit up to its norm, which are few for whole numbers and one-hot rows.
    """

    @traced
    def widen(ops: LlvmOps, x: Value, work: Value, items: Value, rows: Value, height: Value, *sizes: Value) -> Value:
        length, item_stride, row_stride, stride, fresh = sizes

        def one_item(item: Value, few: Value) -> list[Value]:
            def one_row(row: Value, few: Value) -> list[Value]:
                start, number = x + item * item_stride + ops.minimum(row, rows - 1) * row_stride, item * height + row
                at = work + X_LINES + number * 8

                def step(i: Value, size: Value, key: Value) -> list[Value]:
                    [codes] = ops.branch(
                        (stride != source.size) | (length - i < LANES),
                        lambda: [load_codes(ops, source, start + i * stride, LANES, stride=stride, count=length - i)],
                        lambda: [load_codes(ops, source, start + i * stride, LANES)],
                    )
                    values = ops.select(first_lanes(ops, length - i), reals_of(ops, source.format, codes), -0.0)
                    ops.store(work + X_STRIPS + number * _row_size(length) + i * 8, values)
                    return measure(ops, source, size, key, values)

                size, key = ops.loop(0, length, LANES, step, filled(ops, 0), ops.constant(0, U64, LANES))
                size = ops.fold(size, operator.add) + ops.select(fresh != 0, 0, ops.load(at + SIZE, F64))
                key = ops.maximum(ops.fold(key, ops.maximum), ops.select(fresh != 0, 0, ops.load(at + KEY, U64)))
                for plane, value in ((SIZE, size), (KEY, key), (NORM, ops.sqrt(size))):
                    ops.store(at + plane, value)
                bits = (ops.bits_of(ops.sqrt(size)) - ops.bits_of(unit_of(ops, key))) >> 52
                return [ops.select(size > 0, ops.minimum(bits, few), few)]

            return ops.loop(0, height, 1, one_row, few)

        return ops.loop(0, items, 1, one_item, ops.constant(64, U64))[0]

    return lambda x, work, items, rows, height, length, item_stride, row_stride, stride, fresh: widen(
        x, work, items, rows, height, length, item_stride, row_stride, stride, fresh
    )


class Stream(NamedTuple):
    """What shapes a streaming kernel."""

    source: Source
    along: bool  # whether adjacent elements lie along a column, or across the columns
    height: int
    with_units: bool  # whether to find the columns' units, which nearly doubles the arithmetic


class _Item:
    """One item of a batch. A state is a vector for each row's sums, one of squares, and perhaps one of keys."""

    def __init__(self, ops: LlvmOps, spec: Stream, work: Value, item: Value, columns: Value, length: Value) -> None:
        self.ops, self.spec = ops, spec
        numbers, width = [item * spec.height + row for row in range(spec.height)], whole_vectors(columns)
        self.rows = [work + X_STRIPS + number * _row_size(length) for number in numbers]
        measures = work + Y_LINES + item * width * 8
        self._places = [*(work + SUMS + number * width * 8 for number in numbers), measures + SIZE, measures + KEY]
        self.empty = [*[filled(ops, -0.0)] * spec.height, filled(ops, 0)]
        self.empty += [ops.constant(0, U64, LANES)] * spec.with_units
        self.combiners = [*[operator.add] * (spec.height + 1), ops.maximum][: len(self.empty)]

    def add(self, state: Sequence[Value], elements: Sequence[Value], values: Value) -> list[Value]:
        ops = self.ops
        sums = [multiply_add(ops, x, values, old) for x, old in zip([*elements, values], state, strict=False)]
        return [*sums, *(ops.maximum(key, unit_key(ops, values)) for key in state[len(sums) :])]

    def keep(self, column: Value, state: Sequence[Value]) -> None:
        ops = self.ops
        for place, combine, x in zip(self._places, self.combiners, state, strict=False):
            at = place + column * 8
            ops.store(at, combine(ops.load(at, x.raw.type.element, lanes_of(x)), x))

    def clear(self, columns: Value, fresh: Value) -> None:
        """Without units, a key of all ones stands for a unit of zero."""
        ops = self.ops
        starts = self.empty if self.spec.with_units else [*self.empty, ops.constant(-1, U64, LANES)]
        for index, (place, x) in enumerate(zip(self._places, starts, strict=True)):
            count = columns if index < self.spec.height else columns * fresh
            ops.loop(0, count, LANES, lambda column, place=place, x=x: ops.store(place + column * 8, x))


def _along(ops: LlvmOps, item: _Item, y: Value, columns: Value, length: Value, column_stride: Value) -> None:
    source, parts = item.spec.source, len(item.empty)
    together = 4 if LANES == 8 or parts <= 3 else 2

    def some_columns(column: Value) -> None:
        starts = [y + ops.minimum(column + i, columns - 1) * column_stride for i in range(together)]

        def step(i: Value, state: Sequence[Value], read: Callable[[Value], Value]) -> list[Value]:
            elements, places = [load(ops, row + i * 8) for row in item.rows], [at + i * source.size for at in starts]
            return [x for n, at in enumerate(places) for x in item.add(state[n * parts :][:parts], elements, read(at))]

        def whole(at: Value) -> Value:
            ops.prefetch(at + ahead)
            return reals_of(ops, source.format, load_codes(ops, source, at, LANES))

        def partial(at: Value) -> Value:
            return reals_of(ops, source.format, load_words(ops, at, source.size, first_lanes(ops, length - most)))

        # The next columns are fetched meanwhile, or if these are short, the ones after them.
        ahead = column_stride * ops.select(length * source.size > 2 * _AHEAD, ops.constant(together, U64), 2 * together)
        most = length & -LANES
        state = ops.loop(0, most, LANES, lambda i, *state: step(i, state, whole), *item.empty * together)
        state = ops.branch(most != length, lambda: step(most, state, partial), lambda: state)
        item.keep(column, [fold_each(ops, state[n::parts], combine) for n, combine in enumerate(item.combiners)])

    ops.loop(0, columns, together, some_columns)


def _across(ops: LlvmOps, item: _Item, y: Value, columns: Value, length: Value, stride: Value) -> None:
    source = item.spec.source

    def some_steps(first: Value) -> None:
        def step(i: Value, column: Value, state: Sequence[Value], read: Callable[[Value], Value]) -> list[Value]:
            at, elements = y + i * stride + column * source.size, [ops.load(row + i * 8, F64) for row in item.rows]
            ops.prefetch(at + ahead)
            return item.add(state, elements, reals_of(ops, source.format, read(at)))

        def whole(column: Value) -> None:
            state = item.empty
            for i in range(STEPS_ACROSS):
                state = step(first + i, column, state, lambda at: load_codes(ops, source, at, LANES))
            item.keep(column, state)

        def partial(column: Value) -> None:
            def one(i: Value, *state: Value) -> list[Value]:
                return step(i, column, state, lambda at: load_words(ops, at, source.size, mask))

            mask = first_lanes(ops, columns - column)
            item.keep(column, ops.loop(first, ops.minimum(first + STEPS_ACROSS, length), 1, one, *item.empty))

        ahead = ops.select(columns * source.size > 4 * _AHEAD, _AHEAD // 2, stride * STEPS_ACROSS)
        most = ops.select(length - first < STEPS_ACROSS, 0, columns & -LANES)
        ops.loop(0, most, LANES, whole)
        ops.loop(most, columns, LANES, partial)

    ops.loop(0, length, STEPS_ACROSS, some_steps)


@kernel
def streamer(spec: Stream) -> Callable[..., int]:
    """Sum `length` steps, and add them to the columns' measures, which start again if they are `fresh`.
    `stride` is that of the axis along which elements are not adjacent."""

    @traced
    def stream(ops: LlvmOps, y: Value, work: Value, items: Value, columns: Value, length: Value, *rest: Value) -> None:
        item_stride, stride, fresh = rest

        def one_item(number: Value) -> None:
            item = _Item(ops, spec, work, number, columns, length)
            item.clear(columns, fresh)
            (_along if spec.along else _across)(ops, item, y + number * item_stride, columns, length, stride)

        ops.loop(0, items, 1, one_item)

    return lambda y, work, items, columns, length, item_stride, stride, fresh: stream(
        y, work, items, columns, length, item_stride, stride, fresh
    )


@kernel
def finisher(target: Format) -> Callable[..., int]:
    """Round and write the sums, in which a product has met at most this many `additions`."""

    @traced
    def finish(ops: LlvmOps, work: Value, out: Value, items: Value, rows: Value, columns: Value, *rest: Value) -> None:
        item_stride, row_stride, column_stride, height, additions = rest
        width = whole_vectors(columns)

        def one_vector(item: Value, column: Value) -> None:
            measures = work + Y_LINES + (item * width + column) * 8
            ops.store(measures + NORM, ops.sqrt(load(ops, measures + SIZE)))
            write = plain_writer(ops, target, work, measures, additions)

            def one_row(row: Value) -> None:
                number, at = item * height + row, out + item * item_stride + row * row_stride + column * column_stride
                results = Results(ops, at, columns - column, size_of(target), column_stride)
                write(load(ops, work + SUMS + (number * width + column) * 8), work + X_LINES + number * 8, results)

            ops.loop(0, rows, 1, one_row)

        ops.loop(0, items, 1, lambda item: ops.loop(0, columns, LANES, lambda column: one_vector(item, column)))

    return lambda work, out, items, rows, columns, item_stride, row_stride, column_stride, height, additions: finish(
        work, out, items, rows, columns, item_stride, row_stride, column_stride, height, additions
    )
