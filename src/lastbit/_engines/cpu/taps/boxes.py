"""Emits the copies between images and boxes, and the loop over the units of work."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from ...._arithmetic.casts.sixteen_bits import round_float32
from ...._arithmetic.formats import FLOATS
from ...._arithmetic.formulas.steps import from_code
from ...._arithmetic.products.window_sum import Extent
from ...._arithmetic.summation import error_bounds
from ...._arithmetic.summation.error_bounds import Ball
from ...._arithmetic.symbolic import Value
from ..llvm_ops import F32, F64, U32, U64, LlvmOps, word_type
from .tiles import DOUBLES, LANES, RANK, SINGLES, Batch, Box, Planes, Span, Task, Tiles
from .window_plans import RUNS, Phase, Schedule, Table

R = TypeVar("R")
_AHEAD = 256  # bytes, in each channel's row
_POSITIONS_AHEAD = 32  # with channels last


def load_record(ops: LlvmOps, kind: type[R], table: Value, index: Value | int) -> R:
    """One of a table's NamedTuples of words."""
    count = len(kind._fields)  # type: ignore[attr-defined]
    return kind(*(ops.load(table + (index * count + field) * 8, U64) for field in range(count)))


def load_phase(ops: LlvmOps, schedule: Schedule, index: Value | int) -> Phase:
    count = 2 + len(RUNS)
    results, taps, *runs = (load_record(ops, Table, schedule.phases, index * count + i) for i in range(count))
    return Phase(results, taps, tuple(runs))


def divided(a: Value, b: Value) -> tuple[Value, Value]:
    quotient = a / b
    return quotient, a - quotient * b


def multiply_add(ops: LlvmOps, a: Value, b: Value, c: Value) -> Value:
    """Fused only if the CPU can, so it is for float64 products that are exact."""
    return Value(ops, ops.call(f"llvm.fmuladd.v{LANES}f64", c.raw.type, a.raw, b.raw, c.raw))


def careful_sum(ops: LlvmOps, start: Value | int, stop: Value, term: Callable[[Value], Value], ball: Ball) -> Ball:
    """Add some float64 terms to a ball, and keep their errors."""
    return Ball(*ops.count(start, stop, lambda i, *parts: error_bounds.add(ops, Ball(*parts), term(i)), *ball))


def empty_ball(ops: LlvmOps) -> Ball:
    zero = ops.constant(0, F64, LANES)
    return Ball(zero, zero, zero)


def empty_extent(ops: LlvmOps) -> Extent:
    return Extent(ops.constant(0, U32, LANES), ops.constant(-1, U32, LANES), ops.constant(0, F64, LANES))


def narrowed(ops: LlvmOps, dtype: str, x: Value) -> Value:
    """The codes nearest some float32s."""
    if dtype == "float32":
        return ops.bits_of(x)
    return ops.resize(ops.select(x != x, FLOATS[dtype]._nan_code, round_float32(ops, dtype, x)[0]), 16)


class Unit(NamedTuple):
    """A tile of a block of LANES channels, in one image. The last block may have fewer."""

    image: Value
    block: Value
    lanes: Value
    source: list[Span]
    target: list[Span]

    @classmethod
    def at(cls, ops: LlvmOps, batch: Batch, tiles: Tiles, image: Value, block: Value, tile: Value) -> "Unit":
        spans = [load_record(ops, Span, tiles.address, tile * (2 * RANK) + i) for i in range(2 * RANK)]
        return cls(image, block, ops.minimum(batch.channels - block * LANES, LANES), spans[:RANK], spans[RANK:])


