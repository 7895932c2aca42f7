"""Kernels that copy an operand of any dtype and strides into strips, and measure its lines on the way."""

from collections.abc import Callable, Sequence

from ...._arithmetic.products.offset_sum import LARGEST, SMALLEST_UNIT, WINDOW
from ...._arithmetic.products.plain_sum import unit_key, unit_of
from ...._arithmetic.summation import scaling
from ...._arithmetic.symbolic import Value
from ..compiler import kernel
from ..elements import Source, load_codes, reals_of
from ..llvm_ops import U64, LlvmOps, traced
from .strips import KEY, NORM, SHIFT, SIZE, strip_size
from .vectors import (
    LANES,
    VECTOR,
    either,
    filled,
    first_lanes,
    load,
    load_words,
    multiply_add,
    prefetch_far,
    whole_vectors,
)


def layout_of(source: Source, line_stride: int, stride: int) -> str:
    """Whether adjacent elements lie "along" a line, or "across" the lines; or neither, which is "strided"."""
    if source.swapped:
        return "strided"
    return "along" if stride == source.size else "across" if line_stride == source.size else "strided"


def measure(ops: LlvmOps, source: Source, size: Value, key: Value, x: Value) -> list[Value]:
    """The SIZE and KEY of some lines, after one more element of each."""
    if source.wide:
        size = ops.select((ops.abs(x) > size) & (ops.abs(x) < float("inf")), ops.abs(x), size)
    else:
        size = multiply_add(ops, x, x, size)
    return [size, ops.maximum(key, unit_key(ops, x))]


@kernel
def packer(source: Source, layout: str) -> Callable[..., int]:
    """Pack `length` elements of some lines of each item of a batch, and say whether any line needs scaling.

    The lines' measures go to the planes at `measures`. Unless `fresh`, they take in what is there already.
    """

    @traced
    def pack(ops: LlvmOps, x: Value, strips: Value, measures: Value, *sizes: Value) -> Value:
        items, lines, length, item_stride, line_stride, stride, fresh = sizes
        padded, size_of_strip = whole_vectors(lines), strip_size(length)

        def copy(strip: Value, step: Value, codes: Value, state: Sequence[Value]) -> list[Value]:
            values = reals_of(ops, source.format, codes)
            ops.store(strip + step * VECTOR, values)
            return measure(ops, source, state[0], state[1], values)

        def one_item(item: Value) -> None:
            start = x + item * item_stride

            def update(line: Value, body: Callable[..., Sequence[Value]]) -> None:
                """Do `size, key = body(first element, strip, size, key)` for the strip that starts at this line."""
                number = item * padded + line
                at, strip = measures + number * 8, strips + (number >> (LANES.bit_length() - 1)) * size_of_strip
                size, key = body(
                    start + line * line_stride, strip, load(ops, at + SIZE), ops.load(at + KEY, U64, LANES)
                )
                ops.store(at + SIZE, size)
                ops.store(at + KEY, key)

            def along(line: Value) -> None:
                offsets = [ops.minimum(lines - line - 1, i) * line_stride for i in range(LANES)]

                def body(first: Value, strip: Value, *state: Value) -> Sequence[Value]:
                    def square(step: Value, *state: Value) -> Sequence[Value]:
                        places, mask = (
                            [first + step * source.size + i for i in offsets],
                            first_lanes(ops, length - step),
                        )
                        for place in places:
                            prefetch_far(ops, place + line_stride * LANES)
                        rows = ops.branch(
                            length - step < LANES,
                            lambda: [load_words(ops, place, source.size, mask) for place in places],
                            lambda: [load_codes(ops, source, place, LANES) for place in places],
                        )
                        for i, codes in enumerate(ops.transpose(rows)):
                            state = tuple(copy(strip, step + i, codes, state))
                        return state

                    return ops.loop(0, length, LANES, square, *state)

                update(line, body)

            def some_steps(begin: Value) -> None:
                end = ops.minimum(begin + 16, length)

                def one_strip(line: Value, read: Callable[[Value], Value]) -> None:
                    def body(first: Value, strip: Value, *state: Value) -> Sequence[Value]:
                        def one(step: Value, *state: Value) -> Sequence[Value]:
                            prefetch_far(ops, first + (step + 16) * stride)
                            return copy(strip, step, read(first + step * stride), state)

                        return ops.loop(begin, end, 1, one, *state)

                    update(line, body)

                def across(line: Value) -> None:
                    mask = first_lanes(ops, lines - line)
                    either(
                        ops,
                        lines - line < LANES,
                        lambda: one_strip(line, lambda at: load_words(ops, at, source.size, mask)),
                        lambda: one_strip(line, lambda at: load_codes(ops, source, at, LANES)),
                    )

                def strided(line: Value) -> None:
                    one_strip(
                        line, lambda at: load_codes(ops, source, at, LANES, stride=line_stride, count=lines - line)
                    )

                ops.loop(0, lines, LANES, across if layout == "across" else strided)

            if layout == "along":
                ops.loop(0, lines, LANES, along)
            else:
                ops.loop(0, length, 16, some_steps)

        def clear(line: Value) -> None:
            for plane in (SIZE, KEY):
                ops.store(measures + line * 8 + plane, filled(ops, 0))

        def conclude(line: Value, extreme: Value) -> list[Value]:
            at = measures + line * 8
            size = load(ops, at + SIZE)
            if not source.wide:
                ops.store(at + NORM, ops.sqrt(size))
                return [extreme]
            unit = unit_of(ops, ops.load(at + KEY, U64, LANES))
            return [extreme | ops.any((size > LARGEST) | (unit < SMALLEST_UNIT))]

        ops.loop(0, items * padded * fresh, LANES, clear)
        ops.loop(0, items, 1, one_item)
        return ops.loop(0, items * padded, LANES, conclude, items != items)[0]

    def run(
        x: int,
        strips: int,
        measures: int,
        items: int,
        lines: int,
        length: int,
        item_stride: int,
        line_stride: int,
        stride: int,
        fresh: int,
    ) -> int:
        return pack(x, strips, measures, items, lines, length, item_stride, line_stride, stride, fresh)

    return run


@kernel
def scaler() -> Callable[..., int]:
    """Multiply the lines in some strips by their SHIFTs, and find their KEYs again."""

    @traced
    def scale(ops: LlvmOps, strips: Value, measures: Value, count: Value, length: Value) -> None:
        def one_strip(number: Value) -> None:
            at, strip = measures + number * VECTOR, strips + number * strip_size(length)
            shift = ops.load(at + SHIFT, U64, LANES)

            def step(offset: Value, key: Value) -> list[Value]:
                x = scaling.scale(ops, load(ops, strip + offset), shift, WINDOW.floor)
                ops.store(strip + offset, x)
                return [ops.maximum(key, unit_key(ops, x))]

            ops.store(at + KEY, ops.loop(0, length * VECTOR, VECTOR, step, shift & 0)[0])

        ops.loop(0, count, 1, one_strip)

    return lambda strips, measures, count, length: scale(strips, measures, count, length)
