"""The float64 routes. Each packs a block's operands a cache-sized piece at a time, and calls its kernels."""

from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np

from ...._arithmetic.products.offset_sum import WINDOW
from . import deep_tiles, packing, streaming, tiles
from .panels import Panels, Room, new_room
from .plan import FEW_ROWS, Block, Piece, Plan, Size, even_part
from .route import Route
from .streaming import STEPS_ACROSS, Stream
from .strips import MEASURES, MOST_LINES, SHIFT, SIZE, SUMS, X_LINES, X_STRIPS, Y_LINES, Y_STRIPS, strip_size
from .tiles import WIDTH
from .vectors import LANES, whole_vectors
from .workspace import Workspace

# The most steps along the summed axis that a kernel takes at once.
_TILE_STEPS, _STREAM_STEPS = 256, 8192
# Packed columns stay in the second-level cache if they have at most this many elements.
_CACHED = 240 * 256
_MOST_ROWS, _MOST_COLUMNS = 1024, 2064
_DEEP_ROWS, _DEEP_COLUMNS = 256, 512
# Nanoseconds for each step along the summed axis: to pack a line, and to redo a tile at each depth. And for a call.
_PACK, _TILE, _CALL = 1, {1: LANES * 1.3, 2: LANES * 4}, 20_000
# Plain sums are set aside after this many pieces, so that the bound grows slowly however long the summed axis is.
_PIECES = 64


class _SetAside:
    """The sums of earlier runs of pieces."""

    def __init__(self, work: Workspace, count: int) -> None:
        self._sums, self._total = work.reals(SUMS, count), np.full(count, -0.0)

    def take(self) -> None:
        with np.errstate(invalid="ignore"):
            self._total += self._sums

    def give_back(self) -> None:
        self.take()
        self._sums[:] = self._total


class _Packer:
    """Packs a piece of a block's lines, and says whether any line needs scaling."""

    def __init__(self, plan: Plan) -> None:
        self._rows, self._columns = map(packing.packer, plan.sources, plan.layouts)
        self._x_strides = plan.items.x, plan.rows.x, plan.summed.x
        self._y_strides = plan.items.y, plan.columns.y, plan.summed.y

    def rows(self, at: int, block: Block, piece: Piece, fresh: bool) -> int:
        x, strides = block.x + piece.x, self._x_strides
        return self._rows(x, at + X_STRIPS, at + X_LINES, block.items, block.rows, piece.length, *strides, fresh)

    def columns(self, at: int, block: Block, piece: Piece, fresh: bool, first: int, count: int) -> int:
        return self.columns_to(at + Y_STRIPS, at + Y_LINES + 8 * first, block, piece, fresh, first, count)

    def columns_to(
        self, strips: int, measures: int, block: Block, piece: Piece, fresh: bool, first: int, count: int
    ) -> int:
        y = block.y + first * self._y_strides[1] + piece.y
        return self._columns(y, strips, measures, block.items, count, piece.length, *self._y_strides, fresh)


def _tile_steps(plan: Plan) -> int:
    return even_part(plan.summed.size, _TILE_STEPS, LANES)