class Boxes:
    """A kernel's access to images of one dtype."""

    def __init__(self, ops: LlvmOps, dtype: str, task: Task) -> None:
        self._ops = ops
        self._dtype = dtype
        self._task = task
        self._code = word_type(FLOATS[dtype].bits)
        self.itemsize = FLOATS[dtype].bits // 8
        # A square on its way between the two orders.
        square = ops.scratch(LANES * SINGLES)
        self._square = square
        self._square_rows = [square + row * SINGLES for row in range(LANES)]

    def each_unit(self, batch: Batch, tiles: Tiles, source: Planes, body: Callable[[Unit], None]) -> None:
        """In the order of the source's memory."""
        ops = self._ops
        blocks = (batch.channels + (LANES - 1)) / LANES
        channels_last = source.channel == self.itemsize

        def one(index: Value) -> None:
            image, rest = divided(index, blocks * tiles.length)
            outer, inner = divided(rest, ops.select(channels_last, blocks, tiles.length))
            block = ops.select(channels_last, inner, outer)
            tile = ops.select(channels_last, outer, inner)
            body(Unit.at(ops, batch, tiles, image, block, tile))

        ops.count(self._task.start, self._task.stop, one)

    def value_at(self, address: Value) -> Value:
        return from_code(self._ops, self._dtype, self._ops.load(address, self._code))

    def _load(self, address: Value, count: Value) -> Value:
        return from_code(self._ops, self._dtype, self._ops.load_padded(address, self._code, LANES, count))

    def _store(self, address: Value, x: Value, count: Value) -> None:
        self._ops.store_some(address, narrowed(self._ops, self._dtype, x), count)

    def each_row(self, spans: Sequence[Span], body: Callable[..., Any], *state: Value) -> list[Value]:
        """Do `state = body(z, y, *state)`, counted from the first row that is in the image."""
        ops = self._ops

        def slab(z: Value, *state: Value) -> list[Value]:
            return ops.count(0, spans[1].length, lambda y, *state: body(z, y, *state), *state)

        return ops.count(0, spans[0].length, slab, *state)

    def in_box(self, box: Box, size: int, spans: Sequence[Span], z: Value, y: Value) -> Value:
        """The address of a row's first position that is in the image."""
        depth, height, width = spans
        row = (depth.skipped + z) * box.height + height.skipped + y
        return self._task.scratch + box.offset + (row * box.width + width.skipped) * size

    @staticmethod
    def _in_image(planes: Planes, unit: Unit, spans: Sequence[Span], z: Value, y: Value) -> Value:
        depth, height, width = spans
        block = planes.address + unit.image * planes.image + unit.block * LANES * planes.channel
        row = (depth.first + z) * planes.depth + (height.first + y) * planes.height
        return block + row + width.first * planes.width

    def read(self, planes: Planes, unit: Unit, spans: Sequence[Span], box: Box, size: int) -> Extent:
        """Copy a tile into a box of SINGLES or DOUBLES. Up to LANES positions after each row may become zero."""
        ops = self._ops
        length = spans[-1].length

        def keep(address: Value, x: Value, extent: Sequence[Value]) -> Extent:
            ops.store(address, ops.to_float64(x) if size == DOUBLES else x)
            return Extent(*extent).add(ops, x)

        def row(z: Value, y: Value, *extent: Value) -> list[Value]:
            source = self._in_image(planes, unit, spans, z, y)
            target = self.in_box(box, size, spans, z, y)

            def position(x: Value, *extent: Value) -> Extent:
                address = source + x * planes.width
                ops.prefetch(address + planes.width * _POSITIONS_AHEAD)
                return keep(target + x * size, self._load(address, unit.lanes), extent)

            def square(x: Value, *extent: Value) -> Sequence[Value]:
                def channel(lane: Value) -> None:
                    address = source + x * self.itemsize + lane * planes.channel
                    ops.prefetch(address + _AHEAD)
                    ops.store(self._square + lane * SINGLES, self._load(address, length - x))

                ops.count(0, unit.lanes, channel)
                for i, column in enumerate(ops.transpose([ops.load(at, F32, LANES) for at in self._square_rows])):
                    extent = keep(target + x * size + i * size, column, extent)
                return extent

            return ops.branch(
                planes.channel == self.itemsize,
                lambda: ops.count(0, length, position, *extent),
                lambda: ops.loop(0, length, LANES, square, *extent),
            )

        zero = ops.constant(0, F32, LANES)
        ops.count(unit.lanes, ops.constant(LANES, U64), lambda lane: ops.store(self._square + lane * SINGLES, zero))
        return Extent(*self.each_row(spans, row, *empty_extent(ops)))

    def pad(self, spans: Sequence[Span], box: Box, size: int) -> None:
        """Fill with zeros the positions that lie outside the image."""
        ops = self._ops
        zero = ops.constant(0, F64 if size == DOUBLES else F32, LANES)
        start = self._task.scratch + box.offset

        def clear(first: Value, stop: Value) -> None:
            ops.loop(first, stop, size, lambda address: ops.store(address, zero))

        def up_to_row(z: Value, y: Value, done: Value) -> list[Value]:
            row = self.in_box(box, size, spans, z, y)
            clear(done, row)
            return [row + spans[-1].length * size]

        [done] = self.each_row(spans, up_to_row, start)
        clear(done, start + box.depth * box.height * box.width * size)

    def divide(self, divisors: Planes, unit: Unit, spans: Sequence[Span], box: Box) -> None:
        """Divide each position of a box of SINGLES by its float32, unless there are NO_PLANES."""
        ops = self._ops

        def row(z: Value, y: Value) -> None:
            source = self._in_image(divisors, unit, spans, z, y)
            target = self.in_box(box, SINGLES, spans, z, y)

            def position(x: Value) -> None:
                address = target + x * SINGLES
                ops.store(address, ops.load(address, F32, LANES) / ops.load(source + x * divisors.width, F32))

            ops.count(0, spans[-1].length, position)

        ops.branch(divisors.address != 0, lambda: self.each_row(spans, row), tuple)

    def write(self, planes: Planes, unit: Unit, box: Box) -> None:
        """Round a box of SINGLES into the target's tile."""
        ops = self._ops
        length = unit.target[-1].length

        def row(z: Value, y: Value) -> None:
            source = self.in_box(box, SINGLES, unit.target, z, y)
            target = self._in_image(planes, unit, unit.target, z, y)

            def position(x: Value) -> None:
                address = target + x * planes.width
                ops.prefetch(address + planes.width * _POSITIONS_AHEAD)
                self._store(address, ops.load(source + x * SINGLES, F32, LANES), unit.lanes)

            def square(x: Value) -> None:
                def channel(lane: Value) -> None:
                    address = target + x * self.itemsize + lane * planes.channel
                    ops.prefetch(address + _AHEAD)
                    self._store(address, ops.load(self._square + lane * SINGLES, F32, LANES), length - x)

                columns = [ops.load(source + x * SINGLES + i * SINGLES, F32, LANES) for i in range(LANES)]
                for address, values in zip(self._square_rows, ops.transpose(columns), strict=True):
                    ops.store(address, values)
                ops.count(0, unit.lanes, channel)

            ops.branch(
                planes.channel == self.itemsize,
                lambda: ops.count(0, length, position),
                lambda: ops.loop(0, length, LANES, square),
            )

        self.each_row(unit.target, row)


class Verdict:
    """Whether a kernel has left any result in doubt."""

    def __init__(self, ops: LlvmOps) -> None:
        self._ops = ops
        self._address = ops.scratch(8)
        ops.store(self._address, ops.constant(0, U64))

    def note(self, doubt: Value) -> None:
        self._ops.store(self._address, self.word() | self._ops.resize(self._ops.any(doubt), 64))

    def word(self) -> Value:
        return self._ops.load(self._address, U64)
