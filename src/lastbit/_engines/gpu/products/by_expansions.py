"""The route for a float64 operand or result, whose products are inexact or whose sum needs more than 53 bits.

Each line is scaled into `offset_sum`'s window, and every tile starts with the deeper pass.
"""

from collections.abc import Callable

from ...._arithmetic.formats import FLOAT64, Format
from ...._arithmetic.products.offset_sum import WINDOW
from ...._arithmetic.summation import scaling
from ...._arithmetic.symbolic import Value
from ..compiler import kernel, with_records
from ..triton_ops import F64, U64, TritonOps
from . import doubts, route
from .blocks import Access, Block, Carry, Lines, Results, Segments, Size
from .doubts import DEEP_TILE, Pair
from .packing import Headers, Packed, Strip, pack_both
from .route import Route, count_tiles, evenly, round_up
from .schedule import Schedule
from .tiles import Tile


class ExpansionRoute(Route):
    """A line has one scale, so it is packed whole."""

    def __init__(self, schedule: Schedule, whole: Block) -> None:
        super().__init__(schedule, whole)
        items, rows, columns, length = self.largest
        self.most_segments = Segments(1, round_up(length, self.padding), length)
        self._copies = [Packed.allocate(schedule, items * n, 8 * self.most_segments.span) for n in (rows, columns)]

    def largest_block(self, size: Size) -> Size:
        items, rows, columns, _ = super().largest_block(size)
        lines = max(route.SIDE**2 // size.length, DEEP_TILE[0])
        rows, columns = evenly(rows, lines), evenly(columns, lines)
        return Size(evenly(items, lines // max(rows, columns)), rows, columns, size.length)

    def tile(self) -> tuple[int, int]:
        return DEEP_TILE

    def estimate(self, block: Block, segments: Segments, carry: Carry) -> None:
        pack_both(self.schedule, pack_scaled, block, segments, self._copies)
        words = *block.out, *segments, *self._copies[0], *self._copies[1]
        for depth in (1, 2):
            self.schedule.launch(scaled_sums(block.target, depth), count_tiles(block.size, DEEP_TILE), *words)

    def settle(self, block: Block) -> None:
        doubts.redo_singles(self.schedule, block)


@kernel
def pack_scaled(access: Access) -> Callable[..., None]:
    """The copy has shape (items, lines, span). A header has the power of two by which the line was scaled."""

    @with_records
    def body(ops: TritonOps, lines: Lines, segments: Segments, copy: Packed, sign: Value) -> None:
        strip = Strip(ops, access, lines, segments, sign)
        starts = (strip.number * lines.number + strip.lines) * strip.span

        def measure(x: Value, steps: Value, present: Value, largest: Value) -> list[Value]:
            return [ops.maximum(largest, doubts.finite_size(ops, x))]

        [largest] = strip.scan(measure, ops.constant(0, U64, strip.shape))
        shift = WINDOW.top + 1023 - (ops.row_maxima(largest) >> 52)

        def write(x: Value, steps: Value, present: Value) -> list[Value]:
            scaled = scaling.scale(ops, x, shift, WINDOW.floor)
            ops.store(ops.array(copy.address, F64, True), starts + steps, scaled, present)
            return []

        strip.scan(write)
        strip.write_headers(copy, [ops.from_bits(shift)])

    return body


@kernel
def scaled_sums(target: Format, depth: int) -> Callable[..., None]:
    """At depth 1, over every tile. At depth 2, over those with many doubts."""

    @with_records
    def body(ops: TritonOps, out: Results, segments: Segments, x: Packed, y: Packed) -> None:
        tile = Tile.of(ops, out, DEEP_TILE)
        rows = Lines(x.address, out.rows, out.rows * segments.span, segments.span, 1)
        columns = Lines(y.address, out.columns, out.columns * segments.span, segments.span, 1)
        pair = Pair(ops, [Access(FLOAT64, along=True)] * 2, rows, columns, tile.item, segments.length)

        def rounded() -> tuple[Value, Value]:
            total = doubts.expansions(tile, pair, depth)
            [x_shift], [y_shift], _ = Headers.read(tile, x, y, tile.item, 1)
            return total.round(ops, target, 0 - ops.bits_of(x_shift) - ops.bits_of(y_shift))

        if depth == 1:
            codes, certain = rounded()
            tile.write_codes(target, codes, tile.inside)
            tile.write_marks(~certain, tile.inside)
        else:
            doubts.redo_if_many(tile, target, rounded)

    return body
