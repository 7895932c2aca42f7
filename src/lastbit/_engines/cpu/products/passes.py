"""Runs one pass over a block: packs its operands a cache-sized piece at a time, and calls the kernels."""

import numpy as np

from ...._arithmetic.products.offset_sum import WINDOW
from . import deep_tiles, packing, streaming, tiles
from . import plan as sizes
from .plan import Block, Plan, even_part
from .streaming import STEPS_ACROSS, Stream
from .tiles import WIDTH
from .vectors import LANES, whole_vectors
from .workspace import SHIFT, SIZE, SUMS, X_LINES, X_STRIPS, Y_LINES, Y_STRIPS, Workspace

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


def _pack_rows(plan: Plan, work: Workspace, block: Block, start: int, length: int, fresh: bool) -> int:
    """Says whether any line needs scaling."""
    at, strides = work.address, (plan.items.x, plan.rows.x, plan.summed.x)
    pack = packing.packer(plan.sources[0], plan.layouts[0])
    return pack(
        block.x + start * strides[2], at + X_STRIPS, at + X_LINES, block.items, block.rows, length, *strides, fresh
    )


def _pack_columns(
    plan: Plan, work: Workspace, block: Block, start: int, length: int, fresh: bool, first: int, count: int
) -> int:
    at, strides = work.address, (plan.items.y, plan.columns.y, plan.summed.y)
    pack, y = packing.packer(plan.sources[1], plan.layouts[1]), block.y + first * strides[1] + start * strides[2]
    return pack(y, at + Y_STRIPS, at + Y_LINES + 8 * first, block.items, count, length, *strides, fresh)


def tile_pass(plan: Plan, work: Workspace, block: Block) -> None:
    """Write the results that plain sums settle."""
    _, _, out, items, rows, columns = block
    at, steps, multiply = work.address, plan.steps(0), tiles.multiplier(plan.target)
    pieces = -(-plan.length // steps)
    additions = steps + min(pieces - 1, _PIECES) + pieces // _PIECES
    width = even_part(columns, sizes.CACHED // (whole_vectors(steps) + 1) // WIDTH * WIDTH + WIDTH, WIDTH)
    aside = _SetAside(work, items * whole_vectors(rows) * whole_vectors(columns)) if pieces > _PIECES + 1 else None
    for piece, start in enumerate(range(0, plan.length, steps)):
        length, last = min(steps, plan.length - start), piece == pieces - 1
        restart = piece % _PIECES == 0 and not last
        if aside and piece and (last or restart):
            (aside.give_back if last else aside.take)()
        _pack_rows(plan, work, block, start, length, not piece)
        for first in range(0, columns, width):
            count = min(width, columns - first)
            _pack_columns(plan, work, block, start, length, not piece, first, count)
            sums = at + SUMS + 8 * first * whole_vectors(rows) * (pieces > 1)
            place = at, at + Y_LINES + 8 * first, sums, out + first * plan.columns.out
            multiply(*place, items, rows, count, length, *plan.strides[:2], restart or not piece, additions * last)


def stream_pass(plan: Plan, work: Workspace, block: Block) -> None:
    """As `tile_pass`, for a few rows."""
    x, y, out, items, rows, columns = block
    at, height, along = work.address, rows + (rows == 3), plan.layouts[1] == "along"
    steps = even_part(plan.length, sizes.STREAM_STEPS, STEPS_ACROSS)
    pieces, widen = -(-plan.length // steps), streaming.widener(plan.sources[0])
    aside = _SetAside(work, items * height * whole_vectors(columns)) if pieces > 1 else None
    for start in range(0, plan.length, steps):
        length, strides = min(steps, plan.length - start), (plan.items.x, plan.rows.x, plan.summed.x)
        few_bits = widen(x + start * plan.summed.x, at, items, rows, height, length, *strides, not start)
        if not start:
            stream = streaming.streamer(Stream(plan.sources[1], along, height, bool(few_bits)))
        elif aside:
            aside.take()
        stride = plan.columns.y if along else plan.summed.y
        stream(y + start * plan.summed.y, at, items, columns, length, plan.items.y, stride, True, not start)
    if aside:
        aside.give_back()
    additions = steps // (LANES if along else STEPS_ACROSS) + STEPS_ACROSS + 1 + pieces
    streaming.finisher(plan.target)(at, out, items, rows, columns, *plan.strides, height, additions)


def deep_sums(plan: Plan, work: Workspace, block: Block, depth: int, only_doubts: bool) -> bool:
    """Leave the sums of a block in the workspace, and say whether they are scaled."""
    start = deep_tiles.starter(plan.dtype.itemsize * only_doubts)
    start(work.address, *block[2:], *plan.strides)
    if _add_deeply(plan, work, block, depth, False):
        return False
    _choose_scales(plan, work, block)
    start(work.address, *block[2:], *plan.strides)
    return _add_deeply(plan, work, block, depth, True)


def deep_pass(plan: Plan, work: Workspace, block: Block, depth: int, only_doubts: bool) -> None:
    """Write the results that sums of this depth settle."""
    scaled = deep_sums(plan, work, block, depth, only_doubts)
    deep_tiles.finisher(plan.target, scaled)(work.address, *block[2:], *plan.strides)


def _deep_pieces(plan: Plan, block: Block) -> tuple[int, list[tuple[int, int]]]:
    """The steps in a piece, and the first column and the number of columns in each."""
    steps = plan.steps(1)
    width = even_part(block.columns, sizes.CACHED // 2 // (whole_vectors(steps) + 1) // LANES * LANES + LANES, LANES)
    return steps, [(first, min(width, block.columns - first)) for first in range(0, block.columns, width)]


def _add_deeply(plan: Plan, work: Workspace, block: Block, depth: int, scaled: bool) -> bool:
    """False if it stopped at a line that needs scaling."""
    at, add, (steps, spans) = work.address, deep_tiles.accumulator(depth), _deep_pieces(plan, block)

    def in_range(extreme: int, strips: int, measures: int, lines: int, length: int) -> bool:
        if scaled:
            packing.scaler()(at + strips, at + measures, block.items * whole_vectors(lines) // LANES, length)
        return scaled or not extreme

    for start in range(0, plan.length, steps):
        length = min(steps, plan.length - start)
        if not in_range(_pack_rows(plan, work, block, start, length, True), X_STRIPS, X_LINES, block.rows, length):
            return False
        for first, count in spans:
            extreme = _pack_columns(plan, work, block, start, length, True, first, count)
            if not in_range(extreme, Y_STRIPS, Y_LINES + 8 * first, count, length):
                return False
            add(at, block.items, block.rows, count, length, first, block.columns, scaled)
    return True


def _choose_scales(plan: Plan, work: Workspace, block: Block) -> None:
    """Set each line's SHIFT to bring its largest element to the top of the window."""
    steps, spans = _deep_pieces(plan, block)
    for start in range(0, plan.length, steps):
        length = min(steps, plan.length - start)
        _pack_rows(plan, work, block, start, length, not start)
        for span in spans:
            _pack_columns(plan, work, block, start, length, not start, *span)
    for source, measures, lines in zip(plan.sources, (X_LINES, Y_LINES), block[4:], strict=True):
        count = block.items * whole_vectors(lines)
        shifts = WINDOW.top + 1023 - (work.words(measures + SIZE, count) >> 52)
        work.words(measures + SHIFT, count)[:] = shifts if source.wide else 0
