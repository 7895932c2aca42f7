"""The route for a few rows: it reads the columns where they lie, once for every four rows, and packs nothing.

The products are exact in float64. Their sum is plain, and a second one adds up their sizes. So `plain_sum`'s bound
holds with that in place of the norms, and a result whose products are all zero is certain.
"""

from collections.abc import Callable, Sequence

from ...._arithmetic.formats import Format
from ...._arithmetic.products import plain_sum
from ...._arithmetic.products.estimates import Estimate
from ...._arithmetic.symbolic import Value
from ..compiler import kernel, with_records
from ..triton_ops import F64, TritonOps
from . import doubts, route
from .blocks import Access, Block, Carry, Lines, Results, Segments, Size
from .route import Route, count_tiles, evenly
from .schedule import Schedule
from .tiles import X_SIGN, Y_SIGN, Corner, Reader, Segment, Tile, turns

MOST_ROWS = 8
# A tile's columns and lanes, by whether a column's elements are adjacent.
_SHAPES = {True: (8, 32), False: (64, 8)}
# The most steps that a lane takes in a turn.
_RUN = 8
_FINISHED = (1, 128)
# A result costs about as much alone as in a tile, so doubts are redone singly, by many programs.
_SINGLES = 16


class StreamRoute(Route):
    def __init__(self, schedule: Schedule, whole: Block) -> None:
        super().__init__(schedule, whole)
        self._height = 1 if whole.size.rows == 1 else 2 if whole.size.rows == 2 else 4
        segments = self.most_segments.number
        self._estimates = schedule.scratch(16 * segments * self.largest.results) if segments > 1 else 0

    def largest_block(self, size: Size) -> Size:
        room = route.SIDE**2
        rows = evenly(size.rows, route.SIDE)
        columns = evenly(size.columns, room // rows)
        return Size(evenly(size.items, room // (rows * columns)), rows, columns, size.length)

    def tile(self) -> tuple[int, int]:
        return self._height, _SHAPES[self.whole.y.along][0]

    def estimate(self, block: Block, segments: Segments, carry: Carry) -> None:
        x, y = (operand.access(segments.length) for operand in (block.x, block.y))
        shared = segments.number > 1
        kernel = stream_sums(x, y, self._height, None if shared else block.target)
        words = *block.out, *segments, self._estimates
        programs = count_tiles(block.size, self.tile()) * segments.number
        self.schedule.launch(kernel, programs, *block.x.lines, *block.y.lines, *words)
        if shared:
            self.schedule.launch(round_estimates(block.target), count_tiles(block.size, _FINISHED), *words, *carry)

    def settle(self, block: Block) -> None:
        doubts.redo_singles(self.schedule, block, _SINGLES)


@kernel
def stream_sums(x_access: Access, y_access: Access, height: int, target: Format | None) -> Callable[..., None]:
    """Round the sums, or with no target, store their estimates. A tile's first axis is the columns."""
    along = bool(y_access.along)
    shape = _SHAPES[along]
    lanes = shape[1]
    run = _RUN if along else _RUN // height  # more would not fit in the registers

    def read_turn(ops: TritonOps, reader: Reader, lines: Value, first: Value, stop: Value) -> list[Value]:
        """Tiles of values, which between them have each step of a turn once."""
        if not along:
            return [reader.read(lines, first + step * lanes + ops.iota(1, lanes)[1], stop) for step in range(run)]
        tiles = [reader.codes(lines, first + ops.iota(1, lanes * run)[1], stop)]
        while len(tiles) < run:
            tiles = [half for codes in tiles for half in ops.halves(codes)]
        return [*map(reader.values, tiles)]

    @with_records
    def body(ops: TritonOps, x: Lines, y: Lines, out: Results, segments: Segments, estimates: Value) -> None:
        # Programs for the same columns come together, so that they share one read of memory.
        number, left, top = Corner.of(ops, out.columns, out.rows, (shape[0], height))
        item, start, stop = Segment.numbered(ops, segments, number)
        x_reader = Reader(ops, x_access, x, item, X_SIGN)
        y_reader = Reader(ops, y_access, y, item, Y_SIGN)
        columns, rows = ops.iota(shape[0], height)
        columns = left + columns

        def add(turn: Value, *state: Value) -> list[Value]:
            first = start + turn * (lanes * run)
            totals, sizes = list(state[:height]), list(state[height:])
            weights = read_turn(ops, y_reader, columns, first, stop)
            for row in range(height):
                for a, b in zip(read_turn(ops, x_reader, top + row, first, stop), weights, strict=True):
                    totals[row] = ops.fma(a, b, totals[row])
                    sizes[row] = ops.fma(ops.abs(a), ops.abs(b), sizes[row])
            return totals + sizes

        def gather(sums: Sequence[Value]) -> Value:
            """The sums for all the rows, side by side."""
            found = ops.spread(ops.row_sums(sums[0]), (shape[0], height))
            for row in range(1, height):
                found = ops.select(rows == row, ops.row_sums(sums[row]), found)
            return found

        count = turns(stop - start, lanes * run)
        empty = [ops.constant(-0.0, F64, shape)] * height + [ops.constant(0, F64, shape)] * height
        state = ops.count(0, count, add, *empty)
        bound = plain_sum.relative_bound(ops.to_float(count * run + lanes, F64))
        estimate = Estimate(gather(state[:height]), gather(state[height:]) * bound)
        tile = Tile(ops, out, item, top + rows, columns)
        if target is None:
            tile.store(estimates, number, estimate)
        else:
            tile.round(target, estimate)

    return body


@kernel
def round_estimates(target: Format) -> Callable[..., None]:
    @with_records
    def body(ops: TritonOps, out: Results, segments: Segments, estimates: Value, carry: Carry) -> None:
        tile = Tile.of(ops, out, _FINISHED)
        tile.finish(target, segments, carry, lambda segment: tile.load(estimates, segment))

    return body
