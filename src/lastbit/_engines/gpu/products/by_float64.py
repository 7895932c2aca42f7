"""The route of plain sums: both operands are copied as float64, and multiplied on tensor cores where a GPU has them.

`plain_sum` has the bound.
"""

from collections.abc import Callable
from typing import NamedTuple

from ...._arithmetic.formats import Format
from ...._arithmetic.ops import Word
from ...._arithmetic.products import plain_sum
from ...._arithmetic.products.estimates import Estimate
from ...._arithmetic.symbolic import Value
from ..compiler import ceiling, kernel, with_records
from ..triton_ops import F64, TritonOps
from . import doubts
from .blocks import PADDING, Access, Block, Carry, Lines, Results, Segments
from .packing import Headers, Packed, Strip, pack_both
from .route import Route, count_tiles, fullest_tile
from .schedule import Schedule
from .tiles import Corner, Tile, multiple, turns

SHAPES = [(128, 64), (64, 64), (32, 32)]
_FINISHED = (4, 128)
# The running sum's size is taken after so many steps.
_STEPS = 512


class _Sums(NamedTuple):
    """For each segment: a sum for each result, and a drift for each row and each `width` of its columns."""

    totals: Word
    drifts: Word
    width: Word

    def drift_places(self, tile: Tile, segment: Value, column: Value) -> Value:
        across = (tile.out.columns + self.width - 1) / self.width
        return (segment * tile.out.rows + tile.rows) * across + column / self.width


class Float64Route(Route):
    def __init__(self, schedule: Schedule, whole: Block) -> None:
        super().__init__(schedule, whole)
        items, rows, columns, _ = self.largest
        self._shape = fullest_tile(self.largest, SHAPES)
        matrices = items * self.most_segments.number
        self._copies = [Packed.allocate(schedule, matrices * n, 8 * self.most_segments.span) for n in (rows, columns)]
        totals = schedule.scratch(8 * matrices * rows * columns)
        drifts = schedule.scratch(8 * matrices * rows * ceiling(columns, self._shape[1]))
        self._sums = _Sums(totals, drifts, self._shape[1])

    def tile(self) -> tuple[int, int]:
        return self._shape

    def estimate(self, block: Block, segments: Segments, carry: Carry) -> None:
        pack_both(self.schedule, pack_float64, block, segments, self._copies)
        words = *block.out, *segments, *self._copies[0], *self._copies[1], *self._sums
        self.schedule.launch(plain_sums(self._shape), count_tiles(block.size, self._shape) * segments.number, *words)
        self.schedule.launch(round_sums(block.target), count_tiles(block.size, _FINISHED), *words, *carry)

    def settle(self, block: Block) -> None:
        doubts.redo_tiles(self.schedule, block)
        doubts.redo_singles(self.schedule, block)


@kernel
def pack_float64(access: Access) -> Callable[..., None]:
    """The copy has shape (items, segments, lines, span). A header has the norm and the unit."""

    @with_records
    def body(ops: TritonOps, lines: Lines, segments: Segments, copy: Packed, sign: Value) -> None:
        strip = Strip(ops, access, lines, segments, sign)
        starts = (strip.number * lines.number + strip.lines) * strip.span

        def write(x: Value, steps: Value, present: Value) -> None:
            ops.store(ops.array(copy.address, F64, True), starts + steps, x, present)

        strip.write_headers(copy, strip.measure(write))

    return body


@kernel
def plain_sums(shape: tuple[int, int]) -> Callable[..., None]:
    @with_records
    def body(ops: TritonOps, out: Results, segments: Segments, x: Packed, y: Packed, sums: _Sums) -> None:
        ops.warps = 8 if shape[0] > 64 else 4
        corner = Corner.of(ops, out.rows, out.columns, shape, together=8)
        rows, columns = ops.iota(*shape)
        tile = Tile(ops, out, corner.matrix, corner.top + rows, corner.left + columns)
        span = multiple(segments.span, PADDING)
        down, across = ops.iota(PADDING, PADDING)
        x_places = (corner.matrix * out.rows + ops.minimum(tile.rows, out.rows - 1)) * span + across
        y_places = (corner.matrix * out.columns + ops.minimum(tile.columns, out.columns - 1)) * span + down

        def add_block(number: Value, totals: Value, drifts: Value) -> list[Value]:
            first = number * _STEPS

            def add(turn: Value, totals: Value) -> list[Value]:
                offset = first + turn * PADDING
                a = ops.load(ops.array(x.address, F64, True), x_places + offset)
                b = ops.load(ops.array(y.address, F64, True), y_places + offset)
                return [ops.dot(a, b, totals)]

            [norms] = Headers.read(tile, x, y, corner.matrix, 1).columns
            drifts = drifts + ops.from_bits(ops.row_maxima(doubts.finite_size(ops, totals * (1 / norms))))
            return [*ops.pipeline(ops.minimum(span - first, _STEPS) / PADDING, add, totals), drifts]

        empty = ops.constant(0, F64, shape), ops.constant(0, F64, (shape[0], 1))
        totals, drifts = ops.count(0, turns(span, _STEPS), add_block, *empty)
        ops.store(ops.array(sums.totals, F64), tile.places(corner.matrix), totals, tile.inside)
        places = sums.drift_places(tile, corner.matrix, corner.left)
        ops.store(ops.array(sums.drifts, F64), places, drifts, tile.rows < out.rows)

    return body


@kernel
def round_sums(target: Format) -> Callable[..., None]:
    @with_records
    def body(ops: TritonOps, out: Results, segments: Segments, x: Packed, y: Packed, sums: _Sums, carry: Carry) -> None:
        tile = Tile.of(ops, out, _FINISHED)
        bound = plain_sum.relative_bound(ops.to_float(ops.minimum(segments.span, _STEPS), F64))

        def estimate(segment: Value) -> Estimate:
            total = ops.load(ops.array(sums.totals, F64), tile.places(segment), tile.inside)
            drift = ops.load(ops.array(sums.drifts, F64), sums.drift_places(tile, segment, tile.columns), tile.inside)
            (x_norm, x_unit), (y_norm, y_unit), some_positive = Headers.read(tile, x, y, segment, 2)
            exact = plain_sum.is_exact(x_norm * y_norm, x_unit * y_unit)
            return Estimate(total, ops.select(exact, 0, (x_norm + drift) * bound * y_norm)).signed(ops, some_positive)

        tile.finish(target, segments, carry, estimate)

    return body