def _with_items(plan: Plan, rows: int, columns: int, cached: int) -> Size:
    """A block of as many items as can have `cached` elements packed at once."""
    lines = whole_vectors(rows) + whole_vectors(columns)
    results = whole_vectors(rows) * whole_vectors(columns)
    items = min(cached // (lines * (_tile_steps(plan) + LANES)), MOST_LINES // lines, 4 * _CACHED // results)
    return Size(max(1, min(items, plan.items.size)), rows, columns)


class _PlainRoute(Route):
    """Writes the results of a block that plain sums settle. It is prepared once, to spare small products."""

    def __init__(self, plan: Plan, steps: int) -> None:
        super().__init__(plan)
        self.deeper = DeepRoute(plan, depth=1, only_doubts=True)
        self._steps = steps
        self._count = plan.piece_count(steps)
        self._few_pieces = list(plan.pieces(steps)) if self._count <= _PIECES else None

    def _pieces(self) -> Iterable[tuple[int, Piece]]:
        return enumerate(self._few_pieces or self.plan.pieces(self._steps))


class TileRoute(_PlainRoute):
    """For many rows and columns."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, _tile_steps(plan))
        rows = even_part(plan.rows.size, _MOST_ROWS, LANES)
        self.largest = _with_items(plan, rows, even_part(plan.columns.size, _MOST_COLUMNS, WIDTH), _CACHED)
        self._pack, self._multiply = _Packer(plan), tiles.multiplier(plan.target)
        self._additions = self._steps + min(self._count - 1, _PIECES) + self._count // _PIECES
        self._most_columns = _CACHED // (whole_vectors(self._steps) + 1) // WIDTH * WIDTH + WIDTH

    def run(self, work: Workspace, block: Block) -> Sequence[Block]:
        return self._run(work, block, None)

    def run_with(self, panels: Panels, work: Workspace, block: Block) -> Sequence[Block]:
        """A room has the columns' measures, and then the strips of each piece."""
        room = panels.find(block) or new_room(MEASURES + self._count * self._strips_size(block, block.columns))
        self._run(work, block, room)
        panels.keep(block, room)
        return ()

    def _strips_size(self, block: Block, columns: int) -> int:
        return block.items * whole_vectors(columns) // LANES * strip_size(self._steps)

    def _run(self, work: Workspace, block: Block, room: Room | None) -> Sequence[Block]:
        _, _, out, items, rows, columns = block
        at = work.address
        pieces = self._count
        strides = self.plan.strides
        width = even_part(columns, self._most_columns, WIDTH)
        height = whole_vectors(rows)
        measures = room.address if room else at + Y_LINES
        strips = room.address + MEASURES if room else at + Y_STRIPS
        aside = _SetAside(work, items * height * whole_vectors(columns)) if pieces > _PIECES + 1 else None
        for number, piece in self._pieces():
            last = number == pieces - 1
            restart = not number or (number % _PIECES == 0 and not last)
            if aside and number and (last or restart):
                (aside.give_back if last else aside.take)()
            self._pack.rows(at, block, piece, not number)
            for first in range(0, columns, width):
                count = min(width, columns - first)
                if not (room and room.is_packed):
                    self._pack.columns_to(strips, measures + 8 * first, block, piece, not number, first, count)
                job = tiles.Job(
                    work=at,
                    strips=strips,
                    measures=measures + 8 * first,
                    sums=at + SUMS + 8 * first * height * (pieces > 1),
                    out=out + first * strides[2],
                    items=items,
                    rows=rows,
                    columns=count,
                    length=piece.length,
                    item_stride=strides[0],
                    row_stride=strides[1],
                    first=restart,
                    additions=self._additions if last else 0,
                )
                self._multiply(job)
                if room:
                    strips += self._strips_size(block, count)
        return ()


class StreamRoute(_PlainRoute):
    """For a few rows."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan, even_part(plan.summed.size, _STREAM_STEPS, STEPS_ACROSS))
        columns = even_part(plan.columns.size, MOST_LINES // 2, LANES)
        length = min(plan.summed.size, _STREAM_STEPS) + 16
        items = min(MOST_LINES // whole_vectors(columns), 2 * _CACHED // (FEW_ROWS * length))
        self.largest = Size(max(1, min(items, plan.items.size)), plan.rows.size, columns)
        along, self._height = plan.layouts[1] == "along", plan.rows.size + (plan.rows.size == 3)
        self._widen, self._finish = streaming.widener(plan.sources[0]), streaming.finisher(plan.target)
        self._streamer = cache(lambda units: streaming.streamer(Stream(plan.sources[1], along, self._height, units)))
        self._x_strides = plan.items.x, plan.rows.x, plan.summed.x
        self._y_strides = plan.items.y, plan.columns.y if along else plan.summed.y
        self._additions = self._steps // (LANES if along else STEPS_ACROSS) + STEPS_ACROSS + 1 + self._count
        # If the columns have as few bits as this too, finding their units costs less than redoing each tie.
        self._few_bits = plan.target.mantissa_bits // 2 + (6 if along else 8)

    def run(self, work: Workspace, block: Block) -> Sequence[Block]:
        x, y, out, items, rows, columns = block
        at, height = work.address, self._height
        aside = _SetAside(work, items * height * whole_vectors(columns)) if self._count > 1 else None
        for number, (x_at, y_at, length) in self._pieces():
            bits = self._widen(x + x_at, at, items, rows, height, length, *self._x_strides, not number)
            if not number:
                stream = self._streamer(bits <= self._few_bits)
            elif aside:
                aside.take()
            stream(y + y_at, at, items, columns, length, *self._y_strides, not number)
        if aside:
            aside.give_back()
        self._finish(at, out, items, rows, columns, *self.plan.strides, height, self._additions)
        return ()


class DeepRoute(Route):
    """Keeps the errors of the additions, to a depth of 1 or 2. It may find only the results that are marked."""

    def __init__(self, plan: Plan, depth: int, only_doubts: bool) -> None:
        super().__init__(plan)
        self._depth, self._only_doubts = depth, only_doubts
        self.deeper = DeepRoute(plan, depth=2, only_doubts=True) if depth == 1 else None
        rows = even_part(plan.rows.size, _DEEP_ROWS, LANES)
        self.largest = _with_items(plan, rows, even_part(plan.columns.size, _DEEP_COLUMNS, LANES), _CACHED // 2)

    def run(self, work: Workspace, block: Block) -> Sequence[Block]:
        scaled = deep_sums(self.plan, work, block, self._depth, self._only_doubts)
        deep_tiles.finisher(self.plan.target, scaled)(work.address, *block[2:], *self.plan.strides)
        return ()

    def cost(self, block: Block, vectors: int) -> float:
        rows, columns = whole_vectors(block.rows), whole_vectors(block.columns)
        results = block.items * rows * columns
        tiles = min(vectors, results // LANES**2)
        step = tiles * _TILE[self._depth] + block.items * (rows + columns) * _PACK
        return step * (self.plan.length + 16) + results + _CALL


def deep_sums(plan: Plan, work: Workspace, block: Block, depth: int, only_doubts: bool) -> bool:
    """Leave the sums of a block in the workspace, and say whether they are scaled."""
    start = deep_tiles.starter(plan.dtype.itemsize * only_doubts)
    start(work.address, *block[2:], *plan.strides)
    if _add_deeply(plan, work, block, depth, False):
        return False
    _choose_scales(plan, work, block)
    start(work.address, *block[2:], *plan.strides)
    return _add_deeply(plan, work, block, depth, True)


def _deep_pieces(plan: Plan, block: Block) -> tuple[int, list[tuple[int, int]]]:
    """The steps in a piece, and the first column and the number of columns in each."""
    steps = _tile_steps(plan)
    width = even_part(block.columns, _CACHED // 2 // (whole_vectors(steps) + 1) // LANES * LANES + LANES, LANES)
    return steps, [(first, min(width, block.columns - first)) for first in range(0, block.columns, width)]


def _add_deeply(plan: Plan, work: Workspace, block: Block, depth: int, scaled: bool) -> bool:
    """False if it stopped at a line that needs scaling."""
    at = work.address
    add = deep_tiles.accumulator(depth, plan.wide and all(source.size == 2 for source in plan.sources))
    steps, spans = _deep_pieces(plan, block)
    pack = _Packer(plan)

    def in_range(extreme: int, strips: int, measures: int, lines: int, length: int) -> bool:
        if scaled:
            packing.scaler()(at + strips, at + measures, block.items * whole_vectors(lines) // LANES, length)
        return scaled or not extreme

    for piece in plan.pieces(steps):
        if not in_range(pack.rows(at, block, piece, True), X_STRIPS, X_LINES, block.rows, piece.length):
            return False
        for first, count in spans:
            extreme = pack.columns(at, block, piece, True, first, count)
            if not in_range(extreme, Y_STRIPS, Y_LINES + 8 * first, count, piece.length):
                return False
            add(at, block.items, block.rows, count, piece.length, first, block.columns, scaled)
    return True


def _choose_scales(plan: Plan, work: Workspace, block: Block) -> None:
    """Set each line's SHIFT to bring its largest element to the top of the window."""
    pack, (steps, spans) = _Packer(plan), _deep_pieces(plan, block)
    for number, piece in enumerate(plan.pieces(steps)):
        pack.rows(work.address, block, piece, not number)
        for span in spans:
            pack.columns(work.address, block, piece, not number, *span)
    for source, measures, lines in zip(plan.sources, (X_LINES, Y_LINES), block[4:], strict=True):
        count = block.items * whole_vectors(lines)
        shifts = WINDOW.top + 1023 - (work.words(measures + SIZE, count) >> 52)
        work.words(measures + SHIFT, count)[:] = shifts if source.wide else 0
